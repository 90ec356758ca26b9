"""Spark 3.5 has no limit of its own on the bytes of an Arrow batch."""

from contextlib import closing

import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.spark import arrow_batches
from sparkdl.spark.arrow_udfs import with_batch_function
from sparkdl.spark.compat import IS_SPARK_3
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.scans import scan

pytestmark = pytest.mark.skipif(not IS_SPARK_3, reason="this Spark limits the bytes by itself")
MOST_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"


@pytest.fixture
def session(spark):
    """One with settings of its own."""
    return spark.newSession()


@pytest.mark.parametrize(
    "large",
    [
        "cast(repeat('x', size) as binary)",
        "array_repeat(1L, int(size / 8))",
        "named_struct('a', 1, 'b', array(map('key', repeat('x', size)), null))",
    ],
)
def test_a_fit_sends_batches_of_bounded_bytes(session, monkeypatch, large):
    monkeypatch.setattr(arrow_batches, "_BATCH_BYTES", 100_000)
    sizes = session.range(300).selectExpr("id", "if(id < 200, 8, 10000) size")
    frame = sizes.selectExpr("id", f"if(id = 0, null, {large}) large")

    def measure(batches):
        for batch in batches:
            yield pa.record_batch({"rows": [len(batch)], "bytes": [batch.get_total_buffer_size()]})

    with closing(evaluate_once(frame, {"id": "id", "large": "large"}, None, 0)) as rows:
        batches = rows.partitions(1, 1, 1).mapInArrow(measure, "rows long, bytes long").collect()
    assert 20_000 < max(each.bytes for each in batches) <= 100_000
    # One row is only there so that no partition is empty.
    assert sum(each.rows for each in batches) == 301
    assert session.conf.get(MOST_ROWS, None) is None


def transformed_at_once(session, values):
    """The most rows that a function gets in one batch."""

    def count(batches):
        for batch in batches:
            yield pa.record_batch({"rows": [len(batch)] * len(batch)})

    frame = session.range(2000, numPartitions=1)
    result = T.StructType().add("rows", T.LongType())
    counted = with_batch_function(frame, "batch", count, [F.expr(values).alias("x")], result, True)
    return counted.agg(F.max("batch.rows")).first()[0]


def test_a_transform_lowers_the_limit_by_the_types_unless_the_user_has_set_it(session):
    assert transformed_at_once(session, "id") == 2000
    assert transformed_at_once(session, "array(id)") == 1024
    assert transformed_at_once(session, "struct(binary('photo'))") == 64
    assert transformed_at_once(session, "array(id)") == 64
    session.conf.set(MOST_ROWS, 500)
    assert transformed_at_once(session, "binary('photo')") == 500


def test_a_scan_of_images_lowers_the_limit(session):
    def count(chunks):
        for chunk in chunks:
            yield pa.record_batch({"rows": [len(chunk.records)]})

    image = "struct(binary('photo') data, 0 channels, 0 height, 0 width, true encoded) `0`"
    records = session.range(100, numPartitions=1).selectExpr("string(id) id", image)
    assert [each.rows for each in scan(session, records, count, "rows long").collect()] == [64, 36]
