"""Plans the fit of a module with a loss, and says what it has assumed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, format_names, format_shape
from sparkdl.logs import log
from sparkdl.models.modules import trials
from sparkdl.models.modules.columns import WHOLE, TensorColumn, is_whole
from sparkdl.models.modules.losses import Family, family_of
from sparkdl.models.modules.objectives import (
    AUTO,
    REGRESSION,
    Labels,
    check_labels,
    class_axis,
    find_objective,
    keep_large_labels,
)
from sparkdl.models.modules.outputs import (
    BINARY,
    CLASSES,
    MULTI_LABEL,
    VALUES,
    Outputs,
    named_outputs,
)
from sparkdl.models.modules.task import ModuleTrainingTask, Objective
from sparkdl.models.modules.trials import SIGMOID, SOFTMAX, Results


def plan_fit(
    module: nn.Module,
    loss: Any,
    *,
    loss_is_named: bool,
    task: str,
    columns: Sequence[TensorColumn],
    label: TensorColumn,
    sample: pa.RecordBatch,
    labels: Labels,
) -> ModuleTrainingTask:
    """`task` is the Param's value, and `sample` has some of the rows that train.

    It runs the module, which gives its lazy parameters their shapes and values.
    """
    inputs = trials.find_inputs(module, columns, sample)
    # A part that is both frozen and in evaluation mode trains in that mode, so the modes are kept.
    modes = {part: part.training for part in module.modules()}
    module.eval()
    with torch.no_grad():
        trials.run_in_place(module, inputs, sample)
    for part, mode in modes.items():
        part.training = mode
    predicting = trials.run(module, inputs, sample, training=False)
    require_rows(predicting)
    # In training, some modules return more or leave out a last Softmax. Others do not run on a
    # batch as small as a trial's.
    training = predicting
    with suppress(SparkdlError):
        training = trials.run(module, inputs, sample, training=True)
    family = family_of(loss)
    if loss_is_named and family is Family.BINARY_LOGITS and training.last_activation() == SIGMOID:
        log.info('The model ends in a Sigmoid, so "binary_cross_entropy" takes probabilities.')
        loss = nn.BCELoss()
    _warn_of_activation(family_of(loss), training)
    label_is_whole = is_whole(sample.schema.field(label.name).type)
    objective = find_objective(loss, label, label_is_whole, training, task)
    _warn_of_reshaped_labels(objective.label)
    kind = _kind(objective, predicting, family, task)
    check_labels(objective, training, labels, is_classifier=kind != VALUES)
    outputs = _outputs(objective, predicting, kind)
    _warn_of_doubtful_class_axis(outputs, objective.label, family)
    if task == AUTO:
        _announce_kind(kind, objective, family)
    _announce_further_outputs(outputs, predicting, training)
    return ModuleTrainingTask(module, inputs, outputs, keep_large_labels(objective, training))


def require_rows(results: Results) -> None:
    shape = format_shape(results.first.shape)
    if not results.has_rows(next(iter(named_outputs(results.results[0])))):
        raise SparkdlError(
            f"for {trials.BATCH_SIZES[0]} rows the model returns {shape}, but its first output "
            "must have an entry of one shape for each row. For other models, use TaskEstimator."
        )


def _kind(objective: Objective, predicting: Results, family: Family, task: str) -> str:
    width = predicting.first[0].numel()
    has_class_numbers = objective.label.dtype == WHOLE
    if task == REGRESSION:
        return VALUES
    if task == AUTO:
        if has_class_numbers and not objective.label.shape:
            return CLASSES
        return BINARY if family is Family.BINARY_LOGITS and width == 1 else VALUES
    if width == 1:
        return BINARY
    if has_class_numbers or math.prod(objective.label.shape) != width:
        return CLASSES
    has_one_class = family.is_of_classes or predicting.last_activation() == SOFTMAX
    return CLASSES if has_one_class else MULTI_LABEL


def _outputs(objective: Objective, predicting: Results, kind: str) -> Outputs:
    first = predicting.first.detach()
    shape = tuple(first.shape[1:])
    activation = predicting.last_activation()
    axis = None
    are_probabilities = False
    if kind == CLASSES:
        axis = class_axis(shape, objective.label.shape)
        totals = first.sum(axis) if axis else first.flatten(1).sum(1)
        are_probabilities = activation == SOFTMAX and _are_all(totals, 1)
    elif kind != VALUES:
        fits_labels = (Family.BINARY_PROBABILITIES, Family.AMOUNTS)
        are_probabilities = activation is not None or family_of(objective.function) in fits_labels
    return Outputs(
        shape=shape,
        kind=kind,
        are_probabilities=are_probabilities,
        class_axis=axis,
        extras=predicting.extras(),
        loss_takes_all=objective.takes_all,
    )


def _are_all(values: Tensor, expected: float) -> bool:
    return bool(((values - expected).abs() < 1e-3).all())


def _warn_of_activation(family: Family, training: Results) -> None:
    activation = training.last_activation()
    if activation and family in (Family.CLASS_LOGITS, Family.BINARY_LOGITS):
        log.warning(
            "The model ends in a %s, but the loss takes logits and applies a %s itself, so the "
            "model will learn poorly. Remove the %s from the model.",
            activation,
            SOFTMAX if family is Family.CLASS_LOGITS else SIGMOID,
            activation,
        )
    scores = training.first.detach()
    takes_logarithms = family is Family.CLASS_LOG_PROBABILITIES and scores.ndim > 1
    if takes_logarithms and not _are_all(scores.logsumexp(1), 0):
        log.warning(
            "NLLLoss takes log-probabilities, which the model does not return, so it will learn "
            'poorly. End the model in a LogSoftmax, or give logits to the loss "cross_entropy".'
        )


def _warn_of_reshaped_labels(label: TensorColumn) -> None:
    own_axes = [size for size in label.shape if size > 1]
    given_axes = [size for size in label.tensor_shape if size > 1]
    if min(len(own_axes), len(given_axes)) > 1 and own_axes != given_axes:
        log.warning(
            'The labels in "%s" are %s, but the model\'s output is %s. The labels are reshaped '
            "to that, and not transposed. If their axes are in another order, permute the output.",
            label.name,
            format_shape(label.shape),
            format_shape(label.tensor_shape),
        )


def _warn_of_doubtful_class_axis(outputs: Outputs, label: TensorColumn, family: Family) -> None:
    """torch's own losses have the classes first, but the user's may have them last."""
    fits_last_axis_too = outputs.class_axis == 1 and outputs.shape[:-1] == label.shape
    if fits_last_axis_too and family is Family.UNKNOWN:
        log.warning(
            "The model's output for a row is %s, so the classes could be its first axis or its "
            "last. The prediction takes the first, as torch's losses do. If they are the last, "
            "transpose the output.",
            format_shape(outputs.shape),
        )


def _announce_kind(kind: str, objective: Objective, family: Family) -> None:
    if kind != VALUES:
        log.info(
            "By its loss and the type of its labels, the model is %s. If it is not, set "
            'task="regression".',
            "a binary classifier" if kind == BINARY else "a classifier",
        )
    elif family.is_binary or family.is_of_classes or objective.label.dtype == WHOLE:
        log.info(
            "The prediction is the model's output as it is. For classes and their probabilities, "
            'set task="classification".'
        )
    else:
        log.info(
            "By its loss and the type of its labels, the model is a regression. If it is not, set "
            'task="classification".'
        )


def _announce_further_outputs(outputs: Outputs, predicting: Results, training: Results) -> None:
    if training.further_names and not outputs.loss_takes_all:
        log.warning(
            "The loss takes one tensor, so it gets only the model's first output and not %s. To "
            "train on all, give a loss that takes the model's whole result.",
            _quoted(training.further_names),
        )
    with_rows = [extra.name for extra in outputs.extras]
    if with_rows and not outputs.loss_takes_all:
        log.info("extraOutputCols can name columns for the outputs %s.", _quoted(with_rows))
    if without_rows := [name for name in predicting.further_names if name not in with_rows]:
        log.info(
            "transform leaves out the model's outputs %s, which have no entry for each row.",
            _quoted(without_rows),
        )


def _quoted(names: Sequence[str]) -> str:
    return format_names(f'"{name}"' for name in names)
