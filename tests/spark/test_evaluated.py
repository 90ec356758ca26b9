import random
from collections import Counter
from contextlib import closing

import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from sparkdl.data.collate import default_collate
from sparkdl.data.shards import shard_sizes
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.hash_order import with_hash
from sparkdl.spark.session import prepare_workers
from tests.spark.shards import lose_blocks, stored_rdds, written_shards
from tests.support import refusal


def shard_rows(rows, tasks, devices, virtual_world_size):
    shards, owners = written_shards(rows.partitions(tasks, devices, virtual_world_size))
    assert owners == {
        (name, rank): rank % (tasks * devices) // devices
        for name in ("train", "validation")
        for rank in range(virtual_world_size)
    }
    found = {}
    for name, count in [("train", rows.train_count), ("validation", rows.validation_count)]:
        own = [shards[name, rank] for rank in range(virtual_world_size)]
        assert [len(shard) for shard in own] == shard_sizes(count, virtual_world_size)
        assert all(shard.schema.equals(rows.schema, check_metadata=True) for shard in own)
        found[name] = [shard.take(range(len(shard))).to_pylist() for shard in own]
    return found


def joined(shards):
    return [row for shard in shards for row in shard]


@pytest.fixture
def small_arrow_batches(spark):
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    spark.conf.set(setting, 97)
    yield
    spark.conf.unset(setting)


def test_shards_depend_on_the_values_and_the_seed_alone(spark, small_arrow_batches):
    users = spark.range(0, 3001, 1, 3).select(
        "id",
        F.expr("if(id % 7 = 0, null, sequence(0, int(id % 4)))").alias("a.b"),
        F.expr("if(id % 9 = 0, null, named_struct('m', map('k', id), 'n', 1))").alias("s t`"),
        array_to_vector(F.array(F.col("id") / 2, F.lit(1.0))).alias("v"),
    )
    held = spark.range(0, 3001, 5, 2).select("id", (F.col("id") % 10 == 0).alias("held"))
    frame = users.join(held, "id", "left")
    columns = {"id": "id", "ID": F.col("id") + 1, "a.b": "a.b", "s t`": "s t`", "v": "v"}
    uneven = frame.repartition(7, F.col("id") > 10).sortWithinPartitions(F.desc("id"))

    with closing(evaluate_once(frame, columns, "held", 1)) as rows:
        expected = shard_rows(rows, 2, 2, 4)
        sample = rows.sample(5)
        assert (rows.train_count, rows.validation_count) == (2700, 301)
        assert rows.frame.columns == list(columns)
        assert rows.validation_frame.count() == 301
    assert sorted(row["id"] for row in joined(expected["validation"])) == list(range(0, 3001, 10))
    trained = joined(expected["train"])
    assert sorted(row["id"] for row in trained) == [each for each in range(3001) if each % 10]
    row = {"id": 6, "ID": 7, "a.b": [0, 1, 2], "s t`": {"m": [("k", 6)], "n": 1}, "v": [3, 1]}
    assert row in trained
    assert {"id": 63, "ID": 64, "a.b": None, "s t`": None, "v": [31.5, 1]} in trained
    assert sample.to_pylist() == trained[:5]
    assert list(default_collate(sample.select(["v"]))) == ["v"]

    with closing(evaluate_once(uneven, columns, "held", 1)) as copy:
        assert copy.digest == rows.digest
        assert shard_rows(copy, 3, 1, 4) == expected
    with closing(evaluate_once(uneven, columns, "held", 2)) as reseeded:
        assert reseeded.digest == rows.digest
        assert reseeded.sample(5) != sample


def test_a_random_frame_is_evaluated_once(spark):
    prepare_workers(spark.sparkContext)
    calls = spark.sparkContext.accumulator(0)

    def draw():
        calls.add(1)
        return random.random()

    drawn = F.udf(draw, "double").asNondeterministic()
    frame = spark.range(0, 200, 1, 2).select("id", drawn().alias("x"))
    frame = frame.withColumn("held", F.col("x") < 0.3)
    before = stored_rdds(spark)
    with closing(evaluate_once(frame, {"id": "id", "x": "x"}, "held", 0)) as rows:
        (rdd,) = stored_rdds(spark) - before
        first = shard_rows(rows, 2, 1, 2)
        assert shard_rows(rows, 1, 1, 2) == first
        assert rows.sample(1000).to_pylist() == joined(first["train"])
        assert rows.frame.where("x < 0.3").count() == rows.validation_count
        assert calls.value == 200
        assert all(row["x"] < 0.3 for row in joined(first["validation"]))
        assert all(row["x"] >= 0.3 for row in joined(first["train"]))

        lose_blocks(spark, rdd)
        assert "reading it again gave other rows" in refusal(rows.partitions, 2, 1, 2)
    assert stored_rdds(spark) <= before


@pytest.mark.parametrize("adaptive", ["true", "false"])
def test_rows_are_found_whole_and_a_smaller_sample_needs_none(spark, adaptive, capsys):
    session = spark.newSession()
    session.conf.set("spark.sql.adaptive.enabled", adaptive)
    before = stored_rdds(spark)
    with closing(evaluate_once(session.range(0, 50, 1, 2), {"id": "id"}, None, 0)) as rows:
        first = rows.sample(8)
        lose_blocks(spark, *(stored_rdds(spark) - before))
        assert rows.sample(3) == first[:3]
        assert "Reading it again" not in capsys.readouterr().err
        assert rows.sample(9)[:8] == first
        assert capsys.readouterr().err.count("Reading it again") == 1


def test_few_rows_leave_shards_empty_and_survive_their_loss(spark):
    before = stored_rdds(spark)
    with closing(evaluate_once(spark.range(3).orderBy("id"), {"id": "id"}, None, 0)) as rows:
        (rdd,) = stored_rdds(spark) - before
        lose_blocks(spark, rdd)
        found = shard_rows(rows, 4, 1, 4)
    assert sorted(row["id"] for row in joined(found["train"])) == [0, 1, 2]
    assert stored_rdds(spark) <= before


def test_copies_of_a_row_are_spread_over_the_shards(spark):
    frame = spark.range(0, 600, 1, 3).select((F.col("id") % 2).alias("x"))
    found = []
    for each in (frame, frame.orderBy("x")):
        with closing(evaluate_once(each, {"x": "x"}, None, 0)) as rows:
            found.append(shard_rows(rows, 2, 1, 2)["train"])
    assert found[0] == found[1]
    assert Counter(row["x"] for row in joined(found[0])) == {0: 300, 1: 300}
    assert all(100 < sum(row["x"] for row in shard) < 200 for shard in found[0])


@pytest.mark.parametrize(
    "rows",
    [
        "(1, null), (null, 1), (null, null)",
        "(array(1), array(2)), (array(1, 2), array()), (array(1, 2), null)",
        "(array(1, null), 0), (array(null, 1), 0), (array(1), 0)",
        "(array(array(1), array(2)), 0), (array(array(1, 2), array()), 0)",
        "(map(1, 2), 0), (map(2, 1), 0), (map(1, null), 0), (map(), 0), (null, 0)",
        "(named_struct('x', 1), 0), (named_struct('x', null), 0), (null, 0)",
    ],
)
def test_rows_that_differ_only_in_nulls_and_boundaries_hash_apart(spark, rows):
    frame = spark.sql(f"select * from values {rows} as rows(a, b)")
    hashes = [row.hash for row in with_hash(frame, ["a", "b"]).collect()]
    assert len(set(hashes)) == len(hashes)


def test_the_digest_covers_the_values_and_the_split(spark):
    frame = spark.range(0, 4, 1, 1).selectExpr("id", "id + 1 next", "id = 0 a", "id = 1 b")
    digests = set()
    for source, held in [("id", "a"), ("id", "b"), ("next", "a")]:
        with closing(evaluate_once(frame, {"x": source}, held, 0)) as rows:
            digests.add(rows.digest)
    assert len(digests) == 3


def test_a_frame_that_cannot_be_split_is_refused(spark):
    frame = spark.range(0, 4, 1, 1).selectExpr("id", "true always", "boolean(null) never")
    stream = spark.readStream.format("rate").load().withColumnRenamed("value", "id")
    before = stored_rdds(spark)
    for source, held, message in [
        (frame, "id", '"id" is bigint, but must be boolean'),
        (frame, "always", '"always" is false in no row, so none is left to train on'),
        (frame, "never", '"never" is true in no row, so none is left to validate on'),
        (frame.limit(0), None, "has no rows"),
        (stream, None, "a streaming DataFrame has no end"),
    ]:
        assert message in refusal(evaluate_once, source, {"id": "id"}, held, 0)
    assert stored_rdds(spark) <= before
