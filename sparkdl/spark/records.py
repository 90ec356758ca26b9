"""The records of a Caffe data layer as a DataFrame, and how they are shared among trainers."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkdl.data.shard_sorting import Span
from sparkdl.data.shards import shard_sizes
from sparkdl.data.sources.columns import to_shard_batch
from sparkdl.spark.failures import explained
from sparkdl.spark.hash_order import HashOrder, bucket_of, exact_sum, hash_orders, with_hash
from sparkdl.spark.sharding import ROW_BITS, ShardSet, look_up
from sparkdl.spark.stored import StoredRows

#: The solver's seed shuffles each shard. It has no say in which rows a shard gets.
_SHARD_SEED = 0


class Frame(Protocol):
    """Records in the columns of `select_records`."""

    @property
    def records(self) -> DataFrame: ...

    @property
    def counts(self) -> dict[int, int]:
        """The rows of each partition."""


@dataclass(frozen=True)
class LazyFrame:
    """Records that each query evaluates anew."""

    records: DataFrame

    @cached_property
    def counts(self) -> dict[int, int]:
        with explained("count the records"):
            return dict(self.records.groupBy(F.spark_partition_id()).count().collect())


class _Summary(NamedTuple):
    #: The rows of each partition.
    counts: dict[int, int]
    #: The rows of each bucket of the order in which they are shared out.
    buckets: dict[int, int]
    checksum: int
    #: This one also changes with the rows' partitions and their order in them.
    ordered_checksum: int


class StoredFrame:
    """Records that are evaluated once, for training. `close` frees them."""

    def __init__(self, records: DataFrame, name: str) -> None:
        # A record without an id gets its place as one, which must not decide its order.
        values = [each for each in records.columns if each.isdigit()]
        self.columns = ["id", *values]
        hashed = with_hash(records.select(*self.columns), values)
        self._stored = StoredRows(hashed, name, _summarize)
        #: Trainers have read the rows by their places, so rows that are read again must keep them.
        self.keeps_order = False

    @property
    def records(self) -> DataFrame:
        return self.hashed.drop("hash")

    @property
    def hashed(self) -> DataFrame:
        return self._stored.frame(self._is_same)

    @property
    def counts(self) -> dict[int, int]:
        return self._stored.summary.counts

    @property
    def order(self) -> HashOrder:
        """That of the rows of `hashed`."""
        summary = self._stored.summary
        return HashOrder.of(_SHARD_SEED, summary.buckets, summary.checksum)

    def release(self) -> None:
        self._stored.release()

    def close(self) -> None:
        self._stored.close()

    def _is_same(self, old: _Summary, new: _Summary) -> bool:
        return new == old if self.keeps_order else new.checksum == old.checksum


def _summarize(rows: DataFrame) -> _Summary:
    # One pass counts each row twice: in its bucket, and in its partition, as a group below zero.
    placed = rows.select(
        F.array(bucket_of(_SHARD_SEED), -1 - F.spark_partition_id()).alias("groups"),
        "hash",
        F.xxhash64("hash", F.monotonically_increasing_id()).alias("placed"),
    )
    grouped = placed.withColumn("group", F.explode("groups")).groupBy("group")
    sums = [exact_sum(F.col(name)).alias(name) for name in ("hash", "placed")]
    found = grouped.agg(F.count("*").alias("rows"), *sums).collect()
    partitions = [each for each in found if each.group < 0]
    return _Summary(
        counts={-1 - each.group: each.rows for each in partitions},
        buckets={each.group: each.rows for each in found if each.group >= 0},
        checksum=sum(int(each.hash) for each in partitions),
        ordered_checksum=sum(int(each.placed) for each in partitions),
    )


def numbered(frame: Frame) -> DataFrame:
    """With `row`, which counts from 0 across the partitions, and `order`, which sorts them."""
    records = frame.records.withColumn("order", F.monotonically_increasing_id())
    counts = [frame.counts.get(each, 0) for each in range(max(frame.counts, default=0) + 1)]
    starts = itertools.accumulate(counts, initial=0)
    start = F.coalesce(look_up(starts, F.shiftright("order", ROW_BITS)), F.lit(0))
    return records.withColumn("row", start + F.col("order").bitwiseAND((1 << ROW_BITS) - 1))


@dataclass(frozen=True)
class ShardPlan:
    """How one frame is shared out."""

    token: str
    frame: Frame
    #: The number of virtual ranks that read it, or None for all.
    readers: int | None
    batch_size: int
    #: Whole batches go to the readers in turn, which is Caffe's order. Otherwise rows are hashed.
    in_order: bool
    #: Every reader must get some rows.
    trains: bool


def shard_set(plan: ShardPlan, virtual_world_size: int, paired: bool) -> ShardSet:
    """Frames that are `paired` and equally long send the rows at one place to one place."""
    frame = plan.frame
    assert isinstance(frame, StoredFrame), "only stored records are shared out"
    readers = plan.readers or virtual_world_size
    count = sum(frame.counts.values())
    repeats = plan.trains and count < readers
    if plan.in_order or repeats or paired:
        rows = numbered(frame)
        frame.keeps_order = True
    else:
        rows = frame.hashed
    if repeats:
        rows, spans = _repeated(rows, count, readers)
    elif plan.in_order:
        is_short = plan.trains and count < plan.batch_size * readers
        rows, spans = _in_turn(rows, count, readers, 1 if is_short else plan.batch_size)
    elif paired:
        rows, spans = _by_hash_of_place(rows, readers)
    else:
        rows, spans = frame.order.with_copies_spread(rows).cut(rows, readers)
    spans += [Span(0, 0)] * (virtual_world_size - readers)
    return ShardSet(plan.token, rows, frame.columns, spans, to_shard_batch)


def _repeated(rows: DataFrame, count: int, readers: int) -> tuple[DataFrame, list[Span]]:
    """With fewer rows than readers, each reader gets one, and some get the same one."""
    shard = F.explode(F.sequence("row", F.lit(readers - 1), F.lit(count)))
    return rows.withColumn("key", F.col("row")).withColumn("shard", shard), [Span(0, 1)] * readers


def _in_turn(
    rows: DataFrame, count: int, readers: int, batch_size: int
) -> tuple[DataFrame, list[Span]]:
    batches, rest = divmod(count, batch_size)
    sizes = [each * batch_size for each in shard_sizes(batches, readers)]
    sizes[batches % readers] += rest
    shard = F.expr(f"pmod(`row` div {batch_size}, {readers})")
    placed = rows.withColumns({"key": F.col("row"), "shard": shard})
    return placed, [Span(0, size) for size in sizes]


def _by_hash_of_place(rows: DataFrame, readers: int) -> tuple[DataFrame, list[Span]]:
    rows = rows.withColumn("hash", F.col("row"))
    (order,) = hash_orders(rows, _SHARD_SEED, F.lit(True)).values()
    return order.with_copies_spread(rows).cut(rows, readers)
