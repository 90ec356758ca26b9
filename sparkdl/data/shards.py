"""Shards: the rows of one virtual rank, in a memory-mapped Arrow IPC file or in memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.arrow_types import empty_batch, field_without_views

#: A shard is kept in record batches of about this size. Reading rows costs a call for each record
#: batch that they are in, and writing holds two record batches in memory.
CHUNK_BYTES = 64 << 20
_ORDER_ENDING = ".order"


class Shard:
    """The rows of one virtual rank. It outlives its file's name, and a forked child can read it."""

    def __init__(self, schema: pa.Schema, chunks: Iterable[pa.RecordBatch]) -> None:
        self.schema = schema
        self.chunks = [chunk for chunk in chunks if len(chunk)]
        self.nbytes: int = sum(chunk.nbytes for chunk in self.chunks)
        #: The first row of each chunk, and then the number of rows in the chunks.
        self.edges: Array = np.cumsum([0, *map(len, self.chunks)])
        #: Each row's number among those of the chunks, if these are not the rows in their order.
        self.order: Array | None = None

    @staticmethod
    def open(folder: str, name: str, virtual_rank: int) -> "Shard":
        path = shard_path(folder, name, virtual_rank)
        shard = Shard.mapped(path)
        if os.path.exists(path + _ORDER_ENDING):
            numbers = np.asarray(np.memmap(path + _ORDER_ENDING, np.int64, "r"))
            shard.nbytes = int(numbers[0])
            shard.order = numbers[1:]
        return shard

    @staticmethod
    def mapped(path: str) -> "Shard":
        """The rows of an Arrow IPC file, as they are stored."""
        with pa.memory_map(path) as file:
            reader = pa.ipc.open_file(file)
            return Shard(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))

    @staticmethod
    def of(table: pa.Table) -> "Shard":
        """Views of strings and bytes become large strings and bytes. Other types are kept."""
        schema = pa.schema(map(field_without_views, table.schema), table.schema.metadata)
        if schema != table.schema:
            table = table.cast(schema)
        table = table.unify_dictionaries()
        return Shard(table.schema, _in_chunks(table.to_batches()))

    def with_chunks(self, chunks: Sequence[pa.RecordBatch]) -> "Shard":
        """The same rows, from another form of each of its chunks."""
        shard = Shard(chunks[0].schema, chunks)
        shard.order = self.order
        return shard

    def __len__(self) -> int:
        return int(self.edges[-1]) if self.order is None else len(self.order)

    def take(self, indices: Array) -> pa.RecordBatch:
        """A copy of those rows, in that order.

        Table.take would join all the chunks first, at a cost that grows with the shard.
        """
        rows = np.asarray(indices, np.int64)
        if not len(rows):
            return empty_batch(self.schema)
        if rows.min() < 0 or rows.max() >= len(self):
            raise IndexError(f"rows {rows.min()} to {rows.max()} of a shard of {len(self)}")
        if self.order is not None:
            rows = self.order[rows]
        if len(self.chunks) == 1:
            return self.chunks[0].take(rows)
        order = np.argsort(rows)
        ascending = rows[order]
        cuts = np.searchsorted(ascending, self.edges)
        parts = [
            self.chunks[chunk].take(ascending[cuts[chunk] : cuts[chunk + 1]] - self.edges[chunk])
            for chunk in np.flatnonzero(np.diff(cuts))
        ]
        return join_batches(parts).take(np.argsort(order))


def shard_sizes(count: int, shards: int) -> list[int]:
    """The rows of each shard. The first `count % shards` have one more than the others."""
    size, larger = divmod(count, shards)
    return [size + 1 if shard < larger else size for shard in range(shards)]


def shard_path(folder: str, name: str, virtual_rank: int) -> str:
    return os.path.join(folder, f"{name}-{virtual_rank}.arrow")


def write_shard(folder: str, name: str, virtual_rank: int, table: pa.Table) -> None:
    shard = Shard.of(table)
    write_batches(shard_path(folder, name, virtual_rank), shard.schema, shard.chunks)


def write_batches(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write a shard's file from rows that need not fit in memory."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for chunk in _in_chunks(batches):
            writer.write_batch(chunk)


def write_order(path: str, pieces: Iterable[Array], nbytes: int) -> None:
    """Makes the shard at `path` consist of its file's rows with those numbers, of that size."""
    with open(path + _ORDER_ENDING, "wb") as file:
        for numbers in chain([np.array([nbytes])], pieces):
            file.write(numbers.astype(np.int64).data)


def join_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    pieces = zip(*(batch.columns for batch in batches), strict=True)
    columns = [pa.concat_arrays(column) for column in pieces]
    return pa.RecordBatch.from_arrays(columns, schema=batches[0].schema)


def _in_chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join neighbours while they fit in CHUNK_BYTES. A larger batch is passed on as it is."""
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    for batch in batches:
        size = batch.nbytes
        if pending and pending_bytes + size > CHUNK_BYTES:
            yield join_batches(pending)
            pending = []
            pending_bytes = 0
        pending.append(batch)
        pending_bytes += size
    if pending:
        yield join_batches(pending)
