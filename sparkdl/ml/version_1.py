"""Keeps importable the names that stages of format version 1 were saved with."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.ml import estimator


class Adapted(nn.Module):
    """What the pickle of a TorchModel holds. It gives `module` the flat columns of a net."""

    module: nn.Module
    #: The shape of a row of each column.
    shapes: Sequence[tuple[int, ...]]
    #: Whether each column is given as int64.
    whole: Sequence[bool]
    #: The columns are joined into one vector.
    joins: bool

    def forward(self, *columns: Tensor) -> Any:
        if self.joins:
            joined = torch.cat(columns, 1)
            return self.module(joined.long() if all(self.whole) else joined)
        arguments = [
            values.long().reshape(-1, *shape) if whole else values.reshape(-1, *(shape or (1,)))
            for values, shape, whole in zip(columns, self.shapes, self.whole, strict=True)
        ]
        return self.module(*arguments)


def register_old_names() -> None:
    """Spark loads a pipeline's stage, and pickle a class, by the module that the files name."""
    sys.modules["sparkdl.ml.general"] = estimator
    sys.modules["sparkdl.ml.adapters"] = sys.modules[__name__]
