"""Test and features as Spark jobs."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark import Accumulator
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType, StringType, StructField, StructType

from sparkdl.arrays import Array
from sparkdl.engine.devices import (
    local_devices,
    place,
)
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.row_files import RowFiles
from sparkdl.models.caffe.inference import Mean, Predictor, add_means
from sparkdl.models.caffe.jobs import InferenceJob
from sparkdl.models.caffe.summaries import summarize_sources
from sparkdl.models.caffe.training.reviewing import review
from sparkdl.report.run_report import Review
from sparkdl.report.skips import SkipLog
from sparkdl.spark.failures import explained
from sparkdl.spark.frames import Frames
from sparkdl.spark.python_workers import load_once, task_device, task_threads
from sparkdl.spark.scans import Piece, Tally, scan, tallies
from sparkdl.spark.session import is_local
from sparkdl.spark.staging import BroadcastPayload, ship
from sparkdl.spark.storage import HadoopStorage

ID_COLUMN = "SampleID"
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
    """A job that has been rehearsed on the driver."""

    def __init__(
        self, job: InferenceJob, frames: Frames, partitions: int, timeout_s: float = 300
    ) -> None:
        """`partitions` is for a source that is not a DataFrame."""
        self.job, self._session, self.skips = job, frames.session, SkipLog()
        self._timeout_s = timeout_s
        predictor = Predictor(job, torch.device("cpu"))
        self.blobs, self.count, self._batch_size = (
            predictor.blobs,
            predictor.count,
            predictor.batch_size,
        )
        #: What to print about the sources.
        self.summaries = summarize_sources("Data", job.fed, predictor.net)
        #: By partition: the records that its task has read, of a DataFrame that was not counted.
        self._counts: dict[int, int] = {}
        found = [frames.of(feed.dataset) for feed in job.fed.feeds]
        if any(found) and len(found) > 1:
            raise SparkdlError(
                "test and features read one DataFrame. Put its columns in one CoSData layer."
            )
        self._source: DataFrame | list[range] = predictor.partitions(partitions)
        for frame in filter(None, found):
            self._source = frame.records.coalesce(1) if predictor.carries_state else frame.records
        if is_local(self._session.sparkContext) and (
            warning := place(job.devices, [local_devices(job.devices)]).warning
        ):
            warn_once(warning)

    @property
    def records_read(self) -> int:
        """How many records there are. For a DataFrame, it is known once the job has run."""
        return self.count or sum(self._counts.values())

    def features(
        self, kept: Sequence[str] = (), then: tuple[Step, StructType | str] | None = None
    ) -> DataFrame:
        """`kept` names the columns that the source has kept.

        `then` is a step that turns the batches into others in the same task, and its schema.
        """
        fields = [
            each for each in getattr(self._source, "schema", ()) if each.name.startswith("kept")
        ]
        renamed = [
            StructField(name, each.dataType, True, each.metadata)
            for name, each in zip(kept, fields, strict=True)
        ]
        schema = feature_schema(self.blobs, renamed)
        task, (step, result) = self._task(schema.names), then or (iter, schema)
        return scan(
            self._session,
            self._source,
            lambda pieces: step(task.features(pieces)),
            result,
            self._batch_size,
        )

    def scores(self) -> dict[str, list[float]]:
        task = self._task(["result"])
        with explained("run the test"):
            try:
                rows = scan(
                    self._session, self._source, task.score, "result binary", self._batch_size
                ).collect()
            finally:
                task.job.close()
        results = [pickle.loads(result) for (result,) in rows]
        for failure in (each for each in results if isinstance(each, SparkdlError)):
            raise failure
        with closing(RowFiles(HadoopStorage(self._session))) as files:
            for batch in (batch for _, batches, _ in results for batch in batches):
                files.append(batch.path, batch.arrays())
        for *_, skipped in results:
            self.skips.add(skipped)
        self.skips.summarize()
        means: dict[str, Mean] = reduce(add_means, (each for each, *_ in results), {})
        if self.blobs and not means:
            raise SparkdlError("there are no records to test on.")
        return {name: mean.values() for name, mean in means.items()}

    def review(self) -> Review:
        """Of a job whose blobs are the scores and the labels."""
        task = self._task(["result"])
        with explained("review the model"), closing(task.job):
            rows = scan(
                self._session, self._source, task.review, "result binary", self._batch_size
            ).collect()
        return sum((pickle.loads(result) for (result,) in rows), Review())

    def _task(self, columns: Sequence[str]) -> "InferenceTask":
        context = self._session.sparkContext
        threads = task_threads(
            context, None if isinstance(self._source, DataFrame) else sum(map(bool, self._source))
        )
        # The listener must not refer to this object, which holds the model.
        listener = partial(_note_tally, self.skips, self._counts)
        mail = tallies(context, listener)
        return InferenceTask(
            ship(context, self.job, self._timeout_s),
            uuid.uuid4().hex,
            columns,
            threads,
            not is_local(context),
            mail,
        )


def _note_tally(skips: SkipLog, counts: dict[int, int], tally: Tally) -> None:
    skips.add(tally.skipped)
    counts[tally.partition] = tally.count


@dataclass(frozen=True)
class InferenceTask:
    job: BroadcastPayload
    token: str
    columns: Sequence[str]
    threads: int
    #: In local mode the driver has given any warning about devices already.
    warns: bool
    mail: "Accumulator[Any]"
    _held: list[Predictor] = field(default_factory=list)

    def score(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        """Bad input is returned, not raised: Spark would log its stacks, and try it again."""
        result: Any = ({}, [], {})
        count = 0
        try:
            for number, piece in enumerate(pieces):
                count += len(piece.records)
                predictor = self._predictor(fresh=number == 0)
                means = add_means(result[0], predictor.score(piece.records, piece.dataset))
                result = (means, predictor.rows, predictor.skipped)
            self.mail.add([Tally({}, count)])
        except SparkdlError as error:
            result = SparkdlError(str(error))
        yield pa.record_batch([pa.array([pickle.dumps(result)], pa.binary())], self.columns)

    def review(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        found = Review()
        for number, piece in enumerate(pieces):
            found += review(self._predictor(fresh=number == 0), piece.records, piece.dataset)
        yield pa.record_batch([pa.array([pickle.dumps(found)], pa.binary())], self.columns)

    def features(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        count = 0
        skipped: dict[str, str] = {}
        for number, piece in enumerate(pieces):
            count += len(piece.records)
            predictor = self._predictor(fresh=number == 0)
            names = piece.rows.schema.names if piece.rows else []
            kept = [piece.rows.column(name) for name in names if name.startswith("kept")]
            for found in predictor.features(piece.records, piece.dataset):
                columns = [pa.array(found.ids, pa.string()), *map(list_column, found.blobs)]
                columns += [each.take(found.positions) for each in kept]
                yield pa.record_batch(columns, self.columns)
            skipped = predictor.skipped
        self.mail.add([Tally(dict(skipped), count)])

    def _predictor(self, fresh: bool) -> Predictor:
        """`fresh` says that a task begins, so that nothing of the last one may be left."""
        if fresh:
            self._held[:] = [load_predictor(self.token, self.job.open, self.threads, self.warns)]
        return self._held[0]


def load_predictor(
    token: str, open_job: Callable[[], InferenceJob], threads: int | None, warns: bool
) -> Predictor:
    """For the start of a task. Nothing of an earlier task is left in it."""

    def load() -> Predictor:
        job = open_job()
        return Predictor(job, task_device(job.devices, warns))

    predictor = load_once(token, load, threads, is_reusable=lambda each: not each.carries_state)
    predictor.rows.clear()
    predictor.skipped.clear()
    return predictor


def list_column(rows: Array) -> Any:
    """An Arrow list for each row, over the array's own memory."""
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(rows.ravel(), pa.float32()))
