"""Tries a loss before a fit, to learn which outputs it takes and which labels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from sparkdl import user_code
from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.modules.columns import FLOAT, WHOLE, TensorColumn
from sparkdl.models.modules.losses import Family, family_of, ignored_label, is_torchs_own
from sparkdl.models.modules.outputs import first_output
from sparkdl.models.modules.task import Objective
from sparkdl.models.modules.trials import BATCH_SIZES, Results, rounding_error

AUTO = "auto"
CLASSIFICATION = "classification"
REGRESSION = "regression"


class Labels(Protocol):
    """Answers about the labels of all the rows of a fit."""

    def outside(self, highest: int, whole: bool) -> Sequence[float]:
        """A few distinct labels that are not from 0 to `highest`, or not whole if they must be."""


def find_objective(
    loss: Any, label: TensorColumn, label_is_whole: bool, results: Results, task: str
) -> Objective:
    """`results` are those of training. The labels' type counts here, and never their values."""
    output_shape = tuple(results.first.shape[1:])
    if family_of(loss).is_of_classes and math.prod(output_shape) == 1:
        raise SparkdlError(
            "this loss needs a score for each class, but the model gives one value. Widen its "
            'last layer, or use the loss "binary_cross_entropy".'
        )
    is_like_output = math.prod(label.shape) == math.prod(output_shape)
    label = replace(label, tensor_shape=output_shape if is_like_output else label.shape)
    failures = []
    for takes_all in _ways_to_give_outputs(loss, results):
        as_floats = Objective(loss, label, takes_all)
        as_classes = Objective(loss, replace(label, dtype=WHOLE), takes_all, ignored_label(loss))
        try:
            if is_like_output:
                _try_loss(as_floats, results)
                return as_floats
            return _choose_label_type(as_floats, as_classes, label_is_whole, results, task)
        except SparkdlError as error:
            failures.append(error)
    raise SparkdlError("\nAnd ".join(map(str, failures))) from failures[0].__cause__


def _ways_to_give_outputs(loss: object, results: Results) -> list[bool]:
    """The values of `Objective.takes_all` to try, in order."""
    if isinstance(results.results[0], Tensor) or is_torchs_own(loss):
        return [False]
    # A loss that indexes a tuple would run on one tensor too, so the whole result comes first.
    return [True, False] if results.further_names else [False, True]


def _choose_label_type(
    as_floats: Objective, as_classes: Objective, label_is_whole: bool, results: Results, task: str
) -> Objective:
    """For labels that are not one for each output. They are class numbers, or other numbers."""
    if family_of(as_floats.function).is_of_classes:
        _try_loss(as_classes, results)
        return as_classes
    if not _accepts(as_classes, results):
        _try_loss(as_floats, results)
        return as_floats
    if not _accepts(as_floats, results):
        return as_classes
    if task != AUTO:
        return as_classes if task == CLASSIFICATION else as_floats
    # The loss takes both. No one sign is sure: StringIndexer gives classes as doubles, counts
    # are whole, and a likelihood may refuse a large label too.
    beyond_any_class = results.first[0].numel() + 1000
    signs_of_classes = [
        label_is_whole,
        not _accepts(as_floats, results, beyond_any_class),
        not _computes_with_labels(as_floats, results),
    ]
    return as_classes if sum(signs_of_classes) >= 2 else as_floats


def keep_large_labels(objective: Objective, results: Results) -> Objective:
    """Give as int64 the labels that float32 would round, or refuse them."""
    label = objective.label
    if label.dtype == WHOLE or not label.has_large_numbers:
        return objective
    as_whole = replace(objective, label=replace(label, dtype=WHOLE))
    is_own_loss = family_of(objective.function) is Family.UNKNOWN
    if not (is_own_loss and _accepts(as_whole, results)):
        raise rounding_error(label.name, "the loss takes its labels as float32")
    return as_whole


def check_labels(
    objective: Objective, results: Results, labels: Labels, is_classifier: bool
) -> None:
    """Refuse a label that the loss cannot use. One that it ignores, such as 255, is good."""
    name = objective.label.name
    family = family_of(objective.function)
    takes_shares = family.is_binary or (family is Family.AMOUNTS and is_classifier)
    if takes_shares and (wrong := labels.outside(1, whole=False)):
        raise SparkdlError(
            f'the column "{name}" has the label {wrong[0]:g}, but with this loss the labels of '
            "classes are from 0 to 1. Correct the label, or choose another loss."
        )
    if objective.label.dtype == FLOAT:
        return
    output_shape = tuple(results.first.shape[1:]) or (1,)
    axis = class_axis(output_shape, objective.label.shape)
    classes = output_shape[axis - 1] if axis else math.prod(output_shape)
    for value in labels.outside(classes - 1, whole=True):
        if value != int(value) or not _accepts(objective, results, value):
            raise SparkdlError(
                f'the column "{name}" has the label {value:g}, but the model scores the classes 0 '
                f"to {classes - 1}. Correct the label or the model's last layer, or give the loss "
                "an ignore_index."
            )


def class_axis(output_shape: Shape, label_shape: Shape) -> int | None:
    """The axis of the classes in a batch of outputs, for several class numbers in each row."""
    if math.prod(label_shape) == 1 or len(output_shape) < 2:
        return None
    if output_shape[1:] != label_shape and output_shape[:-1] == label_shape:
        return len(output_shape)
    return 1


def _try_loss(objective: Objective, results: Results, value: float = 0) -> None:
    """Raises what the loss raises if every label is `value`."""
    for count, result in zip(BATCH_SIZES, results.results, strict=True):
        given = result if objective.takes_all else first_output(result)
        labels = objective.label.zeros(count)
        outputs = "all the model's outputs"
        if isinstance(given, Tensor):
            outputs = f"outputs of {format_shape(given.shape)}"
        described = f"{outputs} and labels of {format_shape(labels.shape)}"
        with torch.no_grad(), user_code.running(f"given {described}, the loss"):
            objective(given, labels.fill_(value))


def _accepts(objective: Objective, results: Results, value: float = 0) -> bool:
    try:
        _try_loss(objective, results, value)
    except SparkdlError:
        return False
    return True


def _computes_with_labels(objective: Objective, results: Results) -> bool:
    """Whether the loss has a gradient by the labels, as it has for amounts and not for classes."""
    result = results.results[0]
    given = result if objective.takes_all else first_output(result)
    labels = objective.label.zeros(BATCH_SIZES[0]).requires_grad_()
    try:
        with torch.enable_grad():
            torch.autograd.grad(objective(given, labels), labels)
    except Exception:
        return False
    return True
