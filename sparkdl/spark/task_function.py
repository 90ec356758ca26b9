"""The function that runs a task's `predict` in Spark's Python workers."""

import importlib
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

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
from sparkdl.engine.inference import OwnsForward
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


class _WorkerModel(NamedTuple):
    predictor: TaskPredictor
    #: What runs the predictor's module, if another process has that.
    shared: SharedModel | None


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
    #: Only the workers of one driver share processes.
    driver_id: str

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        first = next(batches, None)
        if first is None:
            # An empty partition needs no model.
            return
        device = task_device(self.devices, warns=False, can_share=True)
        predictor, shared = load_once(self._token, device, self._load, self.threads)
        try:
            yield from self._predict(predictor, chain([first], batches))
        finally:
            if shared:
                shared.pause()

    @property
    def _token(self) -> str:
        return f"{self.bundle.token} {self.devices}"

    def _predict(
        self, predictor: TaskPredictor, batches: Iterator[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        predicted = predictor.predict(
            map(self.restore, batches),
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

    def _load(self, device: torch.device) -> _WorkerModel:
        bundle, module = self.bundle.build()
        if shared := self._shared_model(module, device):
            # The collate may run a part of the module, and has as many threads as beside a GPU.
            module.eval()
            if isinstance(bundle.task, OwnsForward):
                bundle.task.prepare_for(Accelerator.of(device))
            return _WorkerModel(TaskPredictor(bundle, CPU, shared), shared)
        # This worker needs a context of its own, for which the GPU may have no room.
        accelerator = Accelerator.of(task_device(self.devices, warns=False), self.devices.precision)
        runner = ModuleRunner(bundle.task, module, accelerator)
        return _WorkerModel(TaskPredictor(bundle, accelerator, runner), None)

    def _shared_model(self, module: nn.Module, device: torch.device) -> SharedModel | None:
        """None if this worker is to run the module itself."""
        weights = [each for each in (*module.parameters(), *module.buffers()) if not is_lazy(each)]
        size = sum(each.numel() * each.element_size() for each in weights)
        process = shared_process(self.devices, size, self.tasks_on_host)
        # If the task has put the module on the GPU, this worker has a context already.
        if process is None or any(each.is_cuda for each in weights):
            return None
        # That process can read no broadcast, so it gets the bytes, and opens this worker's files.
        files = self.bundle.files.opened()
        read = partial(bytes, self.bundle.read())
        lent = replace(self.bundle, read=read, files=SentFiles.lent(files))
        accelerator = Accelerator.of(device, self.devices.precision)
        try:
            return SharedModel(
                process=f"{self.driver_id}-{process}",
                device=device,
                token=self._token,
                loader=partial(_load_runner, lent, accelerator, self.threads, list(sys.path)),
                files=files,
            )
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
    sent: SentBundle, accelerator: Accelerator, threads: int | None, search_path: Sequence[str]
) -> ModuleRunner:
    """It is called in the shared process, which may be older than a file that Spark has added."""
    sys.path += [each for each in search_path if each not in sys.path]
    importlib.invalidate_caches()
    if threads:
        torch.set_num_threads(threads)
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
