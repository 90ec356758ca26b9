"""Parquet files whose records each trainer reads by itself, as a stream."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Records
from sparkdl.data.sources.columns import FrameDataset, read_store, to_store
from sparkdl.data.sources.record_columns import RecordColumns
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.rank_stream import NumberedIndex
from sparkdl.data.streams.reader import StreamReader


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

    def order_digest(self, ranks: int, shuffle: bool) -> bytes:
        """Returns a hash of what decides the order, other than the seed.

        It leaves out the files' paths and times, since a copy of the files has the same order.
        """
        groups = self.index.groups
        parts = [np.array([file.size for file in self.index.files]), groups.rows]
        if shuffle:
            parts += [groups.nbytes, np.array([self.cache_bytes, ranks])]
        numbers = np.concatenate(parts)
        return hashlib.sha256(numbers.astype("<i8").tobytes()).digest()

    def share(
        self,
        rank: int,
        ranks: int,
        cache: Cache,
        on_progress: Callable[[], None],
        end: int | None = None,
    ) -> "StreamShare":
        """`end` is as for a StreamReader."""
        order = StreamOrder(self.index.groups, ranks, None, self.cache_bytes)
        return StreamShare(
            name=self.name,
            blocks=Blocks.sized_for(order.sizes[rank], 1),
            source=self,
            order=order,
            rank=rank,
            cache=cache,
            on_progress=on_progress,
            end=end,
        )


@dataclass(frozen=True, kw_only=True)
class StreamShare(Dataset):
    """One rank's part of each epoch. It has no records by index, so `open_stream` reads it."""

    source: StreamedDataset
    order: StreamOrder = field(repr=False)
    rank: int
    cache: Cache
    on_progress: Callable[[], None]
    end: int | None

    def open_stream(self, seed: int | None) -> "RecordStream":
        """With no seed, the records come in stored order."""
        reader = StreamReader(
            self.source.index,
            replace(self.order, seed=seed),
            self.rank,
            cache_folder=self.cache.folder,
            cache_bytes=self.order.cache_bytes // self.cache.shared_by,
            on_progress=self.on_progress,
            end=self.end,
        )
        return RecordStream(reader, self.source)


class RecordStream:
    def __init__(self, reader: StreamReader, source: StreamedDataset) -> None:
        self._reader = reader
        self._source = source
        self._group_rows = int(source.index.groups.rows.max())
        #: The position at which the last read has ended.
        self._end: int | None = None

    def read(self, position: int, count: int) -> Records:
        # Trainers that take batches in turn leave gaps. A jump would decode its row group anew.
        if self._end is not None and position - self._end <= self._group_rows:
            for start in range(self._end, position, count):
                self._reader.read(start, min(count, position - start))
        rows = self._reader.read(position, count)
        self._end = position + count
        numbers = rows.columns[-1]
        records = read_store(to_store(self._source.columns.select(rows, numbers)), range(count))
        if self._source.columns.id:
            return records
        describe = self._source.index.describe
        return replace(records, id_of=lambda place: describe(numbers[place].as_py()))

    def close(self) -> None:
        """Any thread may call it. A read that is waiting for rows ends with an error."""
        self._reader.close()
