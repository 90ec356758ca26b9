"""`transform` on Spark, with workers that share a model's process as they do on a GPU."""

import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pyspark import SparkFiles
from pyspark.errors import PythonException
from pyspark.sql import functions as F
from torch import nn

from sparkdl import Task
from sparkdl.ml import TaskModel, TextFeaturizer, udf
from sparkdl.spark.task_function import TaskFunction
from sparkdl.storage.large_files import LARGE_BYTES
from tests.models.text.tiny import reviews, write_bert


@pytest.fixture
def share(monkeypatch):
    """After a call, all the workers of a `transform` share one process, on the CPU."""

    def start(succeeds=True):
        class Sharing(TaskFunction):
            def _load(self, device):
                with mock.patch("sparkdl.spark.task_function.shared_process", return_value="all"):
                    loaded = super()._load(device)
                assert (loaded.shared is not None) == succeeds
                return loaded

        monkeypatch.setattr(udf, "TaskFunction", Sharing)

    return start


@dataclass
class Inputs:
    ids: torch.Tensor
    worker: int


class Noisy(Task):
    """Its table is large enough to travel as a file."""

    def __init__(self):
        self.table = nn.Embedding(LARGE_BYTES // 4, 1)

    def model(self):
        self.offset = 7
        self.dropout = nn.Dropout()
        return nn.Sequential(self.table, self.dropout)

    def collate(self, rows, training):
        ids = self.dropout(torch.tensor(rows["id"].to_pylist()).float()).long()
        return Inputs(ids + self.offset, os.getpid())

    def predict(self, model, batch):
        count = len(batch.ids)
        return {
            "y": model(batch.ids)[:, 0] + torch.rand(count),
            "worker": [batch.worker] * count,
            "process": [os.getpid()] * count,
        }


def test_workers_collate_and_one_process_gives_the_same_predictions(spark, share):
    ids = F.when(F.col("id") != 5, F.col("id")).alias("id")
    frame = spark.range(0, 40, numPartitions=4).select(ids)
    model = TaskModel(task=Noisy(), inputCols=["id"], batchSize=3, onBadRecord="keep")
    alone = model.transform(frame).collect()
    assert all(row.process == row.worker for row in alone)

    share()
    # Another task is loaded anew, and does not find the first one's module in the workers.
    again = Noisy()
    again.table = model.getTask().table
    shared = model.copy().setTask(again).transform(frame).collect()
    assert [(row.id, row.y, row.error) for row in shared] == [
        (row.id, row.y, row.error) for row in alone
    ]
    assert shared.pop(5).error
    (process,) = {row.process for row in shared}
    workers = {row.worker for row in shared}
    assert len(workers) > 1
    assert process not in workers


def test_an_error_of_predict_reaches_the_user(spark, share):
    class Failing(Task):
        def model(self):
            return nn.Identity()

        def predict(self, model, batch):
            if batch["id"].max() > 1000:
                raise ValueError("too large")
            return {"y": batch["id"]}

    share()
    frame = spark.range(0, 2000, numPartitions=1)
    with pytest.raises(PythonException, match=r"Failing\.predict raised ValueError: too large"):
        TaskModel(task=Failing(), inputCols=["id"]).transform(frame).collect()


def test_a_model_that_only_a_worker_can_build_is_run_by_the_workers(spark, share):
    class FromSparkFiles(Task):
        def model(self):
            self.factor = int(Path(SparkFiles.get("shared-factor.txt")).read_text())
            return nn.Identity()

        def predict(self, model, batch):
            return {"y": batch["id"] * self.factor}

    Path("shared-factor.txt").write_text("3")
    spark.sparkContext.addFile(str(Path("shared-factor.txt").absolute()))
    share(succeeds=False)
    frame = spark.range(0, 4, numPartitions=1)
    rows = TaskModel(task=FromSparkFiles(), inputCols=["id"]).transform(frame).collect()
    assert [row.y for row in rows] == [0, 3, 6, 9]


@pytest.mark.slow
def test_texts_get_the_same_embeddings(spark, share):
    source = f"hf:{write_bert('bert')}"
    frame = spark.createDataFrame(reviews(100)).repartition(2).localCheckpoint()

    def embeddings():
        stage = TextFeaturizer(model=source, inputCol="text", outputCol="embedding", batchSize=8)
        return [row.embedding.toArray() for row in stage.transform(frame).collect()]

    alone = embeddings()
    share()
    np.testing.assert_array_equal(embeddings(), alone)
