"""Fetches a rank's windows in threads, and gives their buckets one after the other."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.streams.cache import CachedBuckets, CacheSpace
from sparkdl.data.streams.dealing import Dealer
from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.order import StreamOrder, Window
from sparkdl.logs import log

#: The groups that a rank reads at once.
_THREADS = 4
#: A bucket that is this many times as large as planned earns a warning.
_TOLERATED_EXCESS = 8


@dataclass(frozen=True)
class RowRun:
    """Rows that follow each other in a rank's stream, in memory."""

    #: The position of the first.
    position: int
    rows: pa.RecordBatch
    #: The order in which `rows` come.
    order: Array


RowRuns = Generator[RowRun, None, None]


def shuffled_runs(
    index: RowIndex,
    order: StreamOrder,
    rank: int,
    position: int,
    *,
    cache_folder: str | None,
    cache_bytes: int,
    stop: threading.Event,
    on_progress: Callable[[], None],
    end: int | None,
) -> RowRuns:
    """The bucket that has this position, and all that follow. Setting `stop` ends any waiting.

    The first window from `end` on is fetched only when its rows are asked for.
    """
    cache = CacheSpace(tempfile.mkdtemp(prefix="rows-", dir=cache_folder), cache_bytes, stop)
    threads = ThreadPoolExecutor(_THREADS, "sparkdl-fetch")
    windows = order.windows(rank, position)

    def begin(window: Window, first_bucket: int) -> _Fetch:
        return _Fetch(index, window, first_bucket, cache, threads, on_progress)

    has_warned = False
    try:
        window = next(windows)
        fetch = begin(window, window.bucket_at(position))
        while True:
            fetch.wait()
            window = fetch.window
            fetched = fetch.cached
            if fetched.buckets.stop < window.bucket_count:
                following = (window, fetched.buckets.stop)
                is_last = False
            else:
                following = (next(windows), 0)
                is_last = end is not None and window.position < end <= following[0].position
            if not is_last:
                fetch = begin(*following)
            planned = max(order.bucket_bytes, window.slices.nbytes // window.bucket_count)
            for bucket in fetched.buckets:
                rows, stored_order = fetched.pop(bucket)
                if not has_warned and rows.nbytes > _TOLERATED_EXCESS * planned:
                    _warn_of_excess(rows, planned)
                    has_warned = True
                shuffled = stored_order[window.order_in(bucket)]
                yield RowRun(int(window.bucket_edges[bucket]), rows, shuffled)
                # The next window may take long to arrive, and these rows should be freed by then.
                del rows
            if is_last:
                fetch = begin(*following)
    finally:
        with cache.changed:
            stop.set()
            cache.changed.notify_all()
        threads.shutdown(cancel_futures=True)
        shutil.rmtree(cache.folder, ignore_errors=True)


def _warn_of_excess(rows: pa.RecordBatch, planned: int) -> None:
    log.warning(
        "streamed rows take %s MB of memory where at most %s MB were planned, so the trainer "
        'may run out of memory or read the files many times over. The values of the column "%s" '
        "are far larger in some places than in others. Shuffle the files once, or write them "
        "without dictionaries and with smaller row groups.",
        f"{rows.nbytes / 2**20:,.0f}",
        f"{planned / 2**20:,.0f}",
        max(rows.schema.names, key=lambda name: rows.column(name).nbytes),
    )


class _Fetch:
    """Making one starts to fetch a window, from one of its buckets on."""

    def __init__(
        self,
        index: RowIndex,
        window: Window,
        first_bucket: int,
        cache: CacheSpace,
        threads: ThreadPoolExecutor,
        on_progress: Callable[[], None],
    ) -> None:
        self.window = window
        self.cached = CachedBuckets(cache, index.schema, range(first_bucket, window.bucket_count))
        self._dealer = Dealer(window, self.cached)
        self._index = index
        self._stop = cache.stop
        self._on_progress = on_progress
        self._reads = []
        place = 0
        for group, spans in window.slices.by_group().items():
            self._reads.append(threads.submit(self._read, group, spans, place))
            place += sum(map(len, spans))

    def wait(self) -> None:
        """Raises the first error of any read. Once `stop` is set, every read ends with one."""
        done, _ = wait(self._reads, return_when=FIRST_EXCEPTION)
        for read in done:
            read.result()

    def _read(self, group: int, spans: Sequence[range], place: int) -> None:
        """`place` is the number in the window of the first of these rows."""
        with closing(self._index.read(group, spans, self._stop)) as chunks:
            for chunk in chunks:
                self._dealer.add(chunk, place)
                place += len(chunk)
                self._on_progress()
