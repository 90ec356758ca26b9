"""The function that runs a task's `predict` in Spark's Python workers."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import pyarrow as pa
import torch
from pyspark import TaskContext
from torch import nn
from torch.nn.parameter import is_lazy

from sparkdl import user_code
from sparkdl.engine.accelerator import CPU, Accelerator
from sparkdl.engine.batches import Predictions, describe_row
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.imports import Use, packages_of
from sparkdl.engine.packing import Packed
from sparkdl.engine.prediction import ModuleRunner, TaskPredictor
from sparkdl.engine.shared_model import SharedModel
from sparkdl.errors import BadRecord, SparkdlError
from sparkdl.gang.packages import Packages
from sparkdl.logs import log
from sparkdl.report.skips import SkipLog, describe_truncation
from sparkdl.spark.large_files import SentFiles
from sparkdl.spark.python_workers import load_once, shared_process, task_device

#: The field of the result that says why a row is bad.
ERROR_FIELD = "error"
_MOST_BATCH_BYTES = 16 << 20
_UNREAD_COLUMN_ADVICE = (
    "If the model does not read a column, such as a label, drop that before transform. "
)


def output_field(place: int) -> str:
    """The result's name for an output. The user's own names could collide with ERROR_FIELD."""
    return f"output{place}"


@dataclass(frozen=True)
class SentBundle:
    """A TaskBundle as the executors can get it."""

    #: It tells a worker whether it has loaded this bundle already.
    token: str
    #: In a task, this gives the pickle of the packed bundle.
    read: Callable[[], bytes]
    files: SentFiles
    packages: Packages

    def build(self) -> tuple[TaskBundle, nn.Module]:
        """In a task: the bundle, and its module."""
        packed: Packed = pickle.loads(self.read())
        open_file = cache(self.files.open)

        def unpack() -> TaskBundle:
            with user_code.running("loading the task on an executor"):
                bundle: TaskBundle = packed.unpack(open_file)
            return bundle

        bundle = unpack()
        unused = [bundle.task]
        task, module = bundle.build_from(lambda: unused.pop() if unused else unpack().task)
        return replace(bundle, task=task), module


def packages_of_prediction(bundle: TaskBundle) -> Packages:
    """What the Python workers import to run the task's `predict` as a column."""
    task = bundle.task
    uses: list[Use] = [__name__, "sparkdl.spark.arrow_udfs", task.model, task.collate, task.predict]
    return packages_of(bundle, "the task", uses)


@dataclass(frozen=True)
class TaskFunction:
    """From batches of input columns to batches of the outputs and ERROR_FIELD."""

    bundle: SentBundle
    #: It gives a batch as a collate sees it.
    restore: Callable[[pa.RecordBatch], pa.RecordBatch]
    #: What the user calls each of the input columns.
    column_names: Sequence[str]
    #: Those of the task's input columns that the DataFrame lacks.
    absent: Sequence[str]
    #: The input columns by whose length the rows are grouped into batches.
    length_columns: Sequence[str]
    outputs: pa.Schema
    batch_size: int
    on_bad_record: str
    #: A user's task gets all of inputCols that the frame has, whether or not it reads them.
    is_users_task: bool
    devices: DeviceRequest
    threads: int | None
    #: How many tasks run at once on a host, if the driver knows.
    tasks_on_host: int | None

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        first = next(batches, None)
        if first is None:
            # An empty partition needs no model.
            return
        token = f"{self.bundle.token} {self.devices}"
        device = task_device(self.devices, warns=False, can_share=True)
        predictor = load_once(token, device, self._load, self.threads)
        context = TaskContext.get()
        predicted = predictor.predict(
            map(self.restore, chain([first], batches)),
            schema=self.outputs,
            batch_size=self.batch_size,
            partition=context.partitionId() if context else 0,
            absent=self.absent,
            length_columns=self.length_columns,
        )
        skips = SkipLog()
        rows = 0
        truncated = 0
        for number, predictions in enumerate(predicted):
            self._report_bad_rows(predictions, skips, start=number * self.batch_size)
            rows += len(predictions.rows)
            truncated += predictions.truncated
            yield from _bounded(_result(predictions))
        skips.summarize()
        if truncated:
            log.warning("in one partition, %s", describe_truncation(truncated, rows, "input"))

    def _load(self, device: torch.device) -> TaskPredictor:
        bundle, module = self.bundle.build()
        if shared := self._shared_model(module, device):
            return TaskPredictor(bundle, CPU, shared)
        accelerator = Accelerator.of(device, self.devices.precision)
        return TaskPredictor(bundle, accelerator, ModuleRunner(bundle.task, module, accelerator))

    def _shared_model(self, module: nn.Module, device: torch.device) -> SharedModel | None:
        """None if this worker is to run the module itself."""
        weights = chain(module.parameters(), module.buffers())
        size = sum(each.numel() * each.element_size() for each in weights if not is_lazy(each))
        process = shared_process(self.devices, size, self.tasks_on_host)
        if process is None:
            return None
        precision = self.devices.precision
        # That process can read no broadcast, so it gets the bytes, and opens this worker's files.
        files = self.bundle.files.opened()
        read = partial(bytes, self.bundle.read())
        lent = replace(self.bundle, read=read, files=SentFiles.lent(files))
        loader = partial(_load_runner, lent, device, precision, self.threads)
        try:
            return SharedModel(f"{self.bundle.token}-{precision}-{process}", loader, files)
        except SparkdlError as error:
            # The task may need what only a worker has, such as SparkFiles.
            log.warning("each Python worker runs the model itself, since sharing failed: %s", error)
            return None

    def _report_bad_rows(self, predictions: Predictions, skips: SkipLog, start: int) -> None:
        if self.on_bad_record == "keep":
            return
        for place, cause in predictions.errors.items():
            row = describe_row(predictions.rows.rename_columns(self.column_names), place)
            if self.on_bad_record == "fail":
                advice = _UNREAD_COLUMN_ADVICE if self.is_users_task else ""
                raise BadRecord(
                    f'{row}: {cause}\n{advice}To leave out such rows, set onBadRecord="skip", or '
                    '"keep" to give them null outputs.'
                )
            skips.add({f"{row}, number {start + place + 1:,} of its partition": cause})


def _load_runner(
    sent: SentBundle, device: torch.device, precision: str, threads: int | None
) -> ModuleRunner:
    """It is called in the process that several workers share."""
    if threads:
        torch.set_num_threads(threads)
    accelerator = Accelerator.of(device, precision)
    accelerator.claim()
    bundle, module = sent.build()
    return ModuleRunner(bundle.task, module, accelerator)


def _result(predictions: Predictions) -> pa.RecordBatch:
    columns = {output_field(place): each for place, each in enumerate(predictions.outputs.columns)}
    causes = [predictions.errors.get(place) for place in range(len(predictions.rows))]
    columns[ERROR_FIELD] = pa.array(causes, pa.string())
    return pa.record_batch(columns)


def _bounded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """The batch in pieces of at most _MOST_BATCH_BYTES, or of one row."""
    if len(batch) == 1 or batch.nbytes <= _MOST_BATCH_BYTES:
        yield batch
        return
    half = len(batch) // 2
    yield from _bounded(batch.slice(0, half))
    yield from _bounded(batch.slice(half))
