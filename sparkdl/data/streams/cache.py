"""Keeps the buckets of windows that have been fetched, in a limited space on the local disk."""

import errno
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.shards import join_batches
from sparkdl.data.streams.stored_files import Cancelled
from sparkdl.errors import DiskFull

#: Before each part of a bucket's file: the bytes of its origins, and those of its rows.
_HEADER = struct.Struct("<qq")


class _Part(NamedTuple):
    #: As `CachedBuckets.add` takes them.
    origins: bytes | pa.Buffer
    rows: pa.Buffer


class CacheSpace:
    """The space that one reader's windows share. `folder` is theirs alone."""

    def __init__(self, folder: str, limit: int, stop: threading.Event) -> None:
        self.folder = folder
        self.limit = limit
        self.stop = stop
        self.used = 0
        #: It guards all the windows' state, and is notified when space is freed or `stop` is set.
        self.changed = threading.Condition()
        self.numbers = count()


class CachedBuckets:
    """Some buckets of one window, which several threads fill.

    The first bucket stays in memory. A writer waits for the space that an earlier window has. If
    the window is too large even alone, it gives up its last buckets, which are fetched again later.
    """

    def __init__(self, cache: CacheSpace, schema: pa.Schema, buckets: range) -> None:
        self._cache = cache
        self._schema = schema
        self._number = next(cache.numbers)
        #: The buckets that it still collects.
        self.buckets = buckets
        self._in_memory: list[_Part] = []
        self._sizes: dict[int, int] = {}
        self._used = 0

    def add(self, bucket: int, origins: Array, rows: pa.RecordBatch) -> None:
        """The rows of a bucket may come in any order of chunks.

        `origins` has a pair for each chunk that these rows are from: the chunk's place in the
        window, and the number of its rows that are here.
        """
        part = _Part(origins.astype(np.int64).tobytes(), rows.serialize())
        size = _HEADER.size + len(part.origins) + len(part.rows)
        with self._cache.changed:
            if bucket == self.buckets.start:
                self._in_memory.append(part)
            elif self._make_room(bucket, size):
                with _explaining_full_disk(self._cache), open(self._path(bucket), "ab") as file:
                    file.write(_HEADER.pack(len(part.origins), len(part.rows)))
                    file.writelines(part)
                self._sizes[bucket] = self._sizes.get(bucket, 0) + size
                self._used += size
                self._cache.used += size

    def pop(self, bucket: int) -> tuple[pa.RecordBatch, Array]:
        """A complete bucket's rows, and the indices that give their stored order.

        Its space is freed.
        """
        if bucket == self.buckets.start:
            parts = self._in_memory
            self._in_memory = []
        else:
            with pa.OSFile(self._path(bucket)) as file:
                parts = list(_parts_of(file.read_buffer()))
            with self._cache.changed:
                self._remove(bucket)
        rows = join_batches([pa.ipc.read_record_batch(part.rows, self._schema) for part in parts])
        origins = np.concatenate([np.frombuffer(part.origins, np.int64) for part in parts])
        places, counts = origins.reshape(-1, 2).T
        return rows, np.argsort(np.repeat(places, counts), kind="stable")

    def _make_room(self, bucket: int, size: int) -> bool:
        """Returns False if the bucket has been given up."""
        cache = self._cache
        while bucket in self.buckets and cache.used + size > cache.limit:
            if cache.stop.is_set():
                raise Cancelled
            if cache.used > self._used:
                cache.changed.wait()
            else:
                self._remove(self.buckets[-1])
                self.buckets = self.buckets[:-1]
        return bucket in self.buckets

    def _remove(self, bucket: int) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._path(bucket))
        size = self._sizes.pop(bucket, 0)
        self._used -= size
        self._cache.used -= size
        self._cache.changed.notify_all()

    def _path(self, bucket: int) -> str:
        return os.path.join(self._cache.folder, f"{self._number}-{bucket}")


def _parts_of(data: pa.Buffer) -> Iterator[_Part]:
    offset = 0
    while offset < len(data):
        origin_bytes, row_bytes = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size
        yield _Part(data.slice(offset, origin_bytes), data.slice(offset + origin_bytes, row_bytes))
        offset += origin_bytes + row_bytes


@contextmanager
def _explaining_full_disk(cache: CacheSpace) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFull(
            f"the disk of {cache.folder} is full, with {cache.used:,} bytes of streamed rows in "
            "the cache. Lower cacheSize, or free some space."
        ) from None
