"""An order of rows that depends on a seed and their values, and not on how Spark delivers them.

A row's key is a hash, and the key's top bits are its bucket. The driver counts each bucket's rows,
and so knows which buckets hold the rows at any positions. Nothing is collected for each row.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.arrays import Array
from sparkdl.data.shard_sorting import Span
from sparkdl.data.shards import shard_sizes
from sparkdl.spark.failures import explained
from sparkdl.spark.selection import struct_fields
from sparkdl.spark.sharding import look_up

_BUCKET_BITS = 10
_BUCKETS = 1 << _BUCKET_BITS
#: A sum of 2**41 numbers of this many bits fits a long.
_PART_BITS = 22


def with_hash(frame: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Add the column `hash`, which is the same where the values of `columns` are."""
    schema = frame.schema
    parts = [part for name in columns for part in _hash_parts(F.col(name), schema[name].dataType)]
    return frame.withColumn("hash", F.xxhash64(*parts))


def exact_sum(hashes: Column) -> Column:
    """A decimal. A long would overflow, and decimals add slowly, so the bits are added in parts."""
    mask = (1 << _PART_BITS) - 1
    parts = [
        F.shiftright(hashes, 2 * _PART_BITS),
        F.shiftright(hashes, _PART_BITS).bitwiseAND(mask),
        hashes.bitwiseAND(mask),
    ]
    high, middle, low = (F.sum(part).cast("decimal(19)") for part in parts)
    return (((high * (mask + 1)) + middle) * (mask + 1) + low).cast("decimal(38)")


def _hash_parts(values: Column, kind: T.DataType) -> Iterator[Column]:
    """xxhash64 alone passes over nulls and the ends of arrays, and refuses maps."""
    yield values.isNull()
    if isinstance(kind, T.StructType):
        for each, field in zip(struct_fields(values, kind), kind, strict=True):
            yield from _hash_parts(each, field.dataType)
    elif isinstance(kind, T.MapType):
        yield from _hash_parts(F.map_keys(values), T.ArrayType(kind.keyType))
        yield from _hash_parts(F.map_values(values), T.ArrayType(kind.valueType))
    elif isinstance(kind, T.ArrayType):
        element = kind.elementType
        yield F.array_size(values)
        if isinstance(element, T.ArrayType | T.MapType | T.StructType):
            yield F.transform(values, lambda each: F.xxhash64(*_hash_parts(each, element)))
        else:
            yield values
            yield F.when(F.exists(values, F.isnull), F.transform(values, F.isnull))
    else:
        yield values


@dataclass(frozen=True, eq=False)
class HashOrder:
    """The order of some rows, which have the column `hash`. Its methods take those rows."""

    seed: int
    #: The rows in each bucket.
    counts: Array
    #: The sum of the rows' hashes, which tells them from other rows whatever the seed.
    checksum: int
    #: Each copy of a row gets a key of its own, at the price of one more shuffle.
    numbers_copies: bool = False

    @staticmethod
    def of(seed: int, counts: Mapping[int, int], checksum: int) -> "HashOrder":
        """`counts` has the rows in each `bucket_of(seed)` that has any."""
        return HashOrder(seed, _as_array(counts), checksum)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def first(self, rows: DataFrame, count: int) -> DataFrame:
        last_bucket = int(np.searchsorted(self.counts.cumsum(), count))
        return self._keyed(rows).where(_bucket() <= last_bucket).orderBy("key").limit(count)

    def cut(self, rows: DataFrame, shards: int) -> tuple[DataFrame, list[Span]]:
        """The `rows` and `spans` of a ShardSet whose shards are consecutive and even.

        A bucket that lies across the edge of two shards is sent to both.
        """
        if shards == 1:
            return self._keyed(rows).withColumn("shard", F.lit(0)), [Span(0, len(self))]
        sizes = shard_sizes(len(self), shards)
        shard_ends = np.cumsum(sizes)
        bucket_ends = self.counts.cumsum()
        bucket_starts = bucket_ends - self.counts
        first_shards = np.searchsorted(shard_ends, bucket_starts, side="right")
        last_shards = np.searchsorted(shard_ends, bucket_ends - 1, side="right")
        spans = []
        for end, size in zip(shard_ends, sizes, strict=True):
            start = end - size
            first_bucket = np.searchsorted(bucket_ends, start, side="right")
            spans.append(Span(int(start - bucket_starts[first_bucket]) if size else 0, size))
        own_shards = F.sequence(look_up(first_shards, _bucket()), look_up(last_shards, _bucket()))
        return self._keyed(rows).withColumn("shard", F.explode(own_shards)), spans

    def with_copies_spread(self, rows: DataFrame) -> "HashOrder":
        """Equal rows have equal keys. Where they are many, a shard would hold little else."""
        # Chance alone all but never fills a bucket that far.
        if self.counts.max() <= 2 * self.counts.mean() + 8:
            return self
        numbered = replace(self, numbers_copies=True)
        with explained("count the rows"):
            found = numbered._keyed(rows).groupBy(_bucket()).count().collect()
        return replace(numbered, counts=_as_array({row[0]: row[1] for row in found}))

    def _keyed(self, rows: DataFrame) -> DataFrame:
        key = _key(self.seed)
        if self.numbers_copies:
            key = F.xxhash64(key, F.row_number().over(Window.partitionBy("hash").orderBy("hash")))
        return rows.withColumn("key", key)


def hash_orders(rows: DataFrame, seed: int, group: Column) -> dict[Any, HashOrder]:
    """The order of the rows with each value of `group`, from one query."""
    grouped = rows.groupBy(group, bucket_of(seed))
    found = grouped.agg(F.count("*"), exact_sum(F.col("hash"))).collect()
    counts: dict[Any, dict[int, int]] = defaultdict(dict)
    checksums: dict[Any, int] = defaultdict(int)
    for value, bucket, count, checksum in found:
        counts[value][bucket] = count
        checksums[value] += int(checksum)
    return {value: HashOrder.of(seed, counts[value], checksums[value]) for value in counts}


def bucket_of(seed: int) -> Column:
    """Each row's bucket, from 0 up, before any copies are numbered."""
    return _bucket(_key(seed))


def _as_array(counts: Mapping[int, int]) -> Array:
    return np.array([counts.get(bucket, 0) for bucket in range(_BUCKETS)], np.int64)


def _key(seed: int) -> Column:
    # As text, a seed of any size has one type.
    return F.xxhash64(F.lit(str(seed)), "hash")


def _bucket(key: Column | str = "key") -> Column:
    """Buckets rise with the key, which is signed."""
    return F.shiftright(key, 64 - _BUCKET_BITS) + _BUCKETS // 2
