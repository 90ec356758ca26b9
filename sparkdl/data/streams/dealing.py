"""Deals the rows of a window out to its buckets, as they arrive."""

import threading

import numpy as np
import pyarrow as pa

from sparkdl.data.shards import join_batches
from sparkdl.data.streams.cache import CachedBuckets
from sparkdl.data.streams.order import Window

#: Rows are held back until each bucket gets a part of about this share of its size.
_PART_SHARE = 1 / 32
_MOST_HELD_BYTES = 32 << 20


class Dealer:
    """Several threads may give it chunks.

    It deals many at once. One chunk has only a few large rows for each bucket, and a write costs
    more than those do.
    """

    def __init__(self, window: Window, cached: CachedBuckets) -> None:
        self._window = window
        self._cached = cached
        self._most_bytes = min(_MOST_HELD_BYTES, _PART_SHARE * window.slices.nbytes)
        self._lock = threading.Lock()
        self._missing_rows = window.slices.row_count
        #: The chunks that are held back, by their places.
        self._held: dict[int, pa.RecordBatch] = {}
        self._held_bytes = 0

    def add(self, chunk: pa.RecordBatch, place: int) -> None:
        """`place` is the number in the window of the chunk's first row."""
        with self._lock:
            self._held[place] = chunk
            # A slice keeps all of its buffers in memory.
            self._held_bytes += chunk.get_total_buffer_size()
            self._missing_rows -= len(chunk)
            if self._held_bytes >= self._most_bytes or not self._missing_rows:
                self._deal()

    def _deal(self) -> None:
        spans = [range(place, place + len(chunk)) for place, chunk in self._held.items()]
        rows = join_batches(list(self._held.values()))
        self._held = {}
        self._held_bytes = 0
        buckets = np.concatenate([self._window.buckets_of(span) for span in spans])
        by_bucket = np.argsort(buckets, kind="stable")
        count = self._window.bucket_count
        edges = np.searchsorted(buckets[by_bucket], np.arange(count + 1)).tolist()
        places = [span.start for span in spans]
        ends = np.cumsum([len(span) for span in spans])[:-1]
        counts = [np.bincount(each, minlength=count) for each in np.split(buckets, ends)]
        # For each bucket, its origins as `CachedBuckets.add` takes them.
        origins = np.stack(np.broadcast_arrays(places, np.transpose(counts)), axis=-1)
        for bucket in self._cached.buckets:
            own = by_bucket[edges[bucket] : edges[bucket + 1]]
            if len(own):
                given = origins[bucket]
                self._cached.add(bucket, given[given[:, 1] > 0], rows.take(own))
