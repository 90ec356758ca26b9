"""A resumed run must read the same rows, so these shards and digests may never change."""

import hashlib
from contextlib import closing

import pytest

from sparkdl.data.order import Blocks
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.frames import Frames
from sparkdl.spark.records import ShardPlan, StoredFrame
from sparkdl.spark.shared_rows import SharedRows
from tests.spark.shards import written_shards


def fingerprint(partitions):
    """Of each shard's rows in order, and of the blocks in which it is shuffled."""
    shards, _ = written_shards(partitions)
    found = [
        (
            name,
            shard.take(range(len(shard))).to_pylist(),
            Blocks.sized_for(len(shard), shard.nbytes / max(1, len(shard))),
        )
        for name, shard in sorted(shards.items())
    ]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("repeat(string(id), 5000)", "20e12c56ebb4 69bd2919239e 02f25b6da0a9"),
        ("id % 5", "71debbf86329 74bb48edee58 29d79629bf3a"),
    ],
)
def test_the_shards_of_a_fit(spark, values, expected):
    frame = spark.range(0, 700, 1, 3).selectExpr(f"{values} x", "id % 7 = 0 held")
    with closing(evaluate_once(frame, {"x": "x"}, "held", 3)) as rows:
        found = [fingerprint(rows.partitions(*each)) for each in [(1, 1, 1), (1, 1, 3), (2, 1, 3)]]
        assert found.pop() == found[-1]
        assert " ".join([*found, rows.digest[:12]]) == expected


def test_the_shards_of_a_data_layer(spark):
    values = "array_repeat(float(id), 3000) `0`"
    records = spark.range(0, 300, 1, 3).selectExpr("string(id) id", values)
    with closing(StoredFrame(records, "the DataFrame")) as frame:
        plan = ShardPlan("t", frame, readers=None, batch_size=8, in_order=False, trains=True)
        frames = Frames(spark, counted=True)
        found = [fingerprint(frames.partitions([plan], tasks, 1, tasks)) for tasks in (1, 3)]
    assert " ".join(found) == "effdd0a97bb3 f6858cd7390e"


def test_the_digest_of_a_search(spark):
    with closing(SharedRows(spark.range(0, 300, 1, 3))) as rows:
        assert rows.digest[:12] == "66d6052d2b49"
