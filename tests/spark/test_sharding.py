"""What a task's writing of its shards costs, and what it refuses."""

import re
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from sparkdl.data.shard_sorting import Span
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.failures import explained
from sparkdl.spark.session import prepare_workers
from sparkdl.spark.sharding import ShardSet, distribute, write_shards
from tests.spark.shards import written_shards
from tests.support import refusal


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_task_gives_back_the_memory_in_which_it_has_sorted(spark):
    folder = str(Path("shards").absolute())

    def private_mb():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    def write(batches):
        # A worker that has run other tasks may have memory to spare.
        pa.default_memory_pool().release_unused()
        before = private_mb()
        write_shards(batches, folder)
        yield pa.record_batch({"kept_mb": [private_mb() - before]})

    prepare_workers(spark.sparkContext)
    frame = spark.range(0, 8000, 1, 2).selectExpr("repeat(lpad(string(id), 10, 'x'), 1000) text")
    with closing(evaluate_once(frame, {"text": "text"}, None, 0)) as rows:
        ((kept_mb,),) = rows.partitions(1, 1, 4).mapInArrow(write, "kept_mb long").collect()
    assert kept_mb < 60


def test_a_shard_that_lacks_some_of_its_counted_rows_is_refused(spark):
    rows = spark.range(5).withColumns({"shard": F.lit(0), "key": F.col("id")})
    shard_set = ShardSet("train", rows, ["id"], [Span(1, 5)], pa.record_batch)

    def write():
        with explained("train"):
            written_shards(distribute([shard_set], tasks=1, devices=1))

    assert "fewer rows than were counted" in refusal(write)
