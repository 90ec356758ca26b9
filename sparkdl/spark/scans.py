"""One pass over a source's records as a Spark job, whether or not the source is a DataFrame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import Accumulator, AccumulatorParam, SparkContext, TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from sparkdl.arrays import Array
from sparkdl.data.records import Dataset, Records
from sparkdl.data.sources.columns import dataset_of
from sparkdl.spark.arrow_batches import limit_session_batches
from sparkdl.spark.frames import store_of
from sparkdl.spark.session import prepare_workers

#: A task reads this many records at a time.
_READ_RECORDS = 64


@dataclass(frozen=True)
class Chunk:
    """Some consecutive records that a task works on."""

    records: range
    #: A DataFrame's rows, as a Dataset and as an Arrow batch. For any other source both are None,
    #: and `records` are indices into the source itself.
    dataset: Dataset | None = None
    rows: Any = None

    def read(self, source: Dataset) -> Iterator[Records]:
        """Yields the records in small batches. `source` is the dataset of the whole scan."""
        dataset = source if self.dataset is None else self.dataset
        read = dataset.open()
        for start in range(0, len(self.records), _READ_RECORDS):
            yield read(self.records[start : start + _READ_RECORDS])


#: Turns a task's chunks into Arrow batches.
Work = Callable[[Iterable[Chunk]], Iterator[Any]]


def scan(
    session: SparkSession,
    source: DataFrame | Sequence[range],
    work: Work,
    schema: StructType | str,
    multiple: int = 1,
) -> DataFrame:
    """Returns a DataFrame of what `work` yields, with a task for each partition of `source`.

    `source` is a DataFrame, or a range of indices for each task. The length of a DataFrame's chunks
    is a multiple of `multiple`, except for each task's last.
    """
    prepare_workers(session.sparkContext)
    if isinstance(source, DataFrame):
        limit_session_batches(source)
        return source.mapInArrow(partial(_over_rows, work, multiple), schema)
    task_numbers = session.range(len(source), numPartitions=len(source))
    return task_numbers.mapInArrow(partial(_over_ranges, work, source), schema)


def _over_rows(work: Work, multiple: int, batches: Iterable[Any]) -> Iterator[Any]:
    aligned = _aligned(batches, multiple)
    return work(Chunk(range(len(rows)), dataset_of(store_of(rows)), rows) for rows in aligned)


def _over_ranges(work: Work, parts: Sequence[range], task_numbers: Iterable[Any]) -> Iterator[Any]:
    numbers = [number for batch in task_numbers for number in batch.column(0).to_pylist()]
    return work(Chunk(parts[number]) for number in numbers if parts[number])


def _aligned(batches: Iterable[Any], multiple: int) -> Iterator[Any]:
    """Cuts and joins Arrow batches, so that all but the last have a multiple of rows."""
    rest = None
    for batch in batches:
        if rest is not None:
            needed = multiple - len(rest)
            joined = pa.Table.from_batches([rest, batch[:needed]]).combine_chunks()
            (rest,) = joined.to_batches()
            if len(rest) < multiple:
                continue
            yield rest
            batch = batch[needed:]
        whole = len(batch) // multiple * multiple
        if whole:
            yield batch[:whole]
        rest = batch[whole:] if whole < len(batch) else None
    if rest is not None:
        yield rest


def _partition_id() -> int:
    task = TaskContext.get()
    return task.partitionId() if task else 0


@dataclass(frozen=True)
class TaskSummary:
    """What a finished task tells the driver."""

    #: The bad records that it has left out, and why.
    skipped: dict[str, str]
    count: int = 0
    #: The sum of its images, if a mean is wanted.
    total: Array | None = None
    partition: int = field(default_factory=_partition_id)


class _Summaries(list[TaskSummary]):
    """An accumulator's value. In a task it collects. On the driver it only calls `listener`."""

    listener: Callable[[TaskSummary], object] | None = None


class _SummariesParam(AccumulatorParam[Any]):
    def zero(self, value: Any) -> Any:
        return _Summaries()

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        for summary in value2:
            if value1.listener:
                value1.listener(summary)
            else:
                value1.append(summary)
        return value1


def summary_accumulator(
    context: SparkContext, listener: Callable[[TaskSummary], object]
) -> "Accumulator[Any]":
    """Returns an accumulator to which tasks `add` a list of summaries, for `listener` to receive.

    If Spark runs a task again, the listener receives its summary again.
    """
    summaries = _Summaries()
    summaries.listener = listener
    return context.accumulator(summaries, _SummariesParam())
