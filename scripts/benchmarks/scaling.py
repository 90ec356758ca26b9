"""One epoch of a one-layer net over 3 x 64 x 64 images, and over ten times as many."""

import argparse
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import measuring
from sparkdl import CaffeOnSpark, Config, DataSource
from sparkdl.data.images.decoding import encode_image
from sparkdl.data.sources.origin import Origin
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.spark.conversion import Converter, ConvertRequest
from sparkdl.spark.sequence_files import SequenceFiles

#: Both are above the 10,000 rows of an Arrow batch, which a task holds at a time.
COUNTS = (20_000, 200_000)
ROWS = {
    "lmdb": "LMDB",
    "parquet": "ImageDataFrame",
    "stream": "ImageDataFrame",
    "sequence": "SeqImageDataSource",
    "folder": "LMDB",
}
#: A row reads the source of its own name, except that "stream" reads parquet with -stream.
SOURCES = {row: "parquet" if row == "stream" else row for row in ROWS}
NET = """layer {{ name: "data" type: "MemoryData" top: "data" top: "label"
  source_class: "com.yahoo.ml.caffe.{reader}" transform_param {{ scale: 0.001 }}
  memory_data_param {{ source: "{source}" batch_size: 100 channels: 3 height: 64 width: 64 }} }}
layer {{ name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
  inner_product_param {{ num_output: 10 }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }}"""


def write_source(session: object, kind: str, count: int) -> str:
    path, random = Path(f"{kind}{count}").absolute(), np.random.RandomState(0)
    if path.exists():
        return str(path)
    if kind == "lmdb":
        images = np.frombuffer(random.bytes(count * 3 * 64 * 64), np.uint8).reshape(-1, 3, 64, 64)
        write_database(str(path), image_records(images, np.arange(count) % 10))
    elif kind == "folder":
        for index in range(count):
            (folder := path / str(index % 10)).mkdir(parents=True, exist_ok=True)
            image = np.frombuffer(random.bytes(3 * 64 * 64), np.uint8).reshape(64, 64, 3)
            (folder / f"{index}.jpg").write_bytes(encode_image(image, "jpg"))
    else:
        origin = Origin("lmdb", write_source(session, "lmdb", count))
        Converter(session, ConvertRequest(origin, kind)).write(str(path))
    return str(path)


def one_epoch(session: object, kind: str, source: str, count: int) -> float:
    Path("net.prototxt").write_text(NET.format(reader=ROWS[kind], source=source))
    Path("solver.prototxt").write_text(
        f'net: "net.prototxt" base_lr: 0.001 lr_policy: "fixed" solver_mode: CPU '
        f"max_iter: {count // 100} display: {count // 100} snapshot_after_train: false"
    )
    root = source if kind == "folder" else None
    conf = Config(
        session,
        protoFile="solver.prototxt",
        modelPath="m",
        clusterSize=1,
        imageRoot=root,
        stream=kind == "stream",
    )
    driver = CaffeOnSpark(session)
    driver.train(DataSource(session).getSource(conf, True))
    return driver.history[-1]["imagesPerSecond"]


def drop_batches(batches: Iterator[object]) -> Iterator[object]:
    for _ in batches:
        pass
    return iter(())


def hand_over(session: object, kind: str, source: str, count: int) -> float:
    """Spark reads the rows once, and Python drops them. Staging does all of that, and more."""
    began = time.perf_counter()
    if kind == "sequence":
        rows = SequenceFiles(session, f"file:{source}", skips_bad_records=False).records()
    else:
        rows = session.read.parquet(source)
    rows.mapInArrow(drop_batches, "unused int").collect()
    return count / (time.perf_counter() - began)


def run(args: argparse.Namespace) -> None:
    titles = ("Images/s", "Epoch, s", "Job, s", "Job / epoch", "Memory, MB")
    measuring.header("Source", "Records", *titles)
    for stored in dict.fromkeys(SOURCES[row] for row in args.rows):
        sources = {count: write_source(args.session(), stored, count) for count in COUNTS}
        # Or the disk would still be writing them during the first round.
        os.sync()
        cases = [(row, count) for row in args.rows if SOURCES[row] == stored for count in COUNTS]
        contenders = {
            f"{row} {count}": partial(one_epoch, args.session(), row, sources[count], count)
            for row, count in cases
        }
        most = max(COUNTS)
        if stored in ("parquet", "sequence"):
            contenders["Spark"] = partial(hand_over, args.session(), stored, sources[most], most)
        results = measuring.alternate(contenders, args.rounds)
        if spark := results.pop("Spark", None):
            seconds = measuring.figure(spark.seconds)
            measuring.row(f"{stored}, only handed over", f"{most:,}", spark, "", seconds, "", "")
        for (row, count), result in zip(cases, results.values(), strict=True):
            epoch_s = count / result.speed
            figures = (epoch_s, result.seconds, result.seconds / epoch_s, result.peak_mb)
            measuring.row(row, f"{count:,}", result, *map(measuring.figure, figures))
        if stored != "lmdb":
            for source in sources.values():
                shutil.rmtree(source)
