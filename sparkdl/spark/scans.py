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
from sparkdl.data.records import Dataset
from sparkdl.data.sources.columns import dataset_of
from sparkdl.spark.frames import store_of
from sparkdl.spark.session import prepare_workers


@dataclass(frozen=True)
class Piece:
    records: range
    #: Both are None where the range is of a dataset that the task can read itself.
    dataset: Dataset | None = None
    rows: Any = None


#: Turns a task's pieces into Arrow batches.
Work = Callable[[Iterable[Piece]], Iterator[Any]]


def scan(
    session: SparkSession,
    source: DataFrame | Sequence[range],
    work: Work,
    schema: StructType | str,
    multiple: int = 1,
) -> DataFrame:
    """A DataFrame's pieces have a `multiple` of rows, apart from each task's last."""
    prepare_workers(session.sparkContext)
    if isinstance(source, DataFrame):
        return source.mapInArrow(partial(over_rows, work, multiple), schema)
    seeds = session.range(len(source), numPartitions=len(source))
    return seeds.mapInArrow(partial(_over_ranges, work, source), schema)


def over_rows(work: Work, multiple: int, batches: Iterable[Any]) -> Iterator[Any]:
    aligned = _aligned(batches, multiple)
    return work(Piece(range(len(rows)), dataset_of(store_of(rows)), rows) for rows in aligned)


def _over_ranges(work: Work, parts: Sequence[range], seeds: Iterable[Any]) -> Iterator[Any]:
    numbers = [number for batch in seeds for number in batch.column(0).to_pylist()]
    return work(Piece(parts[number]) for number in numbers if parts[number])


def _aligned(batches: Iterable[Any], multiple: int) -> Iterator[Any]:
    rest = None
    for batch in batches:
        if rest is not None:
            needed = multiple - len(rest)
            (rest,) = pa.Table.from_batches([rest, batch[:needed]]).combine_chunks().to_batches()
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


@dataclass(frozen=True)
class Tally:
    """What a finished task tells the driver."""

    skipped: dict[str, str]
    count: int = 0
    #: The sum of its images.
    total: Array | None = None
    partition: int = field(
        default_factory=lambda: task.partitionId() if (task := TaskContext.get()) else 0
    )


class _Mailbox(list[Tally]):
    """The driver's has a listener, and keeps nothing."""

    listener: Callable[[Tally], object] | None = None


class _Delivery(AccumulatorParam[Any]):
    def zero(self, value: Any) -> Any:
        return _Mailbox()

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        for tally in value2:
            (value1.listener or value1.append)(tally)
        return value1


def tallies(context: SparkContext, listener: Callable[[Tally], object]) -> "Accumulator[Any]":
    """Tasks `add` a list of tallies. A task that Spark runs again is heard again."""
    mailbox = _Mailbox()
    mailbox.listener = listener
    return context.accumulator(mailbox, _Delivery())
