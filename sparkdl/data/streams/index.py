"""The index of a data set: its files, cut into groups of rows that can each be read alone."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.arrow_types import empty_batch
from sparkdl.data.shards import join_batches
from sparkdl.data.streams.stored_files import StoredFile
from sparkdl.errors import SparkdlError, suggest_or_list

#: Rows are decoded in chunks of about this size.
CHUNK_BYTES = 2 << 20
_MOST_CHUNK_ROWS = 1 << 16

Chunks = Generator[pa.RecordBatch, None, None]


@dataclass(frozen=True)
class Groups:
    """Parquet's row groups, or runs of a tar's samples, in stored order. None is empty.

    Each array has an int64 for each group.
    """

    #: The number of its file.
    file: Array
    #: Where it is in the file: a row group's number, or the offset of a tar's header.
    place: Array
    rows: Array
    #: An estimate of the bytes that its rows take in memory.
    nbytes: Array

    @staticmethod
    def of(by_file: Sequence[Array]) -> "Groups":
        """Each file's array has a row of place, rows and bytes for each of its groups."""
        files = np.repeat(np.arange(len(by_file)), [len(each) for each in by_file])
        table = np.concatenate([np.reshape(each, (-1, 3)) for each in by_file]).astype(np.int64)
        has_rows = table[:, 1] > 0
        place, rows, nbytes = table[has_rows].T
        return Groups(files[has_rows], place, rows, np.maximum(nbytes, rows))

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Extremes:
    """What the statistics in files tell of a column's whole numbers beyond some limit."""

    #: The lowest and the highest number of each group, where they are beyond the limit.
    numbers: frozenset[int]
    #: Whether every group has statistics.
    is_complete: bool

    @staticmethod
    def beyond(limit: int, numbers: Iterable[int]) -> "Extremes":
        return Extremes(frozenset(each for each in numbers if abs(each) > limit), is_complete=True)

    @staticmethod
    def joined(parts: Sequence["Extremes"]) -> "Extremes":
        numbers = frozenset(number for part in parts for number in part.numbers)
        return Extremes(numbers, all(part.is_complete for part in parts))


@dataclass(frozen=True)
class RowIndex(ABC):
    """All that a trainer needs to read any row. It is pickled, and holds no file open."""

    files: Sequence[StoredFile]
    groups: Groups
    #: The columns that are read.
    schema: pa.Schema

    def __len__(self) -> int:
        return int(self.groups.rows.sum())

    def read(
        self, group: int, spans: Sequence[range], stop: threading.Event | None = None
    ) -> Chunks:
        """The group's rows in those spans, which are ascending and do not overlap.

        A group is decoded from its start, so the cost is that of all rows up to the last one.
        """
        start = 0
        with closing(self._chunks(group, spans[-1].stop, stop)) as chunks:
            for chunk in chunks:
                for span in spans:
                    first = max(span.start, start)
                    end = min(span.stop, start + len(chunk))
                    if first < end:
                        yield chunk.slice(first - start, end - first)
                start += len(chunk)
        if start < spans[-1].stop:
            raise self._miscounted(group)

    def read_groups(self, groups: range) -> Iterator[pa.RecordBatch]:
        for group in groups:
            yield from self.read(group, [range(self.groups.rows[group])])

    def first_rows(self, count: int) -> pa.RecordBatch:
        """The first `count` rows in stored order, if there are as many."""
        parts: list[pa.RecordBatch] = []
        for group, rows in enumerate(self.groups.rows):
            if count <= 0:
                break
            parts += self.read(group, [range(min(count, rows))])
            count -= rows
        return join_batches(parts) if parts else empty_batch(self.schema)

    def extremes(self, paths: Sequence[tuple[str, ...]], limit: int) -> list[Extremes]:
        """For each path, which names a column or a field of whole numbers. It reads no rows."""
        return [Extremes(frozenset(), is_complete=False) for _ in paths]

    def digest(self) -> str:
        """The same for the same files and columns. It reads no rows, and has no credentials."""
        digest = hashlib.sha256(str(self.schema).encode())
        for file in self.files:
            digest.update(repr((file.uri, file.size, file.modified)).encode())
        digest.update(self.groups.rows.tobytes())
        digest.update(self.groups.nbytes.tobytes())
        return digest.hexdigest()

    def only(self, columns: Sequence[str]) -> "RowIndex":
        """Reads just some of its columns. The estimates of sizes stay those of all."""
        return replace(self, schema=pa.schema(map(self.schema.field, columns)))

    def file_of(self, group: int) -> StoredFile:
        return self.files[int(self.groups.file[group])]

    def _chunk_rows(self, group: int) -> int:
        fitting = CHUNK_BYTES * int(self.groups.rows[group]) // int(self.groups.nbytes[group])
        return min(max(1, fitting), _MOST_CHUNK_ROWS)

    @abstractmethod
    def _chunks(self, group: int, count: int, stop: threading.Event | None) -> Chunks:
        """At least the first `count` rows of the group, with the index's schema."""

    def _miscounted(self, group: int) -> SparkdlError:
        return SparkdlError(
            f"{self.file_of(group).uri} is damaged: it has other rows than its footer counts. "
            "Write it again, or move it away."
        )


class FileSet(ABC):
    """Listed files of one format, before their columns are chosen."""

    #: The paths that the user has given, for messages.
    name: str
    #: All the columns.
    schema: pa.Schema

    @property
    def stored_columns(self) -> list[str]:
        """Without any that only repeats another."""
        return list(self.schema.names)

    def index(self, columns: Sequence[str]) -> RowIndex:
        """Indexes the files for reading just those columns."""
        return self.index_as(self.schema_of(columns))

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        for name in columns:
            if name not in self.schema.names:
                hint = suggest_or_list(name, self.schema.names)
                raise SparkdlError(f'{self.name} has no column "{name}".{hint}')
            if self.schema.names.count(name) > 1:
                raise SparkdlError(f'{self.name} has several columns called "{name}". Rename them.')
        return pa.schema([self.schema.field(name) for name in dict.fromkeys(columns)])

    @abstractmethod
    def index_as(self, schema: pa.Schema) -> RowIndex:
        """Indexes the files for the columns of `schema`, which may be that of other files."""
