"""Evaluates a DataFrame once for a fit. Its rows, split, counts and order all come from that."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.arrow_types import RowRestorer
from sparkdl.data.shard_sorting import Span
from sparkdl.data.shards import Shard
from sparkdl.data.tables import check_split
from sparkdl.errors import SparkdlError
from sparkdl.spark.compat import to_arrow
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import require_column
from sparkdl.spark.hash_order import HashOrder, hash_orders, with_hash
from sparkdl.spark.selection import find_column, select_columns
from sparkdl.spark.sharding import ShardSet, distribute
from sparkdl.spark.stored import StoredRows, repeated_if_rows_are_lost

TRAIN = "train"
VALIDATION = "validation"


def evaluate_once(
    frame: DataFrame,
    columns: Mapping[str, Column | str],
    validation_column: str | None,
    seed: int,
    incidental: Collection[str] = (),
) -> "EvaluatedFrame":
    """`columns` are those of `select_columns`. A null in `validation_column` counts as false.

    `incidental` has the keys of columns that only messages use, such as an id. Their values decide
    neither the order nor the digest.
    """
    if frame.isStreaming:
        raise SparkdlError("a streaming DataFrame has no end, so it cannot be fitted on.")
    if not columns:
        raise SparkdlError("there are no columns to train on. Name them in inputCols.")
    selection = select_columns(frame, columns)
    rows = frame.select(*selection.expressions, _validates(frame, validation_column))
    names = rows.columns[:-1]
    hashed = [name for name, key in zip(names, columns, strict=True) if key not in incidental]
    stored = StoredRows(with_hash(rows, hashed), "the DataFrame", partial(_orders, seed=seed))
    try:
        _check_sides(stored.summary, validation_column)
    except SparkdlError:
        stored.close()
        raise
    return EvaluatedFrame(stored, names, selection.restore)


class EvaluatedFrame:
    """The rows of one fit, on the executors' disks until `close`."""

    def __init__(
        self, stored: StoredRows[dict[str, HashOrder]], columns: list[str], restore: RowRestorer
    ) -> None:
        self._stored = stored
        self._columns = columns
        self._restore = restore
        self._orders = stored.summary
        #: The rows' schema, as a collate sees it.
        self.schema: pa.Schema = restore.schema
        self.train_count = len(self._orders[TRAIN])
        self.validation_count = len(self._orders.get(VALIDATION, ()))
        #: The same for the same columns, rows and split, whatever their order and the seed.
        self.digest = _digest(self.schema, self._orders)
        #: The largest sample so far. Taking one reads all the stored rows.
        self._sample = Shard(self.schema, ())

    @property
    def session(self) -> SparkSession:
        return self.frame.sparkSession

    @property
    def frame(self) -> DataFrame:
        """All the rows, with the keys as the columns' names. Vectors are arrays of floats."""
        return self._by_key(self._rows())

    @property
    def validation_frame(self) -> DataFrame:
        return self._by_key(_side(self._rows(), VALIDATION))

    def label_frame(self, names: Sequence[str], side: str | None = None) -> DataFrame:
        """It has at least those columns, of all the rows or of the side TRAIN or VALIDATION.

        Over Shards, the other frames would read every column.
        """
        return self._by_key(_side(self._rows(), side)) if side else self.frame

    def column_frame(self, names: Sequence[str]) -> DataFrame:
        """It has at least those columns, of all the rows. Over Shards, they are not kept."""
        return self.frame

    @repeated_if_rows_are_lost
    def sample(self, count: int) -> pa.RecordBatch:
        """The first training rows in the fit's order, as a collate sees them."""
        count = min(count, self.train_count)
        if count > len(self._sample):
            first = self._orders[TRAIN].first(_side(self._rows(), TRAIN), count)
            with explained("read the DataFrame"):
                table = to_arrow(first.select(*self._columns))
            self._sample = Shard(self.schema, map(self._restore, table.to_batches()))
        return self._sample.take(np.arange(count))

    def partitions(
        self, tasks: int, devices: int, virtual_world_size: int, in_row_order: bool = False
    ) -> DataFrame:
        """For `write_shards`, which gives each virtual rank a "train" and a "validation" shard.

        `in_row_order` is as for `distribute`.
        """
        rows = self._rows()
        sets = []
        for side in (TRAIN, VALIDATION):
            if side in self._orders:
                placed, spans = self._orders[side].cut(_side(rows, side), virtual_world_size)
            else:
                placed = rows.limit(0).withColumns({"shard": F.lit(0), "key": F.lit(0)})
                spans = [Span(0, 0)] * virtual_world_size
            sets.append(ShardSet(side, placed, self._columns, spans, self._restore))
        return distribute(sets, tasks, devices, in_row_order)

    def release(self) -> None:
        self._stored.release()

    def close(self) -> None:
        self._stored.close()

    def _rows(self) -> DataFrame:
        return self._stored.frame(lambda _, new: _digest(self.schema, new) == self.digest)

    def _by_key(self, rows: DataFrame) -> DataFrame:
        return rows.select(*self._columns).toDF(*self.schema.names)


def _validates(frame: DataFrame, name: str | None) -> Column:
    if not name:
        return F.lit(False).alias("validates")
    kind = require_column(frame.schema, name).dataType
    if not isinstance(kind, T.BooleanType):
        raise SparkdlError(f'the column "{name}" is {kind.simpleString()}, but must be boolean.')
    return F.coalesce(find_column(frame, name), F.lit(False)).alias("validates")


def _side(rows: DataFrame, side: str) -> DataFrame:
    return rows.where(F.col("validates") == (side == VALIDATION))


def _orders(rows: DataFrame, seed: int) -> dict[str, HashOrder]:
    """The order of each side that has rows."""
    side = F.when(F.col("validates"), VALIDATION).otherwise(TRAIN)
    orders = hash_orders(rows, seed, side)
    return {name: order.with_copies_spread(_side(rows, name)) for name, order in orders.items()}


def _check_sides(orders: Mapping[str, HashOrder], name: str | None) -> None:
    if not orders:
        raise SparkdlError("the DataFrame has no rows.")
    if name:
        check_split(name, len(orders.get(TRAIN, ())), len(orders.get(VALIDATION, ())))


def _digest(schema: pa.Schema, orders: Mapping[str, HashOrder]) -> str:
    columns = [(field.name, str(field.type)) for field in schema]
    sides = sorted((side, len(order), order.checksum) for side, order in orders.items())
    return hashlib.sha256(repr((columns, sides)).encode()).hexdigest()
