"""The benchmark's tasks, which the trainers import."""

import os
from pathlib import Path

import architectures
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy

import sparkdl


def pixels(files: list[bytes]) -> torch.Tensor:
    joined = np.frombuffer(bytearray().join(files), np.uint8)
    return torch.from_numpy(joined).view(len(files), -1)


class Reading(sparkdl.Task):
    """It learns from a few bytes of each row, so that reading takes nearly all the time."""

    def __init__(self, data: str, label: str, mark: Path) -> None:
        """A trainer makes the file `mark` in its first step."""
        self.columns = [data, label]
        self._mark = mark
        self._driver = os.getpid()

    def model(self) -> nn.Module:
        return nn.Linear(16, 10)

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        data, label = self.columns
        inputs = pixels([each[:16] for each in batch[data]]) / 255
        loss = cross_entropy(model(inputs), batch[label])
        # The driver tries the task too.
        if os.getpid() != self._driver and not self._mark.exists():
            self._mark.touch()
        return loss


class LeNet(sparkdl.Task):
    def model(self) -> nn.Module:
        module = architectures.as_module(architectures.lenet())
        module(torch.zeros(1, 1, 28, 28))
        return module

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        return cross_entropy(self._scores(model, batch), batch["label"])

    def optimizer(self, model: nn.Module, steps: int) -> torch.optim.Optimizer:
        """A rate that fell to zero would hide a last stretch of rows with few classes."""
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def metrics(self) -> dict:
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=10)}

    def evaluate(self, model: nn.Module, batch: dict, metrics: dict) -> None:
        metrics["accuracy"].update(self._scores(model, batch), batch["label"])

    def _scores(self, model: nn.Module, batch: dict) -> torch.Tensor:
        return model(pixels(batch["data"]).view(-1, 1, 28, 28) / 255)
