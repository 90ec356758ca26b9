"""A task's fit for a driver process to run. The executors cannot import this file."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from pyspark.sql import functions as F
from torch import nn

from sparkdl import Task
from sparkdl.ml import TaskEstimator


class Baskets(Task):
    def model(self):
        return nn.Sequential(nn.Embedding(11, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def collate(self, rows, training):
        batch = super().collate(rows, training)
        if training:
            batch["total"] = batch["total"] + 0.01 * torch.randn(len(rows))
        return batch

    def loss(self, model, batch):
        return (self.predict(model, batch)["estimate"] - batch["total"]).square().mean()

    def predict(self, model, batch):
        return {"estimate": (model(batch["items"])[..., 0] * batch["items_mask"]).sum(1)}


def make_baskets(session):
    """Ragged rows that come out of a shuffle and a join."""
    sales = session.range(0, 900, 1, 7).selectExpr(
        "pmod(hash(id), 300) basket", "pmod(hash(id, 1), 11) item"
    )
    prices = session.range(11).selectExpr("id item", "id / 10 price")
    baskets = sales.join(prices, "item").groupBy("basket")
    items = F.sort_array(F.collect_list("item")).alias("items")
    total = F.round(F.sum("price"), 1).alias("total")
    return baskets.agg(items, total).withColumn("held", F.col("basket") % 5 == 0)


def make_estimator(**params):
    usual = {
        "task": Baskets(),
        "inputCols": ["items", "total"],
        "validationIndicatorCol": "held",
        "clusterSize": 2,
        "epochs": 8,
        "batchSize": 8,
        "learningRate": 0.03,
    }
    return TaskEstimator(**usual | params)


def weights_of(model):
    return {name: each.tolist() for name, each in model.module.state_dict().items()}


def fit(session, **params):
    return weights_of(make_estimator(**params).fit(make_baskets(session)))


def fit_and_score(session, executor_to_kill=None):
    """Returns the weights, the epochs that ended, and the mean error of `transform`."""
    epochs = []

    def end_epoch(row):
        epochs.append(row["epoch"])
        if executor_to_kill and len(epochs) == 3:
            os.kill(executor_to_kill, signal.SIGKILL)

    frame = make_baskets(session)
    model = make_estimator(callbacks=[end_epoch]).fit(frame)
    (error,) = model.transform(frame).selectExpr("avg(abs(estimate - total))").first()
    return weights_of(model), epochs, error


def fit_with_pause(session, **params):
    """After its third epoch, it makes the file `paused`, and waits for the file `go on`."""

    def end_epoch(row):
        if row["epoch"] == 3:
            Path("paused").touch()
            wait_until(Path("go on").exists)

    return fit(session, callbacks=[end_epoch], **params)


def fit_twice_at_once(session, pause_s, **params):
    """Returns the weights of two fits, each of which holds its slots for over `pause_s`."""

    def end_epoch(row):
        time.sleep(pause_s / 8)

    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(fit, session, callbacks=[end_epoch], **params) for _ in range(2)]
        return [each.result() for each in fits]


def fit_until_speculated(session):
    def end_epoch(row):
        if row["epoch"] == 1:
            wait_until(lambda: count_started_tasks(session) == 2)
            # The copy has this long to start a trainer, or to end the first task.
            time.sleep(15)
            Path("paused").touch()
            wait_until(Path("go on").exists)

    return fit(session, clusterSize=1, callbacks=[end_epoch])


def count_started_tasks(session):
    """Those of the running stage, with any speculative copies."""
    context = session.sparkContext
    (stage,) = context.statusTracker().getActiveStageIds()
    return context._jsc.sc().statusStore().taskList(stage, 0, 100).size()


def wait_until(condition, job=None):
    deadline = time.monotonic() + 250
    while not condition():
        assert time.monotonic() < deadline
        assert not (job and job.done()), job.result()
        time.sleep(0.01)
