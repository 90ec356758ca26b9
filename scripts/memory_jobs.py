"""The jobs whose memory `check-memory` measures. Each runs in the working directory."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import architectures
import numpy as np
import torch
import workloads
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from sparkdl import CaffeOnSpark, Config, DataSource, Task
from sparkdl.data.collate import default_collate
from sparkdl.data.images.decoding import encode_image
from sparkdl.ml import ImageClassifier, TaskEstimator, TextClassifier, TorchEstimator
from sparkdl.models.caffe.formats.datum import image_records
from sparkdl.models.caffe.formats.lmdb_file import write_database

TRAINERS = 2


@dataclass(frozen=True)
class Job:
    run: Callable[[SparkSession], object]
    #: A trainer is killed once there is such a file, so that the job restarts from a checkpoint.
    kill_after: str | None = None
    heap_mb: int = 768


class Layers(Task):
    """Square layers of 1,024 units, which take 4 MB each."""

    def __init__(self, count: int) -> None:
        self.count = count

    def model(self) -> nn.Module:
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(self.count)))

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        return model(batch["k"].float()[:, None].expand(-1, 1024)).square().mean()


class CollatedLayers(Layers):
    def collate(self, rows, training: bool) -> dict:
        if not training:
            # A validation has processes of its own, which must last long enough to be measured.
            time.sleep(5)
        return default_collate(rows)


def _numbers(session: SparkSession) -> DataFrame:
    return session.range(0, 16, 1, 1).selectExpr("id k", "1.0d label", "id >= 12 held")


def _fit_task(task: Task, session: SparkSession, devices: int = 1, **params: object) -> None:
    size = {"clusterSize": TRAINERS // devices, "devices": devices}
    estimator = TaskEstimator(task=task, inputCols=["k"], batchSize=4, epochs=4, **size, **params)
    estimator.fit(_numbers(session))


def _fit_embedding(session: SparkSession) -> None:
    """All the weights are in one tensor, and the module is sent with them."""
    module = nn.Sequential(nn.Embedding(150 * 1024, 256), nn.Flatten(), nn.Linear(256, 1))
    params = {"batchSize": 4, "epochs": 4, "clusterSize": TRAINERS, "checkpointDir": "saved"}
    TorchEstimator(model=module, inputCols=["k"], **params).fit(_numbers(session))


def _fit_images(session: SparkSession) -> None:
    images = np.random.RandomState(0).randint(256, size=(4, 256, 256, 3), dtype=np.uint8)
    rows = [(encode_image(images[index % 4], "jpg"), index % 2) for index in range(64)]
    frame = session.createDataFrame(rows, "content binary, label int")
    params = {"batchSize": 32, "epochs": 3, "clusterSize": TRAINERS}
    ImageClassifier(model="hf:microsoft/resnet-18", inputCol="content", **params).fit(frame)


def _fit_texts(session: SparkSession, **params: object) -> None:
    rows = [("word " * 126, index % 2) for index in range(16)]
    frame = session.createDataFrame(rows, "text string, label int")
    model = "hf:sentence-transformers/all-MiniLM-L6-v2"
    TextClassifier(model=model, batchSize=8, epochs=3, clusterSize=TRAINERS, **params).fit(frame)


def dense() -> list[architectures.Part]:
    """Its weights take 76 MB."""
    widths = {"first": 4096, "second": 4096, "scores": 10}
    return [architectures.dense(name, width) for name, width in widths.items()]


def _train_net(
    workload: workloads.Workload, iterations: int, snapshot: int, session: SparkSession
) -> None:
    shape = (
        (3, workloads.PHOTO_SIZE, workloads.PHOTO_SIZE) if workload.from_jpeg else workload.shape
    )
    images = np.random.RandomState(0).randint(256, size=(128, *shape), dtype=np.uint8)
    write_database(workload.source(), image_records(images, np.arange(128) % 10))
    solver = workload.write_solver(Path(), f"max_iter: {iterations} snapshot: {snapshot}")
    conf = Config(session, protoFile=solver, modelPath="model", clusterSize=TRAINERS)
    CaffeOnSpark(session).train(DataSource(session).getSource(conf, True))


_DENSE = workloads.Workload(dense, 16, (1, 28, 28), scale=1 / 256)
_VALIDATED = {"validationIndicatorCol": "held", "monitor": "loss"}
_CHECKPOINT = "saved/*/iteration-*"
JOBS = {
    "task-4": Job(partial(_fit_task, Layers(1))),
    "task-48-restart": Job(
        partial(_fit_task, Layers(12), checkpointDir="saved", **_VALIDATED), _CHECKPOINT
    ),
    "task-48-devices": Job(
        partial(_fit_task, Layers(12), devices=2, checkpointDir="saved"), _CHECKPOINT
    ),
    "task-48-server": Job(partial(_fit_task, Layers(12), updateType="ASP", checkpointDir="saved")),
    "task-48-collate-restart": Job(
        partial(
            _fit_task,
            CollatedLayers(12),
            transform_thread_per_device=2,
            checkpointDir="saved",
            **_VALIDATED,
        ),
        _CHECKPOINT,
    ),
    "embedding-150-restart": Job(_fit_embedding, _CHECKPOINT, heap_mb=1280),
    "resnet18": Job(_fit_images),
    "minilm": Job(_fit_texts),
    "minilm-lora": Job(partial(_fit_texts, lora=8)),
    "caffe-lenet": Job(partial(_train_net, workloads.LENET, 100, 20)),
    "caffe-dense-restart": Job(partial(_train_net, _DENSE, 12, 1), "dense_iter_*"),
    "caffe-googlenet": Job(partial(_train_net, workloads.WORKLOADS["googlenet"], 3, 1)),
}
