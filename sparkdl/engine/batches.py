"""Turns rows into a batch with a task's collate, and finds the rows that it cannot use."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sparkdl import user_code
from sparkdl.engine.seeds import seed_host_generators
from sparkdl.engine.task import BuiltInTask, Task, overrides
from sparkdl.errors import BadRecord

_SHOWN_COLUMNS = 6


@dataclass(frozen=True)
class Batch:
    #: What the collate made of the good rows. It is None if there are none.
    values: Any
    #: The places of the good rows among those that were given.
    kept: Sequence[int]
    #: The cause for the place of each bad row.
    errors: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Predictions:
    """The outputs for one batch of rows."""

    rows: pa.RecordBatch
    #: One row for each of `rows`. All the outputs of a bad row are null.
    outputs: pa.RecordBatch
    #: The cause for the place of each bad row. The caller decides what follows.
    errors: Mapping[int, str]
    #: How many of the rows were too long, and have been cut.
    truncated: int


def uses_global_generators(task: Task) -> bool:
    """The user's collate may draw from them, so it cannot run in a thread beside the model."""
    if isinstance(task, BuiltInTask):
        return task.uses_global_generators
    return overrides(task, "collate")


def loss_weight(task: Task, batch: Batch) -> int:
    """The number of rows, or of tokens, that the batch's loss is the mean of."""
    if batch.kept and isinstance(task, BuiltInTask) and task.counts_tokens:
        return task.token_count(batch.values)
    return len(batch.kept)


def truncated_count(task: Task, batch: Batch) -> int:
    """How many of the batch's rows were too long, and have been cut."""
    if batch.kept and isinstance(task, BuiltInTask):
        return task.truncated_count(batch.values)
    return 0


def make_batch(task: Task, rows: pa.RecordBatch, training: bool, seed: int) -> Batch:
    """A row is bad if the collate fails on that row alone. The caller decides what follows.

    Where `uses_global_generators`, this seeds them.
    """
    try:
        return Batch(_collate(task, rows, training, seed), range(len(rows)))
    except BadRecord:
        errors = _find_bad_rows(task, rows, training, seed)
        if not errors:
            # The rows are good one by one, but do not go together.
            raise
    kept = [place for place in range(len(rows)) if place not in errors]
    values = _collate(task, rows.take(kept), training, seed) if kept else None
    return Batch(values, kept, errors)


def describe_row(rows: pa.RecordBatch, place: int) -> str:
    """A DataFrame's rows have no numbers, so a message shows a row's values, shortened."""
    (row,) = rows.slice(place, 1).to_pylist()
    shown = [f"{name}={_shortened(value)}" for name, value in list(row.items())[:_SHOWN_COLUMNS]]
    if len(row) > _SHOWN_COLUMNS:
        shown.append("...")
    return f"the row ({', '.join(shown)})"


def bad_row_error(row: str, cause: str) -> BadRecord:
    """What ends a job under onBadRecord="fail". `row` is from `describe_row`."""
    return BadRecord(f'{row}: {cause}\nTo leave out such rows, set onBadRecord="skip".')


def _collate(task: Task, rows: pa.RecordBatch, training: bool, seed: int) -> Any:
    if uses_global_generators(task):
        seed_host_generators(seed)
    if isinstance(task, BuiltInTask):
        return task.make_batch(rows, training, seed)
    with user_code.running(f"{type(task).__name__}.collate", BadRecord):
        return task.collate(rows, training)


def _find_bad_rows(task: Task, rows: pa.RecordBatch, training: bool, seed: int) -> dict[int, str]:
    errors = {}
    for place in range(len(rows)):
        try:
            _collate(task, rows.slice(place, 1), training, seed)
        except BadRecord as error:
            errors[place] = str(error)
    return errors


def _shortened(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    if isinstance(value, dict):
        fields = (f"{name}={_shortened(part)}" for name, part in value.items())
        return f"({', '.join(fields)})"
    if isinstance(value, str) and len(value) <= 200:
        return repr(value)
    return reprlib.repr(value)
