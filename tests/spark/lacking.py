"""Jobs that need packages which only their driver has."""

import importlib
import sys
from pathlib import Path

from torch import nn

from sparkdl import Task
from sparkdl.ml import TaskEstimator, TaskModel

LACKS = "lacks in_collate, in_pickle, which this job needs"


def install_on_driver(*names):
    folder = Path("site-packages").absolute()
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text("class Thing: pass\n")
    sys.path.append(str(folder))
    importlib.invalidate_caches()


class Needy(Task):
    def __init__(self):
        install_on_driver("in_pickle", "in_collate")
        self.thing = importlib.import_module("in_pickle").Thing()

    def model(self):
        return nn.Linear(1, 1)

    def collate(self, rows, training):
        import in_collate  # noqa: F401

        return super().collate(rows, training)

    def loss(self, model, batch):
        return self.predict(model, batch)["y"].mean()

    def predict(self, model, batch):
        return {"y": model(batch["id"].float()[:, None])}


def fit(session):
    TaskEstimator(task=Needy(), inputCols=["id"]).fit(session.range(4))


def transform(session):
    model = TaskModel(task=Needy(), inputCols=["id"], onBadRecord="skip")
    model.transform(session.range(4, numPartitions=1)).collect()
