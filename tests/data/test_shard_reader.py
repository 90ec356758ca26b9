import numpy as np
import pyarrow as pa
import pytest

from sparkdl.data import shard_reader
from sparkdl.data.arrow_types import VECTOR
from sparkdl.data.batching import BatchPlan
from sparkdl.data.order import Blocks, Order
from sparkdl.data.shard_reader import ShardReader
from sparkdl.data.shards import Shard

COUNT = 103
IDS = range(COUNT)
TABLE = pa.table(
    {
        "id": list(IDS),
        "vector": pa.array([[id, -id, 0.5] for id in IDS], VECTOR),
        "small": pa.array([[id, 1] for id in IDS], pa.list_(pa.int8())),
        "half": pa.array([np.float16([id]) for id in IDS], pa.list_(pa.float16())),
        "ragged": [[id] * (id % 3) for id in IDS],
        "wider_in_the_last_chunk": [[id] * (2 if id < 70 else 3) for id in IDS],
        "null_list": [None if id == 80 else [id] for id in IDS],
        "null_number": [[None if id == 80 else id] for id in IDS],
        "empty": pa.array([[]] * COUNT, pa.list_(pa.int64())),
        "flags": [[id % 2 == 0] for id in IDS],
        "words": [[str(id)] for id in IDS],
    }
)


@pytest.mark.parametrize("ahead_bytes", [1, 3000, 1 << 20])
@pytest.mark.parametrize("seed", [None, 5])
def test_each_batch_has_the_rows_of_its_positions(monkeypatch, ahead_bytes, seed):
    monkeypatch.setattr(shard_reader, "_AHEAD_BYTES", ahead_bytes)
    (whole,) = TABLE.to_batches()
    shard = Shard(TABLE.schema, [whole.slice(0, 9), whole.slice(9, 61), whole.slice(70)])
    blocks = Blocks(COUNT, records_per_block=4, blocks_per_window=5)
    reader = ShardReader(shard, Order(blocks, seed))
    plan = BatchPlan([COUNT], batch_size=6, joins_last_row=True)
    # It begins inside an epoch, as a resumed run does.
    for step in range(5, 3 * plan.steps_per_epoch):
        (span,) = plan.spans(0, step)
        indices, rows = reader.read(span)
        expected = Order(blocks, seed).indices(span.start, len(span))
        assert indices.tolist() == expected.tolist()
        rows.validate(full=True)
        assert rows.equals(whole.take(expected))
        assert rows.schema.equals(TABLE.schema, check_metadata=True)
        assert rows["vector"].type.value_field.metadata == VECTOR.value_field.metadata


def test_a_shard_whose_rows_are_not_stored_in_order_is_read_in_its_order():
    shard = Shard.of(TABLE)
    shard.order = np.arange(COUNT)[:2:-1]
    reader = ShardReader(shard, Order(Blocks.sized_for(len(shard), 1), None))
    _, rows = reader.read(range(1, 4))
    assert rows["id"].to_pylist() == [101, 100, 99]
