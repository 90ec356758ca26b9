"""Deals the rows of a job's DataFrames to its trainers, the same way every time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

if TYPE_CHECKING:
    from sparkdl.spark.frames import Frame

#: monotonically_increasing_id has the partition above this many bits, and the row below.
_ROW_BITS = 33


@dataclass(frozen=True)
class ShardPlan:
    """How one frame is shared out."""

    token: str
    frame: "Frame"
    #: The trainers that read it, or None for all.
    readers: int | None
    batch_size: int
    #: Whole batches go round in turn, which is Caffe's order. Otherwise single rows do, at random.
    in_order: bool
    #: Every reader must get some rows.
    trains: bool


def numbered(frame: "Frame") -> DataFrame:
    """With `row`, which counts from 0 across the partitions, and `order`, which sorts them."""
    starts, total = [], 0
    for partition in range(max(frame.counts, default=0) + 1):
        starts.append(total)
        total += frame.counts.get(partition, 0)
    start = f"coalesce(get({_array(starts)}, int(shiftright(`order`, {_ROW_BITS}))), 0)"
    records = frame.records.withColumn("order", F.monotonically_increasing_id())
    return records.withColumn("row", F.expr(f"{start} + (`order` & {(1 << _ROW_BITS) - 1})"))


def in_partitions(frame: DataFrame, count: int, partition: Column) -> DataFrame:
    """Spark places a row by the hash of its key, so each partition gets a key that lands there."""
    found = frame.sparkSession.range(0, 40 * count + 100, 1, 1).select(
        F.expr(f"pmod(hash(id), {count})"), "id"
    )
    keys: dict[int, int] = dict(found.collect())
    return frame.repartition(
        count, F.get(F.expr(_array(keys[at] for at in range(count))), partition.cast("int"))
    )


def distribute(
    session: SparkSession,
    deals: Sequence[ShardPlan],
    tasks: int,
    devices: int,
    virtual_world_size: int,
) -> DataFrame:
    """A partition for each task, sorted by `token` and `shard`. Each frame's rows are a struct."""
    # A row for every task, so that none has an empty partition.
    parts = [
        session.range(0, tasks, 1, 1).select(
            F.lit("").alias("token"), (F.col("id") * devices).alias("shard")
        )
    ]
    for each in deals:
        names = [f"`{name}`" for name in each.frame.records.columns if not name.startswith("kept")]
        shard = F.expr(_shard(each, each.readers or virtual_world_size)).alias("shard")
        rows = F.struct(*names).alias(each.token)
        parts.append(
            numbered(each.frame).select(F.lit(each.token).alias("token"), shard, "order", rows)
        )
    rows_of_all = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), parts)
    placed = in_partitions(rows_of_all, tasks, F.expr(f"(shard % {tasks * devices}) div {devices}"))
    return placed.sortWithinPartitions("token", "shard", "order")


def write_shards(batches: Iterable[Any], folder: str) -> None:
    """Writes a partition of `deal` as the files of `FrameDataset.shard_folder`."""
    import pyarrow.compute as pc

    from sparkdl.data.sources.columns import StoreWriter, to_store

    writers: dict[tuple[str, int], StoreWriter] = {}
    for batch in batches:
        start = 0
        while start < len(batch):
            tokens, shards = batch.column("token")[start:], batch.column("shard")[start:]
            size = pc.sum(pc.and_(pc.equal(tokens, tokens[0]), pc.equal(shards, shards[0]))).as_py()
            token, shard = tokens[0].as_py(), shards[0].as_py()
            if token:
                if (token, shard) not in writers:
                    writers[token, shard] = StoreWriter(Path(folder, token, str(shard)))
                rows = batch.column(token)[start : start + size]
                names = (each.name for each in rows.type)
                writers[token, shard].append(
                    to_store(dict(zip(names, rows.flatten(), strict=True)))
                )
            start += size


def _shard(deal: ShardPlan, readers: int) -> str:
    count = sum(deal.frame.counts.values())
    if deal.trains and count < readers:
        return f"explode(sequence(pmod(`row`, {count}), {readers - 1}L, {count}L))"
    if not deal.in_order:
        # Each round of rows starts at another trainer, so that no pattern in the labels survives.
        return f"pmod(`row` + hash(`row` div {readers}), {readers})"
    size = 1 if deal.trains and count < deal.batch_size * readers else deal.batch_size
    return f"pmod(`row` div {size}, {readers})"


def _array(numbers: Iterable[int]) -> str:
    return f"array({', '.join(f'{number}L' for number in numbers)})"
