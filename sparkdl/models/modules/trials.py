"""Runs a module on a few rows before a fit, to learn how it is called and what it returns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkdl import pickling, user_code
from sparkdl.errors import BadRecord, SparkdlError, format_names, format_shape
from sparkdl.logs import log
from sparkdl.models.modules.arguments import Binding, possible_bindings
from sparkdl.models.modules.columns import BOOLEAN, WHOLE, TensorColumn, element_type, is_whole
from sparkdl.models.modules.outputs import ExtraOutput, first_output, named_outputs
from sparkdl.models.modules.task import Inputs

#: With one size, an axis that happens to be as long as the batch could pass for the batch's.
BATCH_SIZES = (2, 4)
#: The most choices of types that are tried for one way of giving the columns.
_MOST_TRIALS = 256

SIGMOID = "Sigmoid"
SOFTMAX = "Softmax"
#: Steps of autograd that move values about, or change them too little to matter.
_PASSING_STEPS = (
    *("Alias", "Clamp", "Clone", "Expand", "Permute", "Reshape", "Select", "Slice", "Squeeze"),
    *("TBackward", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
)


@dataclass(frozen=True)
class Results:
    """What a module returned for each of BATCH_SIZES."""

    results: tuple[Any, ...]

    @property
    def first(self) -> Tensor:
        """The first output, for the smallest batch."""
        return first_output(self.results[0])

    @property
    def further_names(self) -> list[str]:
        return list(named_outputs(self.results[0]))[1:]

    def has_rows(self, name: str) -> bool:
        """Whether the output's first axis is that of the batch, and its others are fixed."""
        shapes = [getattr(named_outputs(each).get(name), "shape", None) for each in self.results]
        return shapes == [(count, *(shapes[0] or ())[1:]) for count in BATCH_SIZES]

    def extras(self) -> tuple[ExtraOutput, ...]:
        outputs = named_outputs(self.results[0])
        return tuple(
            ExtraOutput(name, tuple(outputs[name].shape[1:]), not outputs[name].is_floating_point())
            for name in self.further_names
            if self.has_rows(name)
        )

    def last_activation(self) -> str | None:
        """SIGMOID or SOFTMAX, if the first output comes from one, as a layer or as a function."""
        step = self.first.grad_fn
        while step is not None and step.name().startswith(_PASSING_STEPS):
            step = step.next_functions[0][0]
        name = step.name().partition("Backward")[0] if step is not None else None
        return name if name in (SIGMOID, SOFTMAX) else None


def run(
    module: nn.Module, inputs: Inputs, sample: pa.RecordBatch | None, training: bool
) -> Results:
    """Runs a copy, so the module's statistics and other state stay as they are."""
    shared = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
    duplicate = pickling.deep_copy(module, "the model", shared)
    duplicate.train(training)
    with torch.enable_grad():
        return run_in_place(duplicate, inputs, sample)


def run_in_place(module: nn.Module, inputs: Inputs, sample: pa.RecordBatch | None) -> Results:
    """It tries zeros, and then rows of the sample, since zero may be no valid length or id."""

    def run_on(batches: Sequence[list[Tensor]]) -> Results:
        with user_code.running(f"given {_describe(inputs)}, the model"):
            return Results(tuple(inputs.call(module, batch) for batch in batches))

    try:
        return run_on([inputs.zeros(count) for count in BATCH_SIZES])
    except SparkdlError:
        rows = _good_rows(inputs, sample) if sample is not None else []
        if not rows:
            raise
    repeated = rows * max(BATCH_SIZES)
    return run_on(
        [
            [torch.cat(parts) for parts in zip(*repeated[:count], strict=True)]
            for count in BATCH_SIZES
        ]
    )


def find_inputs(
    module: nn.Module, columns: Sequence[TensorColumn], sample: pa.RecordBatch
) -> Inputs:
    """The first way of giving the columns on which the module runs. A guess is announced.

    Whole numbers and booleans go as floats, unless the module then fails, as an Embedding does.
    """
    bindings = possible_bindings(module, [each.name for each in columns])
    failures: list[SparkdlError] = []
    for binding in bindings:
        for inputs in islice(_typed_inputs(binding, columns, sample.schema), _MOST_TRIALS):
            try:
                run(module, inputs, sample, training=False)
            except SparkdlError as error:
                failures.append(error)
            else:
                _announce(binding, len(columns))
                return _keep_large_numbers(module, inputs, sample)
    raise _combined(failures, bindings[0], len(columns))


def _typed_inputs(
    binding: Binding, columns: Sequence[TensorColumn], schema: pa.Schema
) -> Iterator[Inputs]:
    """First all as floats, then with whole numbers as int64, and last with booleans as bool."""
    own_types = {}
    for place, column in enumerate(columns):
        kind = schema.field(column.name).type
        if is_whole(kind):
            own_types[place] = WHOLE
        elif pa.types.is_boolean(element_type(kind)):
            own_types[place] = BOOLEAN

    def typed(groups: Sequence[tuple[int, ...]]) -> Inputs:
        changed = list(columns)
        for place in (place for group in groups for place in group):
            column = columns[place]
            changed[place] = replace(column, dtype=own_types[place], tensor_shape=column.shape)
        return Inputs(tuple(changed), binding.arguments, binding.is_by_name)

    # The columns of one argument have one type.
    groups = [
        argument.columns
        for argument in binding.arguments
        if {own_types.get(place) for place in argument.columns} in ({WHOLE}, {BOOLEAN})
    ]
    whole = tuple(group for group in groups if own_types[group[0]] == WHOLE)
    yield typed(())
    if whole:
        yield typed(whole)
    for size in range(1, len(whole)):
        yield from map(typed, combinations(whole, size))
    for size in range(len(groups), 0, -1):
        yield from (typed(each) for each in combinations(groups, size) if set(each) - set(whole))


def _keep_large_numbers(module: nn.Module, inputs: Inputs, sample: pa.RecordBatch) -> Inputs:
    """Give as int64 each argument with whole numbers that float32 would round, or refuse it."""
    for argument in inputs.arguments:
        joined = [inputs.columns[place] for place in argument.columns]
        rounded = [each for each in joined if each.has_large_numbers and each.dtype != WHOLE]
        if not rounded:
            continue
        name = rounded[0].name
        if not all(is_whole(sample.schema.field(each.name).type) for each in joined):
            raise rounding_error(name, "it is joined with columns of other numbers")
        columns = tuple(
            replace(each, dtype=WHOLE) if place in argument.columns else each
            for place, each in enumerate(inputs.columns)
        )
        inputs = replace(inputs, columns=columns)
        try:
            run(module, inputs, sample, training=False)
        except SparkdlError as error:
            raise rounding_error(name, "the model does not take it as int64") from error
        log.info('The model gets "%s" as int64, since float32 would round its values.', name)
    return inputs


def rounding_error(column: str, reason: str) -> SparkdlError:
    return SparkdlError(
        f'the column "{column}" has whole numbers above 16,777,216 that float32 would round, and '
        f"{reason}. If they are amounts, cast the column to float or scale it. If they are ids, "
        "number them from 0, or use TaskEstimator."
    )


def _good_rows(inputs: Inputs, sample: pa.RecordBatch) -> list[list[Tensor]]:
    rows = []
    for place in range(len(sample)):
        with suppress(BadRecord):
            rows.append(inputs.read(sample.slice(place, 1)))
        if len(rows) == max(BATCH_SIZES):
            break
    return rows


def _describe(inputs: Inputs) -> str:
    """The arguments of the smallest batch, as in "2 x 3 float32"."""
    described = []
    for argument in inputs.arguments:
        tensors = [inputs.columns[place].zeros(BATCH_SIZES[0]) for place in argument.columns]
        shape = tuple(tensors[0].shape)
        if len(tensors) > 1:
            shape = (BATCH_SIZES[0], sum(each[0].numel() for each in tensors))
        described.append(f"{format_shape(shape)} {inputs.columns[argument.columns[0]].dtype}")
    return format_names(described)


def _announce(binding: Binding, column_count: int) -> None:
    if binding.is_doubtful:
        log.warning(
            "The names of inputCols do not settle how the model is called, so it gets %s. To "
            "choose otherwise, name each column as its argument of forward.",
            binding.description,
        )
    elif column_count > 1:
        log.info("The model gets %s.", binding.description)


def _combined(failures: Sequence[SparkdlError], first: Binding, column_count: int) -> SparkdlError:
    """The first failure may be only that of floats for an Embedding, so the second is shown too."""
    message = "\nAnd ".join(map(str, failures[:2]))
    if column_count > 1:
        message += f"\nThe first try gave it {first.description}."
    error = SparkdlError(message)
    error.__cause__ = failures[0].__cause__
    return error
