"""scripts/check-spark-versions runs these on the older versions of Spark."""

import math
import socket
from contextlib import closing

import pytest
from pyspark import StorageLevel
from pyspark.sql import functions as F

from sparkdl.ml import TaskModel, TorchEstimator
from sparkdl.spark.compat import IS_SPARK_3, local_checkpoint, to_arrow
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.fields import require_column
from sparkdl.spark.tables import table_frame
from tests.ml.tasks import Echo, Linear
from tests.spark.shards import written_shards
from tests.support import refusal


def test_a_checkpoint_is_made_at_once_on_disk_with_the_sessions_settings(spark):
    session = spark.newSession()
    # Executors read this setting while they compute the rows. By default, they would fail.
    session.conf.set("spark.sql.mapKeyDedupPolicy", "LAST_WIN")
    frame = session.range(3).selectExpr("map_values(map(id, 1, id, 2))[0] last")
    stored = local_checkpoint(frame, StorageLevel.DISK_ONLY)
    rdd = stored._jdf.queryExecution().logical().rdd()
    assert rdd.isCheckpointed()
    assert not rdd.getStorageLevel().useMemory()
    assert [row.last for row in stored.collect()] == [2, 2, 2]
    rdd.unpersist(True)


def test_no_rows_make_an_arrow_table_with_the_columns(spark):
    table = to_arrow(spark.range(3).where("id < 0"))
    assert table.to_pydict() == {"id": []}


NESTED = "array<map<string, array<string>>>"
#: Each has rows, and no elements in some inner array.
EMPTY_INSIDE = ["null", "array()", "array(map('a', array()))"]


@pytest.mark.parametrize("value", EMPTY_INSIDE)
def test_a_fit_reads_nested_columns_with_no_elements(spark, value):
    frame = spark.range(4).selectExpr("id", f"struct(cast({value} as {NESTED}) inner) x")
    with closing(evaluate_once(frame, {"id": "id", "x": "x"}, None, 0)) as rows:
        sample = rows.sample(4)
        shards, _ = written_shards(rows.partitions(1, 1, 1))
    assert shards["train", 0].take(range(4)) == sample
    innermost = sample["x"].field("inner").values.items.values
    assert innermost.buffers()[1].size >= 4


def test_a_transform_reads_nested_columns_with_no_elements(spark):
    names = [f"x{place}" for place in range(len(EMPTY_INSIDE))]
    values = [f"cast({each} as {NESTED})" for each in EMPTY_INSIDE]
    frame = spark.range(4, numPartitions=1).selectExpr(*values).toDF(*names)

    class Described(Echo):
        def predict(self, model, batch):
            return {"text": [str(row) for row in zip(*batch.values(), strict=True)]}

    found = TaskModel(task=Described(), inputCols=names).transform(frame).collect()
    assert [row.text for row in found] == ["(None, [], [[('a', [])]])"] * 4


def test_a_table_keeps_its_values(spark):
    rows = [(2**62 + 1, math.inf, True, 'é"\n'), (None, None, None, None), (0, 0.1, False, "")]
    frame = table_frame(spark, ["a.b", "x", "x", "text"], [*rows, (1, math.nan, True, "NaN")])
    *found, last = frame.collect()
    assert [kind for _, kind in frame.dtypes] == ["bigint", "double", "boolean", "string"]
    assert found == rows
    assert math.isnan(last[1])
    assert table_frame(spark, ["a"], []).collect() == []


@pytest.mark.parametrize("is_ansi", [True, False])
def test_a_value_that_does_not_fit_becomes_null_in_either_mode(spark, is_ansi):
    session = spark.newSession()
    session.conf.set("spark.sql.ansi.enabled", is_ansi)
    # An ordinary cast would fail on the second, or else make it 8.
    frame = session.range(2).select(F.struct((F.col("id") * 2**32 + 8).alias("a.b`")).alias("s t"))
    field = require_column(frame.schema, "s t.a.b`")
    assert [row[0] for row in frame.select(field.try_cast("int")).collect()] == [8, None]


@pytest.mark.spark
@pytest.mark.skipif(not IS_SPARK_3, reason="this Spark has pyspark.ml over Connect")
def test_connect_is_refused_on_spark_3():
    pytest.importorskip("grpc_status", reason="needs the packages of pyspark[connect]")
    from pyspark.sql.connect.session import SparkSession

    # Nothing is sent, so no server needs to answer.
    with socket.create_server(("127.0.0.1", 0)) as server:
        session = SparkSession(f"sc://127.0.0.1:{server.getsockname()[1]}")
        frame = session.range(3)
        model = TaskModel(task=Linear(), inputCols=["id"])
        assert "from Spark 4.0 on" in refusal(model.transform, frame)
        assert "from Spark 4.0 on" in refusal(TorchEstimator(inputCols=["id"]).fit, frame)
        session.client.close()
