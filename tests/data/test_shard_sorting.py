import os
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from sparkdl.data import shard_sorting
from sparkdl.data.shard_sorting import ShardSorter, Span
from sparkdl.data.shards import Shard, shard_path
from sparkdl.data.sources.columns import ShardDataset, to_shard_batch

COUNT = 500
AMPLE = 1 << 40


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(shard_sorting, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(shard_sorting, "_PIECE_BYTES", 30_000)
    monkeypatch.setattr(shard_sorting, "_MERGED_KEYS", 64)
    monkeypatch.setattr(shard_sorting, "_SAMPLE_STRIDE", 4)


def ragged_rows(mean_bytes):
    random = np.random.default_rng(0)
    data = [random.bytes(size) for size in random.integers(0, 2 * mean_bytes, COUNT)]
    keys = random.integers(-(2**63), 2**63 - 1, COUNT)
    keys[::3] = keys[0]
    keys[[1, 2]] = -(2**63), 2**63 - 1
    return pa.record_batch({"number": np.arange(COUNT), "data": data}), keys


def sorted_shard(folder, rows, keys, span, cached_bytes=AMPLE, must_copy=False):
    sorter = ShardSorter(shard_path(str(folder), "t", 0), rows.schema, cached_bytes)
    with closing(sorter):
        for start in range(0, len(rows), 7):
            sorter.add(rows[start : start + 7], keys[start : start + 7])
        assert len(sorter) == len(rows)
        sorter.finish(span, must_copy)
    return Shard.open(str(folder), "t", 0)


@pytest.mark.parametrize("span", [Span(0, COUNT), Span(70, 333), Span(COUNT - 1, 1)])
@pytest.mark.parametrize(
    ("mean_bytes", "cached_bytes", "must_copy", "is_copied"),
    [
        (6000, AMPLE, False, False),
        (6000, AMPLE, True, True),
        (6000, 1_000_000, False, True),
        (10, AMPLE, False, True),
        (10, 0, False, True),
    ],
)
def test_rows_come_out_by_their_keys(
    tmp_path, span, mean_bytes, cached_bytes, must_copy, is_copied
):
    rows, keys = ragged_rows(mean_bytes)
    expected = rows.take(np.argsort(keys, kind="stable")[span.skip :][: span.size])
    shard = sorted_shard(tmp_path / "shards", rows, keys, span, cached_bytes, must_copy)
    assert len(shard) == span.size
    assert shard.take(np.arange(span.size)).equals(expected)
    numbers = shard.with_chunks([chunk.select(["number"]) for chunk in shard.chunks])
    assert numbers.take(np.arange(len(numbers))).equals(expected.select(["number"]))
    # The size decides the shuffle. Arrow may count a few bytes of offsets for each chunk.
    assert shard.nbytes == pytest.approx(expected.nbytes, abs=COUNT)
    files = sorted(os.listdir(tmp_path / "shards"))
    if is_copied:
        assert pa.Table.from_batches(shard.chunks).equals(pa.table(expected))
        assert files == ["t-0.arrow"]
    else:
        assert files == ["t-0.arrow", "t-0.arrow.order"]


@pytest.mark.parametrize("count", [0, 3])
def test_a_shard_may_keep_no_rows(tmp_path, count):
    rows, keys = ragged_rows(6000)
    shard = sorted_shard(tmp_path, rows[:count], keys[:count], Span(0, 0))
    assert (len(shard), shard.schema) == (0, rows.schema)


@pytest.mark.parametrize("chunk_bytes", [10_000, AMPLE])
def test_a_data_layer_reads_rows_that_were_not_copied(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(shard_sorting, "CHUNK_BYTES", chunk_bytes)
    values = [[float(row)] * 2000 for row in range(20)]
    rows = to_shard_batch(pa.record_batch({"id": list(map(str, range(20))), "0": values}))
    shard = sorted_shard(tmp_path, rows, -np.arange(20), Span(2, 15))
    assert shard.order is not None
    records = ShardDataset.of(shard, "").open()([14, 0, 9])
    assert [records.id_of(place) for place in range(3)] == ["3", "17", "8"]
    assert [records.value(0, place)[-1] for place in range(3)] == [3, 17, 8]
