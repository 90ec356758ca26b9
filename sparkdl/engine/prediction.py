"""Runs a task's `predict` over Arrow rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from sparkdl import user_code
from sparkdl.data.padding import rounded_lengths
from sparkdl.engine.accelerator import CPU, Accelerator
from sparkdl.engine.batches import (
    Batch,
    Predictions,
    make_batch,
    truncated_count,
    uses_global_generators,
)
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.evaluation import Evaluator
from sparkdl.engine.inference import prepare_for_inference
from sparkdl.engine.length_order import predict_by_length
from sparkdl.engine.output_columns import conform, merge_types, to_columns
from sparkdl.engine.seeds import mix_seed, seeded
from sparkdl.engine.task import BuiltInTask, Task, overrides
from sparkdl.errors import SparkdlError, format_names

#: These keep the draws of a batch's collate apart from those of its predict.
_COLLATE = 0
_PREDICT = 1


@dataclass(frozen=True)
class SampledTypes:
    """What some rows tell about the outputs."""

    #: It is None if no row was good. A type that the values leave open is Arrow's null type.
    schema: pa.Schema | None
    #: Why the first bad row is bad, if there is one.
    first_error: str | None


class ModuleRunner:
    """A task's module on its device."""

    def __init__(self, task: Task, module: nn.Module, accelerator: Accelerator) -> None:
        self._task = task
        self._module = module
        self._accelerator = accelerator
        self._evaluator = Evaluator(accelerator)
        accelerator.place(module)
        module.eval()
        prepare_for_inference(task, module, accelerator)

    def __call__(self, batch: Batch, seed: int, absent: Sequence[str]) -> pa.RecordBatch:
        """The outputs of the batch's good rows. `absent` names input columns that it lacks."""
        method = _predict_method(self._task)

        def forward() -> Any:
            return self._task.predict(self._module, self._accelerator.upload(batch.values))

        try:
            with seeded(seed), user_code.running(method):
                result = self._evaluator.run([seed], forward)
        except SparkdlError as error:
            if not absent:
                raise
            _refuse_absent_column(method, error.__cause__, absent)
            raise SparkdlError(
                f"{error}\nThe DataFrame lacks these of inputCols: {format_names(absent)}."
            ) from error.__cause__
        return to_columns(result, len(batch.kept), method)


#: A ModuleRunner, or what calls one in another process.
Runner = Callable[[Batch, int, Sequence[str]], pa.RecordBatch]


class TaskPredictor:
    """Makes a task's batches, and has them predicted. It keeps nothing from call to call."""

    def __init__(
        self, bundle: TaskBundle, accelerator: Accelerator, runner: Runner | None = None
    ) -> None:
        """Without a `runner`, this builds the bundle's module and puts it on the device."""
        self._task = bundle.task
        self._seed = bundle.seed
        self._accelerator = accelerator
        self._runner = runner or ModuleRunner(bundle.task, bundle.build(), accelerator)
        self._method = _predict_method(bundle.task)

    def predict(
        self,
        rows: Iterable[pa.RecordBatch],
        schema: pa.Schema,
        batch_size: int,
        partition: int = 0,
        absent: Sequence[str] = (),
        length_columns: Sequence[str] = (),
    ) -> Iterator[Predictions]:
        """Predict in batches of `batch_size`, however `rows` is cut. `schema` is of the outputs.

        Random draws depend on `partition` and on the batch's number. `absent` names the task's
        input columns that the rows lack. With `length_columns`, the task gets batches of rows in
        which those are about as long. The predictions are in the order of `rows` all the same.
        """

        def predict_part(part: Iterable[pa.RecordBatch], first_batch: int) -> Iterator[Predictions]:
            for given, batch, seed in self._batches(part, batch_size, partition, first_batch):
                columns = self._predict_filled(given, batch, seed, absent, batch_size)
                if columns is None:
                    nulls = [pa.nulls(len(given), field.type) for field in schema]
                    outputs = pa.record_batch(nulls, names=schema.names)
                else:
                    outputs = _with_null_rows(conform(columns, schema, self._method), batch)
                yield Predictions(given, outputs, batch.errors, truncated_count(self._task, batch))

        if length_columns:
            return predict_by_length(rebatch(rows, batch_size), length_columns, predict_part)
        return predict_part(rows, first_batch=0)

    def sample_types(
        self, rows: pa.RecordBatch, batch_size: int, absent: Sequence[str] = ()
    ) -> SampledTypes:
        """The first row is also tried alone, since the last batch of a partition may be so."""
        schema = None
        errors: list[str] = []
        for part in (rows, rows.slice(0, 1)):
            for given, batch, seed in self._batches([part], batch_size, partition=0):
                errors += batch.errors.values()
                columns = self._predict_batch(given, batch, seed, absent)
                if columns is None:
                    continue
                known = columns.schema if schema is None else schema
                schema = merge_types(known, columns.schema, self._method)
        return SampledTypes(schema, errors[0] if errors else None)

    def _batches(
        self, rows: Iterable[pa.RecordBatch], batch_size: int, partition: int, first_batch: int = 0
    ) -> Iterator[tuple[pa.RecordBatch, Batch, int]]:
        """Each batch's rows, what the collate made of them, and the seed of its predict."""

        def make(number: int, given: pa.RecordBatch) -> tuple[pa.RecordBatch, Batch, int]:
            batch = self._collate(given, mix_seed(self._seed, partition, number, _COLLATE))
            return given, batch, mix_seed(self._seed, partition, number, _PREDICT)

        def make_ahead(number: int, given: pa.RecordBatch) -> tuple[pa.RecordBatch, Batch, int]:
            _, batch, seed = make(number, given)
            return given, replace(batch, values=self._accelerator.upload_ahead(batch.values)), seed

        numbered = enumerate(rebatch(rows, batch_size), first_batch)
        if uses_global_generators(self._task) or not isinstance(self._task, BuiltInTask):
            yield from (make(number, given) for number, given in numbered)
            return
        # The rows are read here, since Spark's stream of them belongs to this thread.
        with ThreadPoolExecutor(1, "sparkdl-collate") as thread:
            pending: deque[Future[tuple[pa.RecordBatch, Batch, int]]] = deque()
            for number, given in numbered:
                pending.append(thread.submit(make_ahead, number, given))
                if len(pending) > 1:
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)

    def _collate(self, rows: pa.RecordBatch, seed: int) -> Batch:
        seeding = seeded(seed) if uses_global_generators(self._task) else nullcontext()
        with seeding, rounded_lengths(self._accelerator.compiles_each_shape):
            return make_batch(self._task, rows, training=False, seed=seed)

    def _predict_filled(
        self, rows: pa.RecordBatch, batch: Batch, seed: int, absent: Sequence[str], size: int
    ) -> pa.RecordBatch | None:
        """Where each shape is compiled, a short batch's good rows repeat until it has `size`."""
        count = len(batch.kept)
        if self._accelerator.compiles_each_shape and 0 < count < size:
            filled = rows.take(np.resize(batch.kept, size))
            full = self._collate(filled, mix_seed(seed, _COLLATE))
            if not full.errors and (columns := self._predict_batch(filled, full, seed, absent)):
                return columns.slice(0, count)
        return self._predict_batch(rows, batch, seed, absent)

    def _predict_batch(
        self, rows: pa.RecordBatch, batch: Batch, seed: int, absent: Sequence[str]
    ) -> pa.RecordBatch | None:
        """The outputs of the good rows, or None if there are none."""
        if not batch.kept:
            self._check_collate_has_its_columns(rows, absent)
            return None
        return self._runner(batch, seed, absent)

    def _check_collate_has_its_columns(self, rows: pa.RecordBatch, absent: Sequence[str]) -> None:
        """Without a column that it reads, a collate fails on all rows. They are not bad rows."""
        if not (absent and uses_global_generators(self._task)):
            return
        try:
            with seeded(self._seed):
                self._task.collate(rows.slice(0, 1), False)
        except Exception as error:
            _refuse_absent_column(f"{type(self._task).__name__}.collate", error, absent)


def copied_predictor(bundle: TaskBundle) -> TaskPredictor:
    """A predictor on the CPU, for trials that must leave the user's task as it is."""
    task, module = bundle.build_copy()
    return TaskPredictor(replace(bundle, task=task), CPU, ModuleRunner(task, module, CPU))


def check_predict(bundle: TaskBundle, sample: pa.RecordBatch) -> None:
    """Raise now what `transform` would raise after the training. A task need not have a predict."""
    if overrides(bundle.task, "predict") and len(sample):
        copied_predictor(bundle).sample_types(sample, batch_size=len(sample))


def rebatch(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of `size`. Only the last may be shorter."""
    parts: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        start = 0
        while start < len(batch):
            part = batch.slice(start, size - count)
            parts.append(part)
            start += len(part)
            count += len(part)
            if count == size:
                yield _joined(parts)
                parts = []
                count = 0
    if parts:
        yield _joined(parts)


def _joined(parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy, even of one part: a slice's lists still show all the values of their parent."""
    columns = zip(*(part.columns for part in parts), strict=True)
    return pa.record_batch([pa.concat_arrays(each) for each in columns], schema=parts[0].schema)


def _with_null_rows(columns: pa.RecordBatch, batch: Batch) -> pa.RecordBatch:
    """Put a row of nulls at the place of each bad row."""
    if not batch.errors:
        return columns
    places = np.full(len(batch.kept) + len(batch.errors), -1)
    places[list(batch.kept)] = np.arange(len(batch.kept))
    return columns.take(pa.array(places, mask=places < 0))


def _predict_method(task: Task) -> str:
    return f"{type(task).__name__}.predict"


def _refuse_absent_column(method: str, error: BaseException | None, absent: Sequence[str]) -> None:
    """Raise if `error` is what looking up an absent column raises, in a dict or in the rows."""
    if not isinstance(error, KeyError):
        return
    for name in absent:
        lookups: list[tuple[Any, ...]] = [(name,), (f"{name}_mask",)]
        # An empty batch gives Arrow's own error for that name, whatever its wording.
        try:
            pa.record_batch({}).column(name)
        except KeyError as from_arrow:
            lookups.append(from_arrow.args)
        if error.args in lookups:
            raise SparkdlError(
                f'{method} needs the column "{name}" of inputCols, which the DataFrame lacks. Add '
                f"that column, or let {method} do without it."
            ) from None
