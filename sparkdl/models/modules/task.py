"""The tasks of TorchModel and TorchEstimator."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sparkdl.engine.freezing import freeze
from sparkdl.engine.task import BuiltInTask
from sparkdl.models.modules.arguments import Argument, call, short_name
from sparkdl.models.modules.columns import TensorColumn
from sparkdl.models.modules.copying import redirected
from sparkdl.models.modules.outputs import (
    ExtraOutput,
    Outputs,
    first_output,
    named_outputs,
    per_row,
)
from sparkdl.pickling import share_weights


@dataclass(frozen=True)
class Inputs:
    """How columns become the arguments of a module."""

    columns: tuple[TensorColumn, ...]
    arguments: tuple[Argument, ...]
    #: Every column goes to the argument of its own name.
    is_by_name: bool = False

    def read(self, rows: pa.RecordBatch) -> list[Tensor]:
        return [column.read(rows) for column in self.columns]

    def zeros(self, count: int) -> list[Tensor]:
        return [column.zeros(count) for column in self.columns]

    def call(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        return call(module, self.arguments, tensors)

    def renamed(self, names: Sequence[str]) -> "Inputs":
        """For other columns in the same places. Those that go by name may come in any order."""
        ordered = self._order_by_name(names) if self.is_by_name else names
        pairs = zip(self.columns, ordered, strict=True)
        return replace(self, columns=tuple(replace(each, name=name) for each, name in pairs))

    def _order_by_name(self, names: Sequence[str]) -> list[str]:
        """A column with an argument's name takes its place, and the others fill the rest."""
        others = list(names)
        placed: dict[int, str] = {}
        for fold in (str, str.lower):
            for place, column in enumerate(self.columns):
                own_name = fold(short_name(column.name))
                matches = [name for name in others if fold(short_name(name)) == own_name]
                if len(matches) == 1 and place not in placed:
                    placed[place] = matches[0]
                    others.remove(matches[0])
        return [placed.get(place) or others.pop(0) for place in range(len(self.columns))]


@dataclass(frozen=True)
class Objective:
    """A loss, and what it is given."""

    function: Callable[[Any, Tensor], Tensor]
    label: TensorColumn
    #: It gets the module's whole result, and not just the first output.
    takes_all: bool = False
    #: The label that torch's losses of classes leave out, if it is one of those.
    ignored_label: int | None = None

    def __call__(self, given: Any, labels: Tensor) -> Tensor:
        # Under autocast, BCELoss is an error on a GPU, and other losses would lose precision.
        with torch.autocast(labels.device.type, enabled=False):
            loss = self.function(tree_map_only(Tensor, _as_float32, given), labels).mean()
        if self.ignored_label is None:
            return loss
        # The mean of no labels is NaN, though its gradient is zero.
        return torch.where((labels != self.ignored_label).any(), loss, 0)


def _as_float32(output: Tensor) -> Tensor:
    return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output


@dataclass(frozen=True, eq=False)
class ModuleTask(BuiltInTask):
    """Applies a module, which holds its own weights."""

    module: nn.Module
    inputs: Inputs
    outputs: Outputs
    #: Those of `outputs.extras` that `predict` returns.
    extras: tuple[ExtraOutput, ...] = ()

    def model(self) -> nn.Module:
        return self.module

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> list[Tensor]:
        return self.inputs.read(rows)

    def predict(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        count = len(batch[0])
        result = self.inputs.call(model, batch)
        columns = self.outputs.predictions(per_row(first_output(result), self.outputs.shape, count))
        for extra in self.extras:
            columns[extra.key] = extra.values(named_outputs(result), count)
        return columns


class ModuleWithLoss(nn.Module):
    """What is trained. A loss that is a module is part of it, with its parameters and buffers."""

    def __init__(self, module: nn.Module, loss: object) -> None:
        super().__init__()
        self.module = module
        self.loss = loss if isinstance(loss, nn.Module) else None


@dataclass(frozen=True, eq=False)
class ModuleTrainingTask(BuiltInTask):
    """Trains a module, from the weights that it holds."""

    module: nn.Module
    inputs: Inputs
    outputs: Outputs
    objective: Objective

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleTrainingTask":
        """The driver only tries a copy out, so that needs no memory for weights of its own."""
        share_weights(self.module, memo)
        module = copy.deepcopy(self.module, memo)
        function = redirected(copy.deepcopy(self.objective.function, memo), self.module, module)
        return replace(self, module=module, objective=replace(self.objective, function=function))

    def model(self) -> ModuleWithLoss:
        return ModuleWithLoss(self.module, self.objective.function)

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        return {"inputs": self.inputs.read(rows), "labels": self.objective.label.read(rows)}

    def loss(self, model: ModuleWithLoss, batch: dict[str, Any]) -> Tensor:
        given = self.inputs.call(model.module, batch["inputs"])
        if not self.objective.takes_all:
            given = first_output(given)
            if len(batch["labels"]) == 1:
                given = per_row(given, self.outputs.shape, 1)
        return self.objective(given, batch["labels"])

    def freeze(self, model: ModuleWithLoss, patterns: Sequence[str]) -> list[nn.Module]:
        return freeze(model.module, patterns)

    def title(self, model: ModuleWithLoss) -> str:
        return type(model.module).__name__
