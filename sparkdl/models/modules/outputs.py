"""What a module returns, and the predictions that are made of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape

#: The kinds of prediction. A binary model has one output, and a multi-label one has several
#: that are each a yes or a no.
VALUES = "values"
BINARY = "binary"
CLASSES = "classes"
MULTI_LABEL = "multilabel"

#: The names of `predict`'s outputs.
PREDICTION = "prediction"
RAW_PREDICTION = "rawPrediction"
PROBABILITY = "probability"


@dataclass(frozen=True)
class ExtraOutput:
    """An output after the first, which has a value for each row."""

    #: Its key or its place in the module's result. Nested ones are joined by "_".
    name: str
    shape: Shape
    is_whole: bool

    @property
    def key(self) -> str:
        """Its name among `predict`'s outputs."""
        return f"output_{self.name}"

    @property
    def is_scalar(self) -> bool:
        return math.prod(self.shape) == 1

    def values(self, outputs: Mapping[str, Tensor], count: int) -> Tensor:
        rows = per_row(outputs[self.name], self.shape, count).reshape(count, -1)
        rows = rows.long() if self.is_whole else rows.double()
        return rows[:, 0] if self.is_scalar else rows


@dataclass(frozen=True)
class Outputs:
    """How a module's result is read."""

    #: The shape of a row of the first output.
    shape: Shape
    kind: str = VALUES
    #: A classifier's outputs are probabilities, and not logits or their like.
    are_probabilities: bool = False
    #: The axis of the classes in a batch, where a row has a class at each of several positions.
    class_axis: int | None = None
    extras: tuple[ExtraOutput, ...] = ()
    #: The loss got the module's whole result, and not just the first output.
    loss_takes_all: bool = False

    @property
    def has_scalar_prediction(self) -> bool:
        if self.kind == CLASSES:
            return self.class_axis is None
        return self.kind != MULTI_LABEL and math.prod(self.shape) == 1

    def predictions(self, output: Tensor) -> dict[str, Tensor]:
        """From a batch of the first output. Each has a number or a vector for each row."""
        flat = output.reshape(len(output), -1).double()
        if self.kind == VALUES:
            return {PREDICTION: flat[:, 0] if self.has_scalar_prediction else flat}
        if self.kind == MULTI_LABEL:
            probability = flat.clamp(0, 1) if self.are_probabilities else flat.sigmoid()
            chosen = (probability > 0.5).double()
            return {RAW_PREDICTION: flat, PROBABILITY: probability, PREDICTION: chosen}
        if self.kind == BINARY:
            against = 1 - flat if self.are_probabilities else torch.zeros_like(flat)
            flat = torch.cat([against, flat], 1)
        scores = flat if self.class_axis is None else flat.reshape(output.shape)
        axis = self.class_axis or 1
        probability = scores.clamp(0, 1) if self.are_probabilities else scores.softmax(axis)
        best = scores.argmax(axis).double()
        return {
            RAW_PREDICTION: flat,
            PROBABILITY: probability.flatten(1),
            PREDICTION: best if self.class_axis is None else best.flatten(1),
        }


def named_outputs(result: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in a module's result, in order. A result that is one tensor has the name ""."""
    if isinstance(result, Tensor):
        return {name: result}
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    found: dict[str, Tensor] = {}
    if isinstance(result, Mapping):
        for key, value in result.items():
            found |= named_outputs(value, f"{name}_{key}" if name else str(key))
    return found


def first_output(result: Any) -> Tensor:
    for output in named_outputs(result).values():
        return output
    raise SparkdlError(
        f"the model returns a {type(result).__name__}, but must return a tensor, or a tuple or a "
        "dict of tensors."
    )


def per_row(output: Tensor, shape: Shape, count: int) -> Tensor:
    """The output of `count` rows, which must have `shape` for each."""
    expected = (count, *shape)
    if output.shape == expected:
        return output
    # A module that calls squeeze() drops the axis of a batch of one row.
    if count == 1 and output.numel() == math.prod(shape):
        return output.reshape(expected)
    raise SparkdlError(
        f"the model returned {format_shape(output.shape)}, where {format_shape(expected)} was "
        "expected. For outputs whose shape varies, use TaskEstimator."
    )
