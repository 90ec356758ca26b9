"""Reads one rank's rows at any position of its endless series of epochs."""

import threading
from collections.abc import Callable
from contextlib import closing

import numpy as np
import pyarrow as pa

from sparkdl.data.arrow_types import empty_batch
from sparkdl.data.prefetch import Prefetcher
from sparkdl.data.shards import join_batches
from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.shuffling import RowRun, RowRuns, shuffled_runs
from sparkdl.data.streams.stored_files import Cancelled


class StreamReader:
    """It reads ahead in threads from the first `read` on, until it is closed.

    The rows at a position depend on `order` alone. The cache lies in `cache_folder`, or else in the
    system's place for temporary files. If `cache_bytes` is less than `order` was planned for,
    windows are fetched more than once. An order with no seed needs no cache.
    """

    def __init__(
        self,
        index: RowIndex,
        order: StreamOrder,
        rank: int,
        cache_folder: str | None = None,
        cache_bytes: int = 0,
        on_progress: Callable[[], None] = lambda: None,
        end: int | None = None,
    ) -> None:
        """Threads call `on_progress` whenever rows have arrived.

        `end` is the position at which reading is expected to end, so that no window beyond it is
        fetched in vain. It may be read past all the same.
        """
        self._end = end
        self._index = index
        self._order = order
        self._rank = rank
        self._cache_folder = cache_folder
        self._cache_bytes = cache_bytes
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._is_closed = False
        self._stop = threading.Event()
        self._runs: Prefetcher[RowRun] | None = None
        self._run: RowRun | None = None

    def __len__(self) -> int:
        """The rows in an epoch."""
        return self._order.sizes[self._rank]

    def read(self, position: int, count: int) -> pa.RecordBatch:
        """A copy of the rows from this position on. It is cheap where the last call has ended."""
        parts = []
        with self._lock:
            while count:
                run = self._run_at(position)
                start = position - run.position
                parts.append(run.rows.take(run.order[start : start + count]))
                position += len(parts[-1])
                count -= len(parts[-1])
        return join_batches(parts) if parts else empty_batch(self._index.schema)

    def close(self) -> None:
        """Empties the cache. Any thread may call it, and a `read` that waits raises Cancelled."""
        self._is_closed = True
        self._stop.set()
        with self._lock:
            self._end_reading()

    def _run_at(self, position: int) -> RowRun:
        run = self._run
        offset = position - run.position if run else -1
        if run and 0 <= offset < len(run.rows):
            return run
        if not (run and offset == len(run.rows)):
            self._begin_reading(position)
        assert self._runs
        self._run = None
        self._run = next(self._runs)
        return self._run

    def _begin_reading(self, position: int) -> None:
        self._end_reading()
        self._stop = threading.Event()
        # `close` sets this flag first, so it is seen here unless it sets the new event.
        if self._is_closed:
            raise Cancelled
        if self._order.seed is None:
            runs = self._stored_runs(position, self._stop)
        else:
            runs = shuffled_runs(
                self._index,
                self._order,
                self._rank,
                position,
                cache_folder=self._cache_folder,
                cache_bytes=self._cache_bytes,
                stop=self._stop,
                on_progress=self._on_progress,
                end=self._end,
            )
        self._runs = Prefetcher(runs, depth=1)

    def _end_reading(self) -> None:
        self._stop.set()
        if self._runs:
            self._runs.close()
        self._runs = None
        self._run = None

    def _stored_runs(self, position: int, stop: threading.Event) -> RowRuns:
        share = self._order.share(self._rank, epoch=0)
        while True:
            rest = share.between(position % len(self), len(self))
            for group, spans in rest.by_group().items():
                with closing(self._index.read(group, spans, stop)) as chunks:
                    for chunk in chunks:
                        self._on_progress()
                        yield RowRun(position, chunk, np.arange(len(chunk)))
                        position += len(chunk)
