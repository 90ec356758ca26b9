"""Test and features as Spark jobs."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark import Accumulator
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import ArrayType, FloatType, StringType, StructField, StructType

from sparkdl.arrays import Array
from sparkdl.engine.devices import DeviceRequest, local_devices, place
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.row_files import RowFiles
from sparkdl.models.caffe.imports import packages_of_payload
from sparkdl.models.caffe.inference import Mean, Predictor, add_means
from sparkdl.models.caffe.jobs import InferenceJob
from sparkdl.models.caffe.locating.locator import Locator
from sparkdl.models.caffe.net.detections import holds_detections
from sparkdl.models.caffe.summaries import summarize_sources
from sparkdl.models.caffe.training.reviewing import review
from sparkdl.report.run_report import Review
from sparkdl.report.skips import SkipLog
from sparkdl.spark.checked import Checked
from sparkdl.spark.failures import explained
from sparkdl.spark.frames import Frames
from sparkdl.spark.overlays import DETECTIONS_MARK
from sparkdl.spark.python_workers import load_once, task_device, task_threads
from sparkdl.spark.scans import Chunk, TaskSummary, Work, scan, summary_accumulator
from sparkdl.spark.session import is_local
from sparkdl.spark.staging import BroadcastPayload, ship
from sparkdl.spark.storage import HadoopStorage

ID_COLUMN = "SampleID"
#: Turns Arrow batches into other Arrow batches.
Step = Callable[[Iterable[Any]], Iterator[Any]]


def float_columns(names: Iterable[str]) -> list[StructField]:
    return [StructField(name, ArrayType(FloatType())) for name in names]


def feature_schema(blobs: Iterable[str], kept: Iterable[StructField] = ()) -> StructType:
    schema = StructType([StructField(ID_COLUMN, StringType()), *float_columns(blobs), *kept])
    seen: dict[str, str] = {}
    for name in schema.names:
        if name.lower() in seen:
            raise SparkdlError(
                f'Spark would take the columns "{seen[name.lower()]}" and "{name}" for one. '
                "Rename a blob or a column."
            )
        seen[name.lower()] = name
    return schema


class Inference:
    """Runs a net over a source on Spark. The constructor first builds it on the driver."""

    def __init__(
        self, job: InferenceJob, frames: Frames, partitions: int, timeout_s: float = 300
    ) -> None:
        """`partitions` is the number of tasks for a source that is not a DataFrame."""
        self.job = job
        self.skips = SkipLog()
        self._session = frames.session
        self._timeout_s = timeout_s
        predictor = Predictor(job, torch.device("cpu"))
        self.blobs = predictor.blobs
        self._detection_blobs = _detections_in_whole_images(predictor)
        self.count = predictor.count
        self._batch_size = predictor.batch_size
        #: What to print about the sources.
        self.summaries = summarize_sources("Data", job.net_with_inputs, predictor.net)
        #: How many records each partition's task has read. A DataFrame is not counted beforehand.
        self._counts: dict[int, int] = {}
        found = [frames.of(each.dataset) for each in job.net_with_inputs.inputs]
        if any(found) and len(found) > 1:
            raise SparkdlError(
                "test and features read one DataFrame. Put its columns in one CoSData layer."
            )
        self._source: DataFrame | list[range] = predictor.partitions(partitions)
        for frame in filter(None, found):
            # A net that carries state from batch to batch must see all the rows in one task.
            self._source = frame.records.coalesce(1) if predictor.carries_state else frame.records
        if is_local(self._session.sparkContext):
            placement = place(job.devices, [local_devices(job.devices)])
            if placement.warning:
                warn_once(placement.warning)

    @property
    def records_read(self) -> int:
        """How many records there are. For a DataFrame, it is known once the job has run."""
        return self.count or sum(self._counts.values())

    def features(
        self, kept: Sequence[str] = (), then: tuple[Step, StructType | str] | None = None
    ) -> DataFrame:
        """Returns a lazy DataFrame with each record's id and blobs.

        `kept` names the columns that the source has kept. `then` is a further step that turns the
        Arrow batches into others in the same task, together with the schema of its result.
        """
        fields = [
            each for each in getattr(self._source, "schema", ()) if each.name.startswith("kept")
        ]
        renamed = [
            StructField(name, each.dataType, True, each.metadata)
            for name, each in zip(kept, fields, strict=True)
        ]
        schema = feature_schema(self.blobs, renamed)
        for blob in self._detection_blobs:
            schema[blob].metadata = DETECTIONS_MARK
        task = self._task(schema.names)
        if then is None:
            return self._scan(task.features, schema)
        step, step_schema = then
        return self._scan(lambda chunks: step(task.features(chunks)), step_schema)

    def located(self, locator: Locator) -> DataFrame:
        """Returns a lazy DataFrame with each image's boxes, or its mask."""
        task = self._task(locator.schema.names)
        return self._scan(partial(task.located, locator), from_arrow_schema(locator.schema))

    def scores(self) -> dict[str, list[float]]:
        """Runs the test, and returns the mean of each of the net's outputs."""
        task = self._task(["result"])
        with explained("run the test"), closing(task.job):
            results = self._collect(task.score)
        for result in results:
            if isinstance(result, SparkdlError):
                raise result
        with closing(RowFiles(HadoopStorage(self._session))) as files:
            for result in results:
                for batch in result.rows:
                    files.append(batch.path, batch.arrays())
        means: dict[str, Mean] = {}
        for result in results:
            self.skips.add(result.skipped)
            means = add_means(means, result.means)
        self.skips.summarize()
        if self.blobs and not means:
            raise SparkdlError("there are no records to test on.")
        return {name: mean.values() for name, mean in means.items()}

    def review(self) -> Review:
        """Compares predictions with labels. The job's blobs must be the scores and the labels."""
        task = self._task(["result"])
        with explained("review the model"), closing(task.job):
            reviews = self._collect(task.review)
        total: Review = sum(reviews, Review())
        return total

    def _scan(self, work: Work, schema: StructType | str) -> DataFrame:
        checked = Checked(work, packages_of_payload(self.job))
        return scan(self._session, self._source, checked, schema, multiple=self._batch_size)

    def _collect(self, work: Work) -> list[Any]:
        """Runs work that yields one pickled result in each task, and returns the results."""
        rows = self._scan(work, "result binary").collect()
        return [pickle.loads(row.result) for row in rows]

    def _task(self, columns: Sequence[str]) -> "InferenceTask":
        context = self._session.sparkContext
        busy_tasks = None
        if not isinstance(self._source, DataFrame):
            busy_tasks = len([indices for indices in self._source if indices])
        # The listener must not refer to this object, which holds the model.
        listener = partial(_note_summary, self.skips, self._counts)
        return InferenceTask(
            job=ship(context, self.job, self._timeout_s),
            token=uuid.uuid4().hex,
            columns=columns,
            threads=task_threads(context, busy_tasks),
            devices=self.job.devices,
            warns=not is_local(context),
            summaries=summary_accumulator(context, listener),
        )


def _detections_in_whole_images(predictor: Predictor) -> list[str]:
    """The blobs whose boxes can be drawn over a record's image, since no crop has moved them."""
    inputs = predictor.net_with_inputs.inputs
    if any(top.image and top.image.crop_size for each in inputs for top in each.spec.tops):
        return []
    return [blob for blob in predictor.blobs if holds_detections(predictor.net.graph, blob)]


def _note_summary(skips: SkipLog, counts: dict[int, int], summary: TaskSummary) -> None:
    skips.add(summary.skipped)
    counts[summary.partition] = summary.count


@dataclass
class _Scores:
    """What one task of a test has found."""

    means: dict[str, Mean] = field(default_factory=dict)
    #: The batches that the net's output layers are to append to their files.
    rows: Sequence[Any] = ()
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class InferenceTask:
    """The executors' side of an Inference. Each public method is the `work` of a scan."""

    job: BroadcastPayload
    #: Identifies the job, so that a Python worker builds its net only once.
    token: str
    columns: Sequence[str]
    threads: int
    devices: DeviceRequest
    #: Whether to warn about devices. In local mode the driver has done so already.
    warns: bool
    summaries: "Accumulator[Any]"

    def score(self, chunks: Iterable[Chunk]) -> Iterator[Any]:
        result: _Scores | SparkdlError
        try:
            result = self._score(chunks)
        except SparkdlError as error:
            # If this were raised, Spark would log its stacks and run the task again.
            result = SparkdlError(str(error))
        yield self._pickled(result)

    def review(self, chunks: Iterable[Chunk]) -> Iterator[Any]:
        total = Review()
        for predictor, chunk in self._with_predictor(chunks):
            total += review(predictor, chunk.records, chunk.dataset)
        yield self._pickled(total)

    def features(self, chunks: Iterable[Chunk]) -> Iterator[Any]:
        for predictor, chunk in self._with_summary(chunks):
            names = chunk.rows.schema.names if chunk.rows else []
            kept = [chunk.rows.column(name) for name in names if name.startswith("kept")]
            for found in predictor.features(chunk.records, chunk.dataset):
                columns = [pa.array(found.ids, pa.string()), *map(list_column, found.blobs)]
                columns += [column.take(found.positions) for column in kept]
                yield pa.record_batch(columns, self.columns)

    def located(self, locator: Locator, chunks: Iterable[Chunk]) -> Iterator[Any]:
        for predictor, chunk in self._with_summary(chunks):
            for rows in locator.rows(predictor, chunk.records, chunk.dataset):
                yield pa.RecordBatch.from_pylist(rows, locator.schema)

    def _with_summary(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Predictor, Chunk]]:
        """Works like `_with_predictor`, and at the end reports the records read and skipped."""
        count = 0
        skipped: dict[str, str] = {}
        for predictor, chunk in self._with_predictor(chunks):
            count += len(chunk.records)
            yield predictor, chunk
            skipped = predictor.skipped
        self.summaries.add([TaskSummary(dict(skipped), count)])

    def _score(self, chunks: Iterable[Chunk]) -> _Scores:
        scores = _Scores()
        count = 0
        for predictor, chunk in self._with_predictor(chunks):
            count += len(chunk.records)
            scores.means = add_means(scores.means, predictor.score(chunk.records, chunk.dataset))
            scores.rows = predictor.rows
            scores.skipped = predictor.skipped
        self.summaries.add([TaskSummary({}, count)])
        return scores

    def _with_predictor(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Predictor, Chunk]]:
        """Pairs each chunk with the task's predictor. A task with no chunks loads none."""
        predictor = None
        for chunk in chunks:
            if predictor is None:
                predictor = self._load_predictor()
            yield predictor, chunk

    def _load_predictor(self) -> Predictor:
        """The job's predictor for a new task, with nothing of an earlier task left in it."""
        predictor = load_once(
            self.token,
            task_device(self.devices, self.warns),
            lambda device: Predictor(self.job.open(), device),
            self.threads,
            is_reusable=lambda each: not each.carries_state,
        )
        predictor.rows.clear()
        predictor.skipped.clear()
        return predictor

    def _pickled(self, result: object) -> Any:
        return pa.record_batch([pa.array([pickle.dumps(result)], pa.binary())], self.columns)


def list_column(rows: Array | list[Array]) -> Any:
    """Returns an Arrow list for each row. The values of a 2-D array are not copied."""
    if isinstance(rows, list):
        return pa.array(rows, pa.list_(pa.float32()))
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(rows.ravel(), pa.float32()))
