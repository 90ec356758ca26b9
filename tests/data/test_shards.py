import os
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl.data import shards
from sparkdl.data.arrow_types import VECTOR, is_vector
from sparkdl.data.shards import Shard, shard_path, shard_sizes, write_shard


def make_table(count, rows_per_batch=3):
    def part(ids):
        words = pa.array([f"w{i % 5}" for i in ids], pa.string_view())
        return pa.table(
            {
                "id": pa.array(ids, pa.int64()),
                "ragged": pa.array([[i] * (i % 3) or None for i in ids], pa.list_(pa.int32())),
                "vector": pa.array([[i, -i] for i in ids], VECTOR),
                "word": pa.DictionaryArray.from_arrays(np.arange(len(ids)), words),
                "view": pa.array([{"a": str(i)} for i in ids], pa.struct({"a": pa.string_view()})),
            }
        )

    starts = range(0, max(count, 1), rows_per_batch)
    return pa.concat_tables(part(range(count)[at : at + rows_per_batch]) for at in starts)


@settings(deadline=None, max_examples=40)
@given(
    indices=st.lists(st.integers(0, 19), max_size=30),
    chunk_bytes=st.sampled_from([1, 500, 1 << 20]),
)
def test_take_gives_the_rows_in_the_order_asked(tmp_path_factory, indices, chunk_bytes):
    table = make_table(20)
    folder = str(tmp_path_factory.mktemp("shards"))
    with mock.patch.object(shards, "CHUNK_BYTES", chunk_bytes):
        write_shard(folder, "train", 2, table)
        both = [Shard.of(table), Shard.open(folder, "train", 2)]
    for shard in both:
        rows = shard.take(np.array(indices))
        assert len(shard) == 20
        assert (len(shard.chunks) == 1) == (chunk_bytes == 1 << 20)
        assert rows.to_pylist() == [table.to_pylist()[index] for index in indices]
        assert rows.schema == shard.schema
        assert is_vector(rows.column("vector").type)


def test_an_empty_shard_keeps_its_types(tmp_path):
    write_shard(str(tmp_path), "validation", 0, make_table(0))
    shard = Shard.open(str(tmp_path), "validation", 0)
    assert len(shard) == shard.nbytes == 0
    assert is_vector(shard.take(np.arange(0)).schema.field("vector").type)


@pytest.mark.parametrize("index", [-1, 20])
def test_a_row_outside_the_shard_is_refused(monkeypatch, index):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 1)
    with pytest.raises(IndexError):
        Shard.of(make_table(20)).take(np.array([0, index]))


def test_reading_allocates_for_the_batch_and_not_the_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 1 << 20)
    batch = pa.record_batch({"data": [bytes(10_000)] * 10})
    write_shard(str(tmp_path), "train", 0, pa.Table.from_batches([batch] * 100))
    usual = pa.default_memory_pool()
    counting = pa.proxy_memory_pool(usual)
    pa.set_memory_pool(counting)
    try:
        count = len(Shard.open(str(tmp_path), "train", 0).take(np.array([999, 0, 500])))
    finally:
        pa.set_memory_pool(usual)
    assert count == 3
    assert 0 < counting.max_memory() < 1 << 20


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_a_shard_whose_file_is_gone(tmp_path):
    write_shard(str(tmp_path), "train", 0, make_table(20))
    shard = Shard.open(str(tmp_path), "train", 0)
    os.remove(shard_path(str(tmp_path), "train", 0))
    child = os.fork()
    if child == 0:
        status = 1
        try:
            status = shard.take(np.array([17]))["id"][0].as_py()
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 17


@given(count=st.integers(0, 100), parts=st.integers(1, 12))
def test_shard_sizes_are_even_with_the_larger_first(count, parts):
    assert shard_sizes(count, parts) == [len(each) for each in np.array_split(range(count), parts)]
