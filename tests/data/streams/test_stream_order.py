import hashlib
from collections import Counter
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl.data.streams.index import Groups
from sparkdl.data.streams.order import StreamOrder, spread_order

MB = 1 << 20


def groups_of(sizes, row_bytes=100):
    return Groups.of([np.array([[0, size, size * row_bytes]]) for size in sizes])


def windows_of(order, rank, epoch):
    size = order.sizes[rank]
    if not size:
        return []
    windows = order.windows(rank, epoch * size)
    return list(takewhile(lambda each: each.position < (epoch + 1) * size, windows))


def epoch_of(order, rank, epoch):
    """The rows' numbers in stored order."""
    before = np.cumsum(order.groups.rows) - order.groups.rows
    parts = [np.zeros(0, int)]
    for window in windows_of(order, rank, epoch):
        spans = window.slices.by_group().items()
        rows = np.concatenate([before[group] + span for group, own in spans for span in own])
        buckets = window.buckets_of(range(len(rows)))
        assert np.bincount(buckets).tolist() == np.diff(window.bucket_edges).tolist()
        parts += [rows[buckets == each][window.order_in(each)] for each in np.unique(buckets)]
    return np.concatenate(parts)


@given(
    sizes=st.lists(st.integers(0, 40) | st.integers(0, 3000), min_size=1, max_size=12).filter(any),
    ranks=st.integers(1, 9),
    cache=st.sampled_from([0, 3_000, 40_000, 10**9]),
    bucket=st.sampled_from([150, 1_000, 50_000]),
    epoch=st.integers(0, 1),
    seed=st.integers(0, 2**63 - 1),
)
def test_an_epoch_has_each_row_once_in_equal_shares(sizes, ranks, cache, bucket, epoch, seed):
    order = StreamOrder(groups_of(sizes), ranks, seed, cache, bucket)
    shares = [epoch_of(order, rank, epoch) for rank in range(ranks)]
    assert sorted(np.concatenate(shares)) == list(range(sum(sizes)))
    assert [len(each) for each in shares] == order.sizes
    assert max(order.sizes) - min(order.sizes) <= 1


@pytest.mark.parametrize("buckets", [5, 40])
def test_a_rows_bucket_does_not_depend_on_the_chunks_in_which_it_is_read(buckets):
    order = StreamOrder(groups_of([40_003], 1), 1, 0, 10**9, 40_003 // buckets)
    (window,) = windows_of(order, 0, 1)
    whole = window.buckets_of(range(40_003))
    chunks = [range(start, min(start + 997, 40_003)) for start in range(0, 40_003, 997)]
    assert np.concatenate([window.buckets_of(each) for each in chunks]).tolist() == whole.tolist()
    assert np.bincount(whole).tolist() == np.diff(window.bucket_edges).tolist()


@pytest.mark.parametrize("groups", [1, 10, 200])
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("epoch", [0, 1])
def test_sorted_rows_are_mixed_with_a_cache_of_a_tenth(groups, ranks, epoch):
    order = StreamOrder(groups_of([40_000 // groups] * groups), ranks, 0, 400_000, 50_000)
    for rank in range(ranks):
        labels = epoch_of(order, rank, epoch) // 4_000
        for start in range(0, len(labels), 500):
            counts = np.bincount(labels[start : start + 500], minlength=10)
            assert counts.min() >= 10
            assert counts.max() <= 110


def test_labels_that_take_turns_are_mixed_too():
    order = StreamOrder(groups_of([10_000]), 1, 0, 10**9, 100_000)
    assert len(set(epoch_of(order, 0, 1)[:100] % 10)) == 10


def test_each_epoch_and_seed_gives_a_rank_other_rows():
    groups = groups_of([100] * 200)
    order = StreamOrder(groups, 4, 0, 100_000, 10_000)
    first = set(epoch_of(order, 0, 1))
    other_seed = StreamOrder(groups, 4, 1, 100_000, 10_000)
    for other in (epoch_of(order, 0, 2), epoch_of(other_seed, 0, 1)):
        assert 0.05 < len(first & set(other)) / len(first) < 0.5


def test_any_run_of_a_spread_order_covers_the_range():
    for seed in range(20):
        order = spread_order(1000, seed)
        assert sorted(order) == list(range(1000))
        for start in range(0, 960, 40):
            counts = Counter(order[start : start + 40] // 100)
            assert len(counts) == 10
            assert max(counts.values()) <= 7


@pytest.mark.parametrize("group_mb", [1, 128])
@pytest.mark.parametrize(("data_gb", "cache_gb"), [(10, 1), (100, 10), (10_000 // 128, 4)])
def test_the_first_window_is_one_bucket_at_any_size(group_mb, data_gb, cache_gb):
    groups = groups_of([group_mb * 1024] * (data_gb * 1024 // group_mb), row_bytes=1024)
    order = StreamOrder(groups, 4, 0, cache_gb << 30)
    first, *others = windows_of(order, 0, 0)
    assert first.bucket_count == 1
    assert 7 * MB < first.slices.nbytes <= 8 * MB
    assert 20 <= len(first.slices) <= 32
    assert max(each.slices.nbytes for each in others) <= 0.76 * (cache_gb << 30)


def test_row_groups_of_the_usual_size_are_read_about_once_under_the_usual_cache():
    groups = groups_of([1024] * 80_000, row_bytes=128 << 10)
    assert StreamOrder(groups, 64, 0, 4 << 30).read_factor() < 1.05
    assert StreamOrder(groups, 64, 0, 512 * MB).read_factor() > 4


def test_the_order_is_that_with_which_checkpoints_were_written():
    order = StreamOrder(groups_of([700, 3, 5000, 90]), 2, 7, 100_000, 2_000)
    rows = np.concatenate([epoch_of(order, 1, 0), epoch_of(order, 1, 1)])
    assert hashlib.sha256(str(rows.tolist()).encode()).hexdigest()[:12] == "5d8844b2ad0a"
