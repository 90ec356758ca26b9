"""Features from parquet to parquet, against predict_batch_udf with the same net and batch.

Both have one task for each core, and one job before the timed ones. A speed is a whole job's.
"""

import argparse
import io
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType
from workloads import PHOTO_SIZE, WORKLOADS, Workload

from benchmarks import measuring, ours, plain
from sparkdl import CaffeOnSpark, Config, DataSource, Solver
from sparkdl.data.sources.origin import Origin
from sparkdl.gang.cores import usable_cores
from sparkdl.spark.conversion import Converter, ConvertRequest

#: The blob, the layers after it, the records and the batch.
ROWS = {"lenet": ("ip1", 1, 60_000, 100), "resnet50": ("pool5", 1, 512, 16)}


def make_predict(name: str) -> Callable[[np.ndarray], np.ndarray]:
    work, edge = WORKLOADS[name], (PHOTO_SIZE - WORKLOADS[name].shape[1]) // 2
    model = plain.build(work.parts()[: -ROWS[name][1]], work.shape).eval()

    def decode(data: bytes) -> np.ndarray:
        if not work.from_jpeg:
            return np.frombuffer(data, np.uint8).reshape(work.shape)
        pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        return pixels[edge:-edge, edge:-edge].transpose(2, 0, 1)

    @torch.inference_mode()
    def predict(files: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(np.stack([decode(each) for each in files])).contiguous()
        return model((images.float() - work.mean) * work.scale).flatten(1).numpy()

    return predict


def write_inputs(
    session: object, work: Workload, count: int, batch: int
) -> tuple[DataFrame, Config]:
    origin = Origin("lmdb", str(Path(work.source()).absolute()))
    whole = str(Path(f"{work.name}_all").absolute())
    Converter(session, ConvertRequest(origin, "parquet")).write(whole)
    session.read.parquet(whole).limit(count).repartition(usable_cores()).write.parquet(
        f"{whole}_cut"
    )
    solver = ours.write_solver(replace(work, batch=2), 4)
    Solver(Config(protoFile=solver, modelPath="features.caffemodel")).solve()
    net = Path(f"{work.name}.prototxt")
    net.write_text(net.read_text().replace("batch_size: 100", f"batch_size: {batch}"))
    conf = Config(session, protoFile=solver, modelPath="features.caffemodel")
    return session.read.parquet(f"{whole}_cut"), conf


def speed(make_frame: Callable[[], DataFrame], count: int) -> float:
    began = time.perf_counter()
    make_frame().write.mode("overwrite").parquet(str(Path("features").absolute()))
    return count / (time.perf_counter() - began)


def with_sparkdl(session: object, conf: Config, frame: DataFrame) -> DataFrame:
    return CaffeOnSpark(session).features(DataSource(session).fromDataFrame(conf, frame, False))


def run(args: argparse.Namespace) -> None:
    measuring.comparison_header()
    for name in args.rows:
        (work := WORKLOADS[name]).write_data(Path(), args.fashion_mnist)
        blob, _, count, batch = ROWS[name]
        frame, conf = write_inputs(args.session(), work, count, batch)
        conf.features = [blob]
        udf = predict_batch_udf(
            partial(make_predict, name), return_type=ArrayType(FloatType()), batch_size=batch
        )
        contenders = {
            "udf": partial(speed, partial(frame.select, "id", udf("data").alias(blob)), count),
            "sparkdl": partial(speed, partial(with_sparkdl, args.session(), conf, frame), count),
        }
        measuring.alternate(contenders, 1)
        results = measuring.alternate(contenders, args.rounds).values()
        measuring.compare(f"{name} `{blob}` ({batch})", "predict_batch_udf", *results)
