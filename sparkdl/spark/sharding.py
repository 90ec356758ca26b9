"""Sends rows to the tasks that train on them, where they are written as shards."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkdl.arrays import Array
from sparkdl.data.arrow_types import with_whole_offsets
from sparkdl.data.shard_sorting import ShardSorter, Span
from sparkdl.data.shards import CHUNK_BYTES, shard_path
from sparkdl.errors import SparkdlError
from sparkdl.gang.allocator import trim_heap
from sparkdl.gang.cores import usable_cores
from sparkdl.gang.host_memory import usable_memory
from sparkdl.spark.arrow_batches import in_small_batches
from sparkdl.spark.settings import SparkSettings

#: monotonically_increasing_id has the partition above this many bits, and the row below.
ROW_BITS = 33
#: The `shard` of a row that is sent to each task only so that its partition is not empty.
_FILLER = -1
#: The share of a host's memory that its shards of one name are trusted to keep as page cache.
_CACHED_SHARE = 0.25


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


@dataclass(frozen=True)
class _Header:
    """It comes with the first row of each partition, and says which files the task writes."""

    sets: Sequence[_Files]
    task_of_rank: Sequence[int]
    in_row_order: bool


def distribute(
    sets: Sequence[ShardSet], tasks: int, devices: int, in_row_order: bool = False
) -> DataFrame:
    """A partition for each task, to be given to `write_shards`, which sorts it.

    Virtual rank v goes to task (v % (tasks * devices)) // devices. With `in_row_order`, each
    shard's file has its rows in their order, so that it can be read as a plain Arrow table.
    """
    session = sets[0].rows.sparkSession
    ranks = len(sets[0].spans)
    task_of_rank = [rank % (tasks * devices) // devices for rank in range(ranks)]
    fillers = session.range(tasks, numPartitions=1).select(
        F.col("id").alias("task"), F.lit(_FILLER).alias("shard"), F.lit(0).cast("long").alias("key")
    )
    parts = [
        each.rows.select(
            look_up(task_of_rank, F.col("shard")).alias("task"),
            # The shards of all the sets are numbered in one series.
            (index * ranks + F.col("shard")).cast("int").alias("shard"),
            "key",
            F.struct(*each.columns).alias(f"rows{index}"),
        )
        for index, each in enumerate(sets)
    ]
    rows = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), parts, fillers)
    if tasks == 1 and SparkSettings.of(session).is_local:
        # The rows are on this task's disk already.
        placed = rows.coalesce(1)
    else:
        placed = in_partitions(rows, tasks, F.col("task"))
    files = [_Files(each.name, each.spans, each.convert) for each in sets]
    header = F.lit(pickle.dumps(_Header(files, task_of_rank, in_row_order)))
    is_first = F.monotonically_increasing_id() % (1 << ROW_BITS) == 0
    opened = placed.drop("task").withColumn("header", F.when(is_first, header))
    return in_small_batches(opened, parts)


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
    """In its task, write a partition of `distribute` as files for Shard.open, empty ones too."""
    _sort_into_files(batches, folder)
    # This process now idles beside its trainers. Its allocators would keep hundreds of megabytes.
    pa.default_memory_pool().release_unused()
    trim_heap()


def _sort_into_files(batches: Iterable[pa.RecordBatch], folder: str) -> None:
    context = TaskContext.get()
    assert context
    remaining = iter(batches)
    first = next(remaining)
    header: _Header = pickle.loads(first["header"][0].as_py())
    owners = header.task_of_rank
    ranks = [rank for rank, owner in enumerate(owners) if owner == context.partitionId()]
    tasks_on_host = min(len(set(owners)), usable_cores())
    cached_bytes = int(_CACHED_SHARE * usable_memory() / tasks_on_host / max(1, len(ranks)))
    with ExitStack() as stack:
        sorters: dict[tuple[int, int], ShardSorter] = {}
        for index, files in enumerate(header.sets):
            schema = files.convert(_as_batch(first[f"rows{index}"][:0])).schema
            for rank in ranks:
                sorter = ShardSorter(shard_path(folder, files.name, rank), schema, cached_bytes)
                sorters[index, rank] = stack.enter_context(closing(sorter))
        # An iterator lets go of the first batch once it has passed it.
        remaining = itertools.chain(iter([first]), remaining)
        del first
        for batch in remaining:
            for index, rank, rows, keys in _by_shard(batch, len(owners)):
                sorters[index, rank].add(header.sets[index].convert(rows), keys)
            while sum(each.pending_bytes for each in sorters.values()) > CHUNK_BYTES:
                max(sorters.values(), key=attrgetter("pending_bytes")).flush()
        for (index, rank), sorter in sorters.items():
            span = header.sets[index].spans[rank]
            if len(sorter) < span.skip + span.size:
                raise SparkdlError(
                    "the DataFrame gave a trainer fewer rows than were counted for it. Write the "
                    "DataFrame to parquet, and train on that."
                )
            sorter.finish(span, must_copy=header.in_row_order)


def _by_shard(
    batch: pa.RecordBatch, ranks: int
) -> Iterator[tuple[int, int, pa.RecordBatch, Array]]:
    """The set, the virtual rank, the rows and the keys of each shard that the batch has."""
    shards = batch["shard"].to_numpy()
    keys = batch["key"].to_numpy()
    present = np.unique(shards[shards != _FILLER]).tolist()
    for shard in present:
        index, rank = divmod(shard, ranks)
        places = np.flatnonzero(shards == shard)
        rows = with_whole_offsets(batch[f"rows{index}"])
        # A slice saves a copy, but keeps the whole batch in memory until it has been written.
        is_slice = len(present) == 1 and places[-1] - places[0] < len(places)
        own = rows.slice(places[0], len(places)) if is_slice else rows.take(places)
        yield index, rank, _as_batch(own), keys[places]


def _as_batch(rows: pa.StructArray) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(rows.flatten(), [field.name for field in rows.type])
