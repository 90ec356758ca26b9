import threading
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from sparkdl.data.streams.cache import CachedBuckets, CacheSpace
from sparkdl.data.streams.dealing import Dealer
from sparkdl.data.streams.index import Groups
from sparkdl.data.streams.order import Window
from sparkdl.data.streams.slices import Slices

COUNT = 1000
BUCKETS = 7


# The planned size decides how many chunks are dealt together: one, a few, or all.
@pytest.mark.parametrize("planned_bytes", [COUNT, 50_000, 1 << 30])
def test_a_bucket_has_its_stored_order_however_the_chunks_arrive(tmp_path, planned_bytes):
    """Threads deliver them in any order, and a resumed run must get the same batches."""
    groups = Groups.of([np.array([[0, COUNT, planned_bytes]])])
    window = Window(Slices.of(groups), position=0, bucket_count=BUCKETS, seed=(3,))
    space = CacheSpace(str(tmp_path), 1 << 30, threading.Event())
    cached = CachedBuckets(space, pa.schema({"place": pa.int64()}), range(BUCKETS))
    dealer = Dealer(window, cached)
    random = np.random.default_rng(0)
    edges = np.unique([0, 1, *random.integers(0, COUNT, 30), COUNT])
    for start, stop in random.permutation(list(pairwise(edges))).tolist():
        dealer.add(pa.record_batch({"place": np.arange(start, stop)}), start)

    buckets = window.buckets_of(range(COUNT))
    for bucket in range(BUCKETS):
        rows, stored_order = cached.pop(bucket)
        found = rows["place"].to_numpy()[stored_order]
        assert found.tolist() == np.flatnonzero(buckets == bucket).tolist()
