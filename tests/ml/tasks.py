"""Tasks for the tests of TaskModel. The saved example of format version 2 names `Linear`."""

from types import SimpleNamespace

import pyarrow as pa
import torch
from torch import nn

from sparkdl import Task
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.ml import TaskModel
from sparkdl.ml.task_model import HasTask
from sparkdl.report.history import History

HISTORY = {
    "rows": [{"iteration": 1, "loss": float("nan"), "validation": {"loss": [0.5]}, "epoch": 1}],
    "trainers": [{"rank": 0, "host": "a", "batches": 1, "seconds": {"compute": 1.0}}],
    "best": None,
}


class Linear(Task):
    def model(self):
        return nn.Linear(1, 1)

    def predict(self, model, batch):
        return {"y": model(batch["x"][:, None])[:, 0]}


class Calling(Task):
    """Its predict is a function of the batch."""

    def __init__(self, function):
        self.function = function

    def model(self):
        return nn.Identity()

    def predict(self, model, batch):
        return self.function(batch)


class Echo(Task):
    """It returns its columns as they came, with "_out" after their names."""

    def model(self):
        return nn.Identity()

    def collate(self, rows, training):
        return rows.to_pydict()

    def predict(self, model, batch):
        return {f"{name}_out": values for name, values in batch.items()}


def fitted_linear(task=None, **params):
    """The model that a fit gives which has learned y = 2x + 1."""
    task = task or Linear()
    module = nn.Linear(1, 1)
    module.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.tensor([1.0])})
    bundle = TaskBundle(task, weights=serialize_weights(module))
    fit = SimpleNamespace(bundle=bundle, history=History.from_json(HISTORY))
    sample = pa.record_batch({"x": [1.0, 2.0], "label": [3.0, 5.0]})
    rows = SimpleNamespace(sample=lambda count: sample.slice(0, count))
    return TaskModel._from_fit(HasTask(task=task, inputCols=["x", "label"], **params), fit, rows)
