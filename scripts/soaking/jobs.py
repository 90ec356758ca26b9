"""The two jobs, as a user would write them. Each goes on from whatever its folder holds."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from pyspark.sql import functions as F

from soaking import phases
from soaking.models import Baskets
from sparkdl import CaffeOnSpark, Config, DataSource
from sparkdl.ml import TaskEstimator
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database

#: Both jobs train for this long, and validate and save after each of `EPOCHS` equal parts.
ITERATIONS = 160
EPOCHS = 8
BATCH = 4
ROWS = 2 * BATCH * ITERATIONS // EPOCHS

NET = f"""
layer {{ name: "data" type: "MemoryData" top: "data" top: "label" include {{ phase: TRAIN }}
  memory_data_param {{ batch_size: {BATCH} channels: 1 height: 8 width: 8 }}
  transform_param {{ scale: 0.004 crop_size: 7 mirror: true }} }}
layer {{ name: "data" type: "Data" top: "data" top: "label" include {{ phase: TEST }}
  data_param {{ source: "lmdb" backend: LMDB batch_size: {BATCH} }}
  transform_param {{ scale: 0.004 crop_size: 7 }} }}
layer {{ name: "hidden" type: "InnerProduct" bottom: "data" top: "hidden"
  inner_product_param {{ num_output: 16 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }}
layer {{ name: "report" type: "Torch" bottom: "hidden" top: "reported"
  torch_param {{ factory: "soaking.models:Reporting" }} }}
layer {{ name: "scores" type: "InnerProduct" bottom: "reported" top: "scores"
  inner_product_param {{ num_output: 3 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
"""
SOLVER = f"""
net: "net.prototxt" solver_mode: CPU random_seed: 1 snapshot_prefix: "snap"
base_lr: 0.01 momentum: 0.9 lr_policy: "step" gamma: 0.7 stepsize: 50 max_iter: {ITERATIONS}
snapshot: {ITERATIONS // EPOCHS} test_interval: {ITERATIONS // EPOCHS} test_iter: 2
display: {ITERATIONS // EPOCHS}
"""


def write_project(folder: Path) -> None:
    (folder / "net.prototxt").write_text(NET)
    for kind in ("BINARYPROTO", "HDF5"):
        (folder / f"{kind}.prototxt").write_text(f"{SOLVER}snapshot_format: {kind}\n")
    if not (folder / "lmdb").exists():
        images = np.random.RandomState(0).randint(256, size=(16, 1, 8, 8), dtype=np.uint8)
        write_database(str(folder / "lmdb"), image_records(images, np.arange(16) % 3))


def _numbers(session, count: int):
    """They come out of a shuffle, and each of their partitions passes through a Python worker."""

    def reported(batches):
        for batch in batches:
            phases.report(phases.READING)
            yield batch

    return session.range(0, count, 1, 2).repartition(2).mapInArrow(reported, "id long")


def run_caffe(session, output: Path, settings: dict, snapshot_format: str) -> str:
    """Returns a digest of the weights, as `run_task` does."""
    images = np.random.RandomState(1).randint(256, size=(ROWS, 8, 8), dtype=np.uint8)
    files = [F.lit(cv2.imencode(".png", image)[1].tobytes()) for image in images[:32]]
    place = (F.col("id") % len(files)).cast("int")
    frame = _numbers(session, ROWS).select(
        F.get(F.array(*files), place).alias("data"), (F.col("id") % 3).alias("label")
    )
    conf = Config(
        session,
        protoFile=f"{snapshot_format}.prototxt",
        modelPath=str(output / "final.caffemodel"),
        snapshotStateFile="latest",
        keepSnapshots=3,
        **settings,
    )
    sources = DataSource(session)
    training = sources.fromDataFrame(conf, frame.repartition(3), True)
    CaffeOnSpark(session).trainWithValidation(training, sources.getSource(conf, False))
    return hashlib.sha256((output / "final.caffemodel").read_bytes()).hexdigest()


def run_task(session, output: Path, settings: dict) -> str:
    baskets = ROWS + 4 * BATCH
    sales = _numbers(session, 3 * baskets).selectExpr(
        f"id % {baskets} basket", "pmod(hash(id), 11) item"
    )
    items = F.sort_array(F.collect_list("item")).alias("items")
    total = (F.sum("item") / 10).alias("total")
    frame = sales.groupBy("basket").agg(items, total).withColumn("held", F.col("basket") >= ROWS)

    def end_epoch(row):
        if row["iteration"] == ITERATIONS:
            phases.report(phases.END)

    model = TaskEstimator(
        task=Baskets(),
        inputCols=["items", "total"],
        validationIndicatorCol="held",
        epochs=EPOCHS,
        batchSize=BATCH,
        learningRate=0.01,
        checkpointDir=str(output),
        callbacks=[end_epoch],
        **settings,
    ).fit(frame)
    weights = b"".join(each.numpy().tobytes() for each in model.module.state_dict().values())
    return hashlib.sha256(weights).hexdigest()
