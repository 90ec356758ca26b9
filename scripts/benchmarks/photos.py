"""ResNet-50's features of 12-megapixel JPEGs, from parquet to parquet.

The peers use the hub's processor and transformers' model in float32. Everyone has one worker of one
thread for each core, with its model loaded. A speed is a whole job's.
"""

import argparse
import io
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import Column, DataFrame
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import measuring, ray_peer
from sparkdl.gang.cores import usable_cores
from sparkdl.spark.columnar_input import pass_rows_singly

MODEL = "microsoft/resnet-50"
#: The Params of each row.
ROWS = {
    "photos": {},
    "photos-reduced": {"reducedDecoding": True},
    "photos-bf16": {"precision": "bf16"},
    "photos-bf16-reduced": {"precision": "bf16", "reducedDecoding": True},
}
#: These photographs come with Debian's package lomiri-wallpapers-16.04.
FOLDER = Path("/usr/share/backgrounds")
ORIGINALS = (
    "Bridge_by_Sander_Klootwijk",
    "Dragonfly_by_Bolly",
    "Wine_by_Jakkub_Mede",
    "aitzgorri_by_Aitzol_Berasategi",
    "life_by_Aitzol_Berasategi",
    "picosdeeuropa_by_Aitzol_Berasategi",
    "seeding_by_Clements_Engelhardt",
    "sunset_by_Aitzol_Berasategi",
)
SIZE = (4000, 3000)
PHOTOS_FOR_EACH_CORE = 64
#: sparkdl has its default batch. On one thread, the peers are fastest with the smallest of all.
PEER_BATCH = 1
#: sparkdl and the UDF share these. The first makes each file one task, so that no core waits for
#: another. The others let two tasks' photos fit into Spark's default heap of 1 GB.
SPARK_SETTINGS = {
    "spark.sql.files.maxPartitionBytes": "1g",
    "spark.sql.parquet.columnarReaderBatchSize": "4",
    "spark.sql.execution.arrow.maxBytesPerBatch": "8m",
}


def as_from_a_camera(path: Path) -> bytes:
    """A baseline JPEG of 12 megapixels. Most of the originals are progressive, which is slower."""
    buffer = io.BytesIO()
    ImageOps.fit(Image.open(path), SIZE).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def make_photos() -> list[bytes]:
    paths = [FOLDER / f"{name}.jpg" for name in ORIGINALS]
    if not all(path.exists() for path in paths):
        sys.exit("The photos are missing. Run: apt-get install lomiri-wallpapers-16.04")
    files = list(map(as_from_a_camera, paths))
    print(f"A photo has {np.mean(list(map(len, files))) / 1e6:.1f} MB on average.\n")
    return files


def write_photos(name: str, photos: list[bytes], for_each_core: int) -> str:
    """Writes a folder with one parquet file for each core, and returns its path."""
    folder = Path(name).absolute()
    folder.mkdir()
    files = list(islice(cycle(photos), for_each_core))
    for core in range(usable_cores()):
        ids = np.arange(for_each_core) + core * for_each_core
        # A dictionary or compression would store a repeated photo only once.
        pq.write_table(
            pa.table({"id": ids, "content": files}),
            folder / f"{core}.parquet",
            row_group_size=16,
            use_dictionary=False,
            compression="none",
        )
    return str(folder)


def make_predict() -> Callable[[np.ndarray], np.ndarray]:
    import transformers

    torch.set_num_threads(1)
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def predict(files: np.ndarray) -> np.ndarray:
        # The processor converts to RGB where an image needs that.
        images = [Image.open(io.BytesIO(each)) for each in files]
        return model(**processor(images, return_tensors="pt")).pooler_output.flatten(1).numpy()

    return predict


def make_ray_model() -> ray_peer.Model:
    predict = make_predict()
    # The first call is slower, and Spark's workers have had theirs.
    blank = io.BytesIO()
    Image.new("RGB", SIZE).save(blank, "JPEG")
    predict(np.array([blank.getvalue()], object))
    return lambda batch: {"id": batch["id"], "features": predict(batch["content"])}


def peer_column(frame: DataFrame) -> Column:
    udf = predict_batch_udf(make_predict, return_type=ArrayType(FloatType()), batch_size=PEER_BATCH)
    with measuring.own_workers(frame.sparkSession, "predict_batch_udf"):
        return udf("content")


def read_features(folder: str) -> torch.Tensor:
    table = pq.read_table(folder).sort_by("id")
    return torch.tensor(table["features"].to_pylist())


def run(args: argparse.Namespace) -> None:
    # The peers' workers import this file, and do not need the stages.
    from benchmarks.features import speed
    from sparkdl.ml import ImageFeaturizer

    rows = [name for name in args.rows if "bf16" not in name or measuring.has_bfloat16()]
    if rows != args.rows:
        print("This processor has no bfloat16 instructions, so those rows are left out.")
    if not rows:
        return
    photos = make_photos()
    source = write_photos("photos", photos, PHOTOS_FOR_EACH_CORE)
    count = usable_cores() * PHOTOS_FOR_EACH_CORE
    session = args.session().newSession()
    for name, value in SPARK_SETTINGS.items():
        session.conf.set(name, value)
    # The stage does this by itself. Without it, the peer's job would run out of heap.
    pass_rows_singly(session)
    frame = session.read.parquet(source)
    few = session.read.parquet(write_photos("few_photos", photos, 2))
    features = {}

    def on_spark(name: str, add_features: Callable[[DataFrame], DataFrame]) -> float:
        # Spark ends workers that are idle for a minute, so an untimed job loads the model first.
        add_features(few).write.format("noop").mode("overwrite").save()
        found = speed(lambda: add_features(frame).select("id", "features"), count)
        features[name] = read_features("features")
        return found

    column = peer_column(frame)

    def with_peer(rows: DataFrame) -> DataFrame:
        return rows.withColumn("features", column)

    contenders = {"predict_batch_udf": partial(on_spark, "predict_batch_udf", with_peer)}
    for name in rows:
        stage = ImageFeaturizer(model=f"hf:{MODEL}", outputType="array", **ROWS[name])
        contenders[name] = partial(on_spark, name, stage.transform)
    contenders["Ray Data"] = partial(ray_peer.speed, make_ray_model, source, count, PEER_BATCH)
    results = measuring.without_untimed_work(measuring.alternate(contenders, args.rounds), count)
    measuring.comparison_header()
    for name in rows:
        for peer in ("predict_batch_udf", "Ray Data"):
            measuring.compare(name, peer, results[peer], results[name])
    print()
    for name in rows:
        cosines = torch.cosine_similarity(features[name], features["predict_batch_udf"])
        print(f"{name}: the least cosine with the peer's features is {cosines.min():.6f}.")
