"""Parquet files whose records each trainer reads by itself, as a stream."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Records
from sparkdl.data.sources.columns import FrameDataset, read_store, to_store
from sparkdl.data.sources.record_columns import RecordColumns
from sparkdl.data.streams.index import Chunks, RowIndex
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.reader import StreamReader

_ROW_NUMBER = pa.field("sparkdl.row", pa.int64())


@dataclass(frozen=True)
class NumberedIndex(RowIndex):
    """The rows of `source`, with a last column that counts them in stored order."""

    source: RowIndex

    @staticmethod
    def of(source: RowIndex) -> "NumberedIndex":
        groups = source.groups
        nbytes = groups.nbytes + groups.rows * _ROW_NUMBER.type.byte_width
        schema = source.schema.append(_ROW_NUMBER)
        return NumberedIndex(source.files, replace(groups, nbytes=nbytes), schema, source)

    @cached_property
    def _first_rows(self) -> Array:
        firsts: Array = np.cumsum(self.groups.rows) - self.groups.rows
        return firsts

    def _chunks(self, group: int, count: int, stop: threading.Event | None) -> Chunks:
        first = int(self._first_rows[group])
        with closing(self.source.read(group, [range(count)], stop)) as chunks:
            for chunk in chunks:
                numbers = pa.array(np.arange(first, first + len(chunk), dtype=np.int64))
                yield pa.RecordBatch.from_arrays([*chunk.columns, numbers], schema=self.schema)
                first += len(chunk)


@dataclass(frozen=True)
class Cache:
    """Where one stream keeps the rows that it mixes."""

    folder: str | None = None
    #: The trainer's limit is split among this many streams.
    shared_by: int = 1


@dataclass(frozen=True, kw_only=True)
class StreamedDataset(FrameDataset):
    """Stands for the files on the driver. Spark can read them too, as it does for a report."""

    index: NumberedIndex = field(repr=False)
    columns: RecordColumns
    cache_bytes: int

    def order_digest(self, ranks: int) -> bytes:
        """Returns a hash of what decides the shuffled order, other than the seed.

        It leaves out the files' paths and times, since a copy of the files has the same order.
        """
        groups = self.index.groups
        numbers = np.concatenate([groups.rows, groups.nbytes, [self.cache_bytes, ranks]])
        return hashlib.sha256(numbers.astype("<i8").tobytes()).digest()

    def share(
        self, rank: int, ranks: int, cache: Cache, on_progress: Callable[[], None]
    ) -> "StreamShare":
        order = StreamOrder(self.index.groups, ranks, None, self.cache_bytes)
        return StreamShare(
            name=self.name,
            blocks=Blocks.sized_for(order.sizes[rank], 1),
            source=self,
            order=order,
            rank=rank,
            cache=cache,
            on_progress=on_progress,
        )


@dataclass(frozen=True, kw_only=True)
class StreamShare(Dataset):
    """One rank's part of each epoch. It has no records by index, so `open_stream` reads it."""

    source: StreamedDataset
    order: StreamOrder = field(repr=False)
    rank: int
    cache: Cache
    on_progress: Callable[[], None]

    def open_stream(self, seed: int | None) -> "RecordStream":
        """With no seed, the records come in stored order."""
        reader = StreamReader(
            self.source.index,
            replace(self.order, seed=seed),
            self.rank,
            cache_folder=self.cache.folder,
            cache_bytes=self.order.cache_bytes // self.cache.shared_by,
            on_progress=self.on_progress,
        )
        return RecordStream(reader, self.source.columns, int(self.order.groups.rows.max()))


class RecordStream:
    def __init__(self, reader: StreamReader, columns: RecordColumns, group_rows: int) -> None:
        self._reader = reader
        self._columns = columns
        self._group_rows = group_rows
        #: The position at which the last read has ended.
        self._end: int | None = None

    def read(self, position: int, count: int) -> Records:
        # Trainers that take batches in turn leave gaps. A jump would decode its row group anew.
        if self._end is not None and position - self._end <= self._group_rows:
            for start in range(self._end, position, count):
                self._reader.read(start, min(count, position - start))
        rows = self._reader.read(position, count)
        self._end = position + count
        store = to_store(self._columns.select(rows, numbers=rows.columns[-1]))
        return read_store(store, range(count))

    def close(self) -> None:
        """Any thread may call it. A read that is waiting for rows ends with an error."""
        self._reader.close()
