from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl.data import shards
from sparkdl.data.shards import Shard, shard_path, write_batches
from sparkdl.data.sources.columns import ShardDataset, to_shard_batch

COUNT = 12


def image(row):
    return {"data": bytes([row] * 6), "channels": 3, "height": 1, "width": 2, "encoded": False}


RECORDS = pa.record_batch(
    {
        "id": [f"r{row}" for row in range(COUNT)],
        "0": [image(row) for row in range(COUNT)],
        "1": [row / 2 for row in range(COUNT)],
        "2": ["x" * (row % 3) for row in range(COUNT)],
        "3": [[float(row)] * (row % 4) for row in range(COUNT)],
    }
)


@settings(max_examples=30)
@given(
    rows=st.lists(st.integers(0, COUNT - 1), max_size=20),
    chunk_bytes=st.sampled_from([1, 1 << 20]),
)
def test_a_shard_gives_back_its_records_from_any_chunks(tmp_path_factory, rows, chunk_bytes):
    folder = str(tmp_path_factory.mktemp("shards"))
    batches = [to_shard_batch(RECORDS.slice(start, 5)) for start in range(0, COUNT, 5)]
    with mock.patch.object(shards, "CHUNK_BYTES", chunk_bytes):
        write_batches(shard_path(folder, "t", 0), to_shard_batch(RECORDS[:0]).schema, batches)
    dataset = ShardDataset.of(Shard.open(folder, "t", 0), "")
    assert len(dataset) == COUNT
    assert len(dataset.stores) == (3 if chunk_bytes == 1 else 1)

    records = dataset.open()(rows)
    assert records.count == len(rows)
    for index, row in enumerate(rows):
        assert records.id_of(index) == f"r{row}"
        np.testing.assert_array_equal(records.value(0, index), np.full((3, 1, 2), row))
        assert records.value(1, index) == row / 2
        assert records.value(2, index) == "x" * (row % 3)
        assert records.value(3, index).tolist() == [row] * (row % 4)
