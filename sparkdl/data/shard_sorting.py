"""Writes a shard from rows that arrive in any order, and that need not fit in memory.

The rows go to a file as they come, in chunks, and each chunk's keys are sorted. Merging the keys
gives the shard's order. The rows are then copied into that order, unless they can be read as fast
from where they are.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.shards import CHUNK_BYTES, Shard, join_batches, write_batches, write_order

#: Sorting and merging take about this much memory for each row, beside the row.
_SORTING_BYTES = 32
#: A row of this size has pages of memory to itself, so its neighbours do not matter.
_LARGE_ROW_BYTES = 4096
#: The merge takes about this many keys at a time, and finds its cuts in a sample of them.
_MERGED_KEYS = 1 << 19
_SAMPLE_STRIDE = 128
#: Rows are copied in pieces of about this size.
_PIECE_BYTES = CHUNK_BYTES // 4


class Span(NamedTuple):
    """Of the sorted rows that are sent to a shard, it leaves out `skip` and keeps `size`."""

    skip: int
    size: int


class _Run(NamedTuple):
    """One chunk's keys in ascending order, and the number in the file of each key's row."""

    keys: Array
    rows: Array


class ShardSorter:
    """Collects one shard's rows. Call `finish` after the last, and `close` in any case."""

    def __init__(self, path: str, schema: pa.Schema, cached_bytes: int) -> None:
        """`cached_bytes` is how much of a file can be counted on to stay in the page cache."""
        self._path = path
        self._rows_path = f"{path}.rows"
        self._keys_path = f"{path}.keys"
        self._cached_bytes = cached_bytes
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with ExitStack() as files:
            self._keys_file = files.enter_context(open(self._keys_path, "wb"))
            rows_file = files.enter_context(pa.OSFile(self._rows_path, "wb"))
            self._writer = files.enter_context(pa.ipc.new_file(rows_file, schema))
            self._files = files.pop_all()
        self._pending: list[tuple[pa.RecordBatch, Array]] = []
        #: The memory of the rows that have yet to be written.
        self.pending_bytes = 0
        self._written_rows = 0
        self._written_bytes = 0

    def __len__(self) -> int:
        return self._written_rows + sum(len(rows) for rows, _ in self._pending)

    def add(self, rows: pa.RecordBatch, keys: Array) -> None:
        """`keys` has an int64 for each row. Rows with equal keys stay in the order of arrival."""
        size = rows.nbytes + len(rows) * _SORTING_BYTES
        if self.pending_bytes + size > CHUNK_BYTES:
            self.flush()
        self._pending.append((rows, keys))
        self.pending_bytes += size

    def flush(self) -> None:
        """Writes the pending rows as a chunk."""
        if len(self) == self._written_rows:
            return
        chunk = join_batches([rows for rows, _ in self._pending])
        keys = np.concatenate([keys for _, keys in self._pending])
        self._pending = []
        self.pending_bytes = 0
        order = np.argsort(keys, kind="stable")
        self._keys_file.write(keys[order].data)
        self._written_bytes += chunk.nbytes
        if self._written_bytes > self._cached_bytes:
            # The merge will read this chunk from the disk, which is fast only from front to back.
            chunk = chunk.take(order)
            order = np.arange(len(chunk))
        self._keys_file.write((self._written_rows + order).data)
        self._writer.write_batch(chunk)
        self._written_rows += len(chunk)

    def finish(self, span: Span, must_copy: bool = False) -> None:
        """Leaves a file for Shard.open. With `must_copy`, its chunks are in the shard's order."""
        self.flush()
        self.close()
        arrived = Shard.mapped(self._rows_path)
        runs = self._runs(arrived)
        kept = _between(_merged(runs), span.skip, span.skip + span.size)
        has_large_rows = arrived.nbytes >= len(arrived) * _LARGE_ROW_BYTES
        if span.size and has_large_rows and arrived.nbytes <= self._cached_bytes and not must_copy:
            # The size decides the blocks of the shuffle, so it must be that of the kept rows.
            before = _between(_merged(runs), 0, span.skip)
            after = _between(_merged(runs), span.skip + span.size, len(arrived))
            left_out = sum(each.nbytes for each in _taken(arrived, [*before, *after]))
            write_order(self._path, kept, arrived.nbytes - left_out)
            os.rename(self._rows_path, self._path)
        else:
            write_batches(self._path, arrived.schema, _taken(arrived, kept))
            os.remove(self._rows_path)
        os.remove(self._keys_path)

    def close(self) -> None:
        self._files.close()

    def _runs(self, arrived: Shard) -> list[_Run]:
        if not len(arrived):
            return []
        numbers = np.asarray(np.memmap(self._keys_path, np.int64, "r"))
        parts = np.split(numbers, 2 * arrived.edges[1:-1])
        return [_Run(*part.reshape(2, -1)) for part in parts]


def _merged(runs: Sequence[_Run]) -> Iterator[Array]:
    """The numbers of all the rows in the order of their keys, in pieces."""
    if not runs:
        return
    sample = np.sort(np.concatenate([run.keys[::_SAMPLE_STRIDE] for run in runs]))
    step = _MERGED_KEYS // _SAMPLE_STRIDE
    cuts = sample[step::step]
    edges = [np.concatenate([[0], run.keys.searchsorted(cuts), [len(run.keys)]]) for run in runs]
    for starts, stops in pairwise(np.transpose(edges).tolist()):
        parts = list(zip(runs, starts, stops, strict=True))
        keys = np.concatenate([run.keys[start:stop] for run, start, stop in parts])
        rows = np.concatenate([run.rows[start:stop] for run, start, stop in parts])
        yield rows[np.argsort(keys, kind="stable")]


def _between(pieces: Iterable[Array], start: int, stop: int) -> Iterator[Array]:
    """The values at those places of the whole series."""
    seen = 0
    for piece in pieces:
        if seen >= stop:
            return
        part = piece[max(start - seen, 0) : stop - seen]
        if len(part):
            yield part
        seen += len(piece)


def _taken(shard: Shard, pieces: Iterable[Array]) -> Iterator[pa.RecordBatch]:
    """Copies of the rows with those numbers. A row counts as large as the others of its chunk."""
    row_bytes = np.array([chunk.nbytes / len(chunk) for chunk in shard.chunks]) + _SORTING_BYTES
    for rows in pieces:
        chunks = shard.edges.searchsorted(rows, side="right") - 1
        parts = (row_bytes[chunks].cumsum() / _PIECE_BYTES).astype(np.int64)
        yield from map(shard.take, np.split(rows, np.flatnonzero(np.diff(parts)) + 1))
