"""Small tasks, and the plain torch loop that their training must equal."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from sparkdl import Task
from sparkdl.data.collate import default_collate


def make_table(count=40, seed=0):
    """`y` is a linear function of `x`, and every fourth row is `held`."""
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype("f4")
    return pa.table(
        {
            "id": np.arange(count),
            "x": pa.FixedSizeListArray.from_arrays(x.ravel(), 3),
            "y": x @ np.float32([1, -2, 0.5]) + 0.3,
            "held": np.arange(count) % 4 == 0,
        }
    )


class Regression(Task):
    def model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).square().mean()


class Large(Regression):
    """Its weights are 34 MB, so they are kept and sent as a LargeFile."""

    def model(self):
        layers = [nn.Linear(3, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 2048)]
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(2048, 1))

    def predict(self, model, batch):
        """`source` tells the file that the weights are mapped from."""
        count = len(batch["x"])
        return {
            "estimate": model(batch["x"])[:, 0],
            "source": [mapping_of(model[1].weight)] * count,
        }


def mapping_of(tensor):
    """The inode of the file that holds its values, or 0 if they are in memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return int(inode)
    raise AssertionError


class Recording(Task):
    """Trains another task, and writes down the ids of each batch, in a file for each process."""

    def __init__(self, task, folder="batches"):
        self.task = task
        self.folder = Path(folder).absolute()
        self.folder.mkdir()

    def model(self):
        return self.task.model()

    def optimizer(self, model, steps):
        return self.task.optimizer(model, steps)

    def loss(self, model, batch):
        kind = "train" if model.training else "validation"
        with open(self.folder / f"{kind}-{os.getpid()}", "a") as file:
            print(batch["id"].tolist(), file=file)
        return self.task.loss(model, batch)

    def batches(self, kind="train"):
        """For each trainer, its batches in order."""
        files = sorted(self.folder.glob(f"{kind}-*"))
        return [list(map(json.loads, each.read_text().splitlines())) for each in files]

    def steps(self, epochs, accumulate=1):
        """The ids of all trainers' rows in each step."""
        steps = {}
        for batches in self.batches():
            per_epoch = len(batches) // epochs
            for index, ids in enumerate(batches):
                epoch, place = divmod(index, per_epoch)
                steps.setdefault((epoch, place // accumulate), []).extend(ids)
        return [ids for _, ids in sorted(steps.items())]


def plain_loop(task, table, steps, max_norm=None, seed=0):
    """One large batch for each step, with the task's own optimizer and scheduler."""
    torch.manual_seed(seed)
    model = task.model()
    optimizer, scheduler = task.optimizer(model, len(steps))
    for ids in steps:
        optimizer.zero_grad()
        task.loss(model, default_collate(table.take(ids).to_batches()[0])).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        scheduler.step()
    return model


def assert_same_state(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def differ(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return any(not torch.equal(one, other) for one, other in pairs)
