"""One virtual rank's part of the rows of a fit on Shards."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.streams.index import Chunks, RowIndex
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.projection import Projection
from sparkdl.data.streams.reader import StreamReader

_NUMBER = pa.field("sparkdl row number", pa.int64())


@dataclass(frozen=True)
class NumberedIndex(RowIndex):
    """Its last column counts the rows in stored order, so that a bad one can be found again."""

    inner: RowIndex

    @staticmethod
    def of(index: RowIndex) -> "NumberedIndex":
        nbytes = index.groups.nbytes + index.groups.rows * _NUMBER.type.byte_width
        groups = replace(index.groups, nbytes=nbytes)
        return NumberedIndex(index.files, groups, index.schema.append(_NUMBER), index)

    def describe(self, number: int) -> str:
        group = int(np.searchsorted(self._rows_before, number, side="right")) - 1
        first_of_file = np.searchsorted(self.groups.file, self.groups.file[group])
        return f"row {number - self._rows_before[first_of_file]} of {self.file_of(group).uri}"

    @cached_property
    def _rows_before(self) -> Array:
        before: Array = np.cumsum(self.groups.rows) - self.groups.rows
        return before

    def _chunks(self, group: int, count: int, stop: threading.Event | None) -> Chunks:
        number = self._rows_before[group]
        with closing(self.inner.read(group, [range(count)], stop)) as chunks:
            for chunk in chunks:
                numbers = pa.array(np.arange(number, number + len(chunk)))
                yield pa.RecordBatch.from_arrays([*chunk.columns, numbers], schema=self.schema)
                number += len(chunk)


@dataclass(frozen=True)
class RankStream:
    """It holds nothing open. The fields are those of StreamReader."""

    index: NumberedIndex
    order: StreamOrder
    rank: int
    projection: Projection
    cache_folder: str
    cache_bytes: int
    on_progress: Callable[[], None]
    end: int | None = None

    def __len__(self) -> int:
        return self.order.sizes[self.rank]

    def open(self) -> StreamReader:
        return StreamReader(
            self.index,
            self.order,
            self.rank,
            self.cache_folder,
            self.cache_bytes,
            self.on_progress,
            self.end,
        )

    def read(self, reader: StreamReader, positions: range) -> tuple[Array, pa.RecordBatch]:
        """The rows' numbers for `index.describe`, and the rows as a collate sees them."""
        rows = reader.read(positions.start, len(positions))
        return rows.columns[-1].to_numpy(), self.projection(rows)
