from contextlib import closing

import pytest
from pyspark.sql import functions as F

from sparkdl.data.sources.columns import ShardDataset
from sparkdl.spark.frames import Frames
from sparkdl.spark.records import ShardPlan, StoredFrame
from tests.spark.shards import lose_blocks, stored_rdds, written_shards
from tests.support import refusal


def stored(numbers, value="id"):
    """As `select_records` gives them: the ids are places."""
    place = F.monotonically_increasing_id().cast("string")
    records = numbers.select(place.alias("id"), F.expr(value).cast("double").alias("0"))
    return closing(StoredFrame(records, "the DataFrame"))


def shared_out(spark, *plans):
    """For each plan, the values that each of four virtual ranks reads."""
    shards, _ = written_shards(Frames(spark, counted=True).partitions(plans, 2, 1, 4))

    def values(shard):
        columns = ShardDataset.of(shard, "").open()(range(len(shard))).columns
        return columns[0].tolist() if columns else []

    return [[values(shards[plan.token, rank]) for rank in range(4)] for plan in plans]


def shuffled(token, frame):
    return ShardPlan(token, frame, readers=None, batch_size=8, in_order=False, trains=True)


def test_shuffled_shards_are_even_and_do_not_depend_on_delivery(spark):
    numbers = spark.range(0, 602, 1, 3)
    with stored(numbers) as first, stored(numbers.orderBy(F.desc("id"))) as second:
        (shards,) = shared_out(spark, shuffled("t", first))
        assert shared_out(spark, shuffled("t", second)) == [shards]
    assert [len(shard) for shard in shards] == [151, 151, 150, 150]
    assert sorted(value for shard in shards for value in shard) == list(range(602))
    assert all(60 < sum(value < 301 for value in shard) < 90 for shard in shards)


def test_paired_frames_stay_paired_and_validation_keeps_its_order(spark):
    with (
        stored(spark.range(0, 50, 1, 3)) as images,
        stored(spark.range(0, 50, 1, 2), "-id") as labels,
        stored(spark.range(0, 11, 1, 3)) as held,
    ):
        validation = ShardPlan("v", held, readers=3, batch_size=2, in_order=True, trains=False)
        found = shared_out(spark, shuffled("a", images), shuffled("b", labels), validation)
    assert found[1] == [[-value for value in shard] for shard in found[0]]
    assert found[0][0] != sorted(found[0][0])
    assert found[2] == [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10], []]


@pytest.mark.parametrize(
    ("count", "in_order", "expected"),
    [(3, False, [[0], [1], [2], [0]]), (6, True, [[0, 4], [1, 5], [2], [3]])],
)
def test_no_trainer_is_left_without_rows(spark, count, in_order, expected):
    with stored(spark.range(0, count, 1, 2)) as frame:
        plan = ShardPlan("t", frame, readers=None, batch_size=8, in_order=in_order, trains=True)
        assert shared_out(spark, plan) == [expected]


@pytest.mark.parametrize("in_order", [False, True])
def test_lost_rows_may_come_back_in_another_order_only_for_a_shuffle(spark, tmp_path, in_order):
    path = tmp_path / "numbers.txt"
    path.write_text("1\n2\n3\n4\n")
    before = stored_rdds(spark)
    with stored(spark.read.text(str(path)), "value") as frame:
        plan = ShardPlan("t", frame, readers=None, batch_size=1, in_order=in_order, trains=True)
        first = shared_out(spark, plan)
        path.write_text("4\n3\n2\n1\n")
        lose_blocks(spark, *(stored_rdds(spark) - before))
        if in_order:
            assert "other rows or another order" in refusal(shared_out, spark, plan)
        else:
            assert shared_out(spark, plan) == first
