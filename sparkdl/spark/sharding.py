"""Sends rows to the tasks that train on them, where they are written as shards."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkdl.data.shards import shard_path, write_batches
from sparkdl.errors import SparkdlError
from sparkdl.spark.arrow_batches import in_small_batches

#: The `set` of the row that opens each partition, and that says which files its task writes.
_HEADER = -1


class Span(NamedTuple):
    """Of the sorted rows that are sent to a shard, it leaves out `skip` and keeps `size`."""

    skip: int
    size: int


@dataclass(frozen=True)
class ShardSet:
    """Rows that become a shard of one name for each virtual rank."""

    name: str
    #: It has `shard`, which is a virtual rank, `key`, which sorts a shard, and `columns`.
    rows: DataFrame
    columns: Sequence[str]
    #: One for each virtual rank.
    spans: Sequence[Span]
    #: Turns a batch of `columns` into what is written. It runs in the task.
    convert: Callable[[pa.RecordBatch], pa.RecordBatch]


@dataclass(frozen=True)
class _Files:
    """What a task knows of a ShardSet."""

    name: str
    spans: Sequence[Span]
    convert: Callable[[pa.RecordBatch], pa.RecordBatch]


def distribute(sets: Sequence[ShardSet], tasks: int, devices: int) -> DataFrame:
    """A partition for each task, to be given to `write_shards`.

    Virtual rank v goes to task (v % (tasks * devices)) // devices.
    """
    files = [_Files(each.name, each.spans, each.convert) for each in sets]
    virtual_ranks = range(len(sets[0].spans))
    task_of_rank = [rank % (tasks * devices) // devices for rank in virtual_ranks]
    task_numbers = sets[0].rows.sparkSession.range(tasks, numPartitions=1)
    headers = task_numbers.select(
        F.col("id").alias("task"),
        F.lit(_HEADER).alias("set"),
        F.lit(pickle.dumps((files, task_of_rank))).alias("header"),
    )
    parts = [
        each.rows.select(
            look_up(task_of_rank, F.col("shard")).alias("task"),
            F.lit(index).alias("set"),
            F.col("shard").cast("long").alias("shard"),
            "key",
            F.struct(*each.columns).alias(f"rows{index}"),
        )
        for index, each in enumerate(sets)
    ]
    rows = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), parts, headers)
    placed = in_partitions(rows, tasks, F.col("task")).sortWithinPartitions("set", "shard", "key")
    return in_small_batches(placed, parts)


def in_partitions(frame: DataFrame, count: int, partition: Column) -> DataFrame:
    """Put each row in the partition with that number."""
    return frame.repartition(count, look_up(_partition_keys(frame.sparkSession, count), partition))


def look_up(numbers: Iterable[int], index: Column) -> Column:
    """`numbers[index]`, as a long. One string reaches the JVM far sooner than many literals."""
    table = F.split(F.lit(",".join(map(str, numbers))), ",").cast("array<long>")
    return F.get(table, index.cast("int"))


def _partition_keys(session: SparkSession, count: int) -> list[int]:
    """Spark places a row by the hash of its key. This finds a key that lands in each partition."""
    # A query of literal values runs on the driver, without a job.
    query = (
        f"select transform(sequence(0L, last), key -> pmod(hash(key), {count})) "
        f"from values ({40 * count + 100}L) as limits(last)"
    )
    ((partitions,),) = session.sql(query).collect()
    keys = {partition: key for key, partition in enumerate(partitions)}
    return [keys[partition] for partition in range(count)]


def write_shards(batches: Iterable[pa.RecordBatch], folder: str) -> None:
    """Write a partition of `distribute` as files for Shard.open, the empty ones too."""
    remaining = iter(batches)
    first = next(remaining)
    task = first["task"][0].as_py()
    all_files, task_of_rank = pickle.loads(first["header"][0].as_py())
    ranks = [rank for rank, owner in enumerate(task_of_rank) if owner == task]
    runs = itertools.chain.from_iterable(map(_runs, itertools.chain([first[1:]], remaining)))
    shards = itertools.groupby(runs, key=itemgetter(0))
    # The files are written in the order in which their rows are sorted.
    arrived, own_runs = next(shards, (None, iter(())))
    for index, files in enumerate(all_files):
        schema = files.convert(_as_batch(first[f"rows{index}"][:0])).schema
        for rank in ranks:
            has_rows = arrived == (index, rank)
            sent = (rows for _, rows in own_runs) if has_rows else ()
            kept = map(files.convert, _trimmed(sent, files.spans[rank]))
            write_batches(shard_path(folder, files.name, rank), schema, kept)
            if has_rows:
                arrived, own_runs = next(shards, (None, iter(())))
    assert arrived is None, f"task {task} was sent rows of {arrived}"


def _runs(batch: pa.RecordBatch) -> Iterator[tuple[tuple[int, int], pa.RecordBatch]]:
    """The batch in pieces, each with the set and the virtual rank of all its rows."""
    if not len(batch):
        return
    sets = batch["set"].to_numpy()
    ranks = batch["shard"].to_numpy()
    changes = np.flatnonzero(np.diff(sets) | np.diff(ranks)) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(batch)]):
        index = int(sets[start])
        yield (index, int(ranks[start])), _as_batch(batch[f"rows{index}"][start:stop])


def _as_batch(rows: pa.StructArray) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(rows.flatten(), [field.name for field in rows.type])


def _trimmed(batches: Iterable[pa.RecordBatch], span: Span) -> Iterator[pa.RecordBatch]:
    end = span.skip + span.size
    seen = 0
    for batch in batches:
        start = max(span.skip - seen, 0)
        stop = min(end - seen, len(batch))
        if start < stop:
            yield batch[start:stop]
        seen += len(batch)
    if seen < end:
        raise SparkdlError(
            "the DataFrame gave a trainer fewer rows than were counted for it. Write the "
            "DataFrame to parquet, and train on that."
        )
