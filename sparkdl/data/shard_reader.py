"""Reads a shard's batches in the order of the training, with few calls of Arrow for each."""

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.order import Order
from sparkdl.data.shards import Shard

#: Small batches are gathered together, up to about this size, and then handed out as slices.
_AHEAD_BYTES = 2 << 20


class ShardReader:
    def __init__(self, shard: Shard, order: Order) -> None:
        self._schema = shard.schema
        self._order = order
        self._size = len(shard)
        self._rows_ahead = _AHEAD_BYTES * len(shard) // max(1, shard.nbytes)
        # Arrow gathers a list number by number, but bytes of a fixed size all at once.
        self._widths = [_common_width(shard, place) for place in range(len(shard.schema))]
        chunks = [self._packed(chunk) for chunk in shard.chunks]
        self._shard = shard.with_chunks(chunks) if chunks else shard
        #: The positions that have been gathered, with their indices and their rows.
        self._span = range(0)
        self._indices: Array = np.zeros(0, np.int64)
        self._rows = shard.take(self._indices)

    def read(self, span: range) -> tuple[Array, pa.RecordBatch]:
        """The indices and the rows at those positions of the order, which lie in one epoch."""
        if span.start not in self._span or span.stop > self._span.stop:
            self._gather(span)
        start = span.start - self._span.start
        return self._indices[start : start + len(span)], self._rows.slice(start, len(span))

    def _gather(self, first: range) -> None:
        batches = max(1, self._rows_ahead // len(first))
        left_in_epoch = self._size - first.start % self._size
        count = min(batches * len(first), left_in_epoch)
        self._span = range(first.start, first.start + count)
        self._indices = self._order.indices(first.start, count)
        self._rows = self._unpacked(self._shard.take(self._indices))

    def _packed(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(chunk.columns, self._widths, strict=True)
        columns = [_as_bytes(column, width) if width else column for column, width in pairs]
        return pa.record_batch(columns, names=self._schema.names)

    def _unpacked(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        columns = [
            _as_lists(column, field.type, width) if width else column
            for column, field, width in zip(rows.columns, self._schema, self._widths, strict=True)
        ]
        return pa.record_batch(columns, schema=self._schema)


def _common_width(shard: Shard, place: int) -> int:
    """The length of each list of numbers in that column. It is 0 if they differ, or have nulls."""
    kind = shard.schema.field(place).type
    if not pa.types.is_list(kind):
        return 0
    if not (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)):
        return 0
    widths = set()
    for chunk in shard.chunks:
        lists = chunk.column(place)
        if lists.null_count or lists.values.null_count:
            return 0
        lengths = np.diff(lists.offsets.to_numpy())
        widths |= {int(lengths.min()), int(lengths.max())}
    return widths.pop() if len(widths) == 1 else 0


def _as_bytes(lists: pa.Array, width: int) -> pa.Array:
    """A view, with each list as one value."""
    numbers = lists.flatten().to_numpy()
    kind = pa.binary(width * numbers.itemsize)
    return pa.Array.from_buffers(kind, len(lists), [None, pa.py_buffer(numbers)])


def _as_lists(packed: pa.Array, kind: pa.ListType, width: int) -> pa.Array:
    numbers = pa.Array.from_buffers(
        kind.value_type,
        len(packed) * width,
        [None, packed.buffers()[1]],
        offset=packed.offset * width,
    )
    offsets = pa.array(np.arange(len(packed) + 1) * width, pa.int32())
    return pa.ListArray.from_arrays(offsets, numbers, kind)
