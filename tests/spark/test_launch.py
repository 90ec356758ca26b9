"""sparkdl.launch in local mode. tests/launcher has what needs no Spark."""

import datetime
import decimal
import os
import signal
import struct
import time
from contextlib import closing
from pathlib import Path

import pytest
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.sql import types as T

import sparkdl
from sparkdl.spark.compat import IS_SPARK_3
from sparkdl.spark.evaluated import evaluate_once
from tests.support import refusal


def read_rows(trim=False):
    return sparkdl.context().rows(trim=trim).to_pylist()


def test_each_row_goes_to_one_rank_and_again_to_that_rank_after_a_restart(spark, capsys):
    def read_twice():
        context = sparkdl.context()
        earlier = Path(context.checkpointDir, str(context.rank))
        ids = context.rows()["id"].to_pylist()
        if not context.restarts:
            earlier.write_text(str(ids))
            Path(f"saved{context.rank}").touch()
            while len(list(Path().glob("saved*"))) < context.worldSize:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return ids, earlier.read_text() == str(ids), context.rows(trim=True)["id"].to_pylist()

    skewed = spark.range(0, 200, 1, 7).where("id < 103").join(spark.range(500), "id")
    results = sparkdl.launch(spark, read_twice, data=skewed, clusterSize=2, devices=2)
    shards, are_same, trimmed = zip(*results, strict=True)
    assert sorted(each for shard in shards for each in shard) == list(range(103))
    assert [len(shard) for shard in shards] == [26, 26, 26, 25]
    assert list(trimmed) == [shard[:25] for shard in shards]
    assert all(are_same)
    assert "103, or 25 for each rank and one more for 3" in capsys.readouterr().err


def test_large_rows_come_in_the_order_of_a_fit(spark):
    """A fit leaves such rows where they have arrived, which a table cannot do."""
    frame = spark.range(0, 40, 1, 3).selectExpr("repeat(string(id), 5000) text")
    with closing(evaluate_once(frame, {"text": "text"}, None, 0)) as rows:
        expected = rows.sample(40).to_pylist()
    assert sparkdl.launch(spark, read_rows, data=frame) == [expected]


def test_columns_of_any_type_keep_their_names_and_values(spark):
    values = {
        "a.b": "é",
        "A.b": b"\0",
        "day": datetime.date(2020, 2, 29),
        "price": decimal.Decimal("1.25"),
        "ragged": [[1, None], []],
        "pause": datetime.timedelta(seconds=3),
    }
    models = {"vector": Vectors.sparse(2, {1: 0.1}), "matrix": Matrices.dense(1, 1, [0.1])}
    row = (*values.values(), *models.values())
    frame = spark.createDataFrame([row, (None,) * len(row)], [*values, *models])
    further = {
        "map('k', struct(vector))": [("k", {"vector": [0, 0.1]})],
        "null": None,
        "timestamp'2020-01-01 00:00:00Z'": datetime.datetime(
            2020, 1, 1, tzinfo=datetime.timezone.utc
        ),
        "interval '1-2' year to month": "INTERVAL '1-2' YEAR TO MONTH",
    }
    # PySpark 3.5 has no type for calendar intervals, and none for variants.
    if not IS_SPARK_3:
        further["make_interval(1)"] = "1 years"
        further["""array(parse_json('{"a": [1]}'))"""] = ['{"a":[1]}']
    frame = frame.selectExpr("*", *(f"{each} as c{at}" for at, each in enumerate(further)))
    shards = sparkdl.launch(spark, read_rows, data=frame, clusterSize=3)
    assert shards[2] == []
    full, empty = sorted(shards[0] + shards[1], key=lambda each: each["day"] is None)
    assert full.pop("matrix")["values"] == [0.1]
    expected = {f"c{at}": each for at, each in enumerate(further.values())}
    assert full == values | {"vector": [0, 0.1]} | expected
    assert [empty[name] for name in (*values, *models)] == [None] * len(row)


@pytest.mark.skipif(not hasattr(T, "GeometryType"), reason="this Spark has no geometries")
def test_a_geometry_and_a_geography_come_as_wkb(spark):
    point = struct.pack("<BIdd", 1, 1, 1.0, 2.0)
    frame = spark.createDataFrame([(point,)], ["wkb"])
    frame = frame.selectExpr("st_geomfromwkb(wkb) as flat", "array(st_geogfromwkb(wkb)) as round")
    assert sparkdl.launch(spark, read_rows, data=frame) == [[{"flat": point, "round": [point]}]]


def test_checkpoints_on_another_file_system_start_the_next_launch(spark, tmp_path):
    def count():
        folder = Path(sparkdl.context().checkpointDir)
        found = sorted(str(each.relative_to(folder)) for each in folder.rglob("*"))
        number = int((folder / "last").read_text()) if found else 0
        (folder / "last").write_text(str(number + 1))
        (folder / f"step {number + 1}").mkdir()
        (folder / f"step {number + 1}" / "w").write_text("w")
        (folder / f"step {number}" / "w").unlink(missing_ok=True)
        return found

    place = f"viewfs://test/d/{tmp_path.name}"
    seen = [sparkdl.launch(spark, count, checkpointDir=place)[0] for _ in range(3)]
    assert seen == [[], ["last", "step 1", "step 1/w"], ["last", "step 2", "step 2/w"]]


def test_checkpoints_on_another_file_system_keep_their_times(spark, tmp_path):
    place = f"viewfs://test/d/{tmp_path.name}"
    sparkdl.launch(spark, ["sh", "-c", 'echo > "$SPARKDL_CHECKPOINT_DIR/w"'], checkpointDir=place)
    uploaded_by = time.time()
    (changed_at,) = sparkdl.launch(
        spark, lambda: os.path.getmtime(f"{sparkdl.context().checkpointDir}/w"), checkpointDir=place
    )
    assert uploaded_by - 60 < changed_at <= uploaded_by


@pytest.mark.parametrize(
    ("make_data", "words"),
    [
        (lambda spark: [1, 2], "must be a Spark DataFrame, not a list"),
        (lambda spark: spark.range(3).crossJoin(spark.range(3)), 'several columns called "id"'),
        (lambda spark: spark.range(0), "has no rows"),
    ],
)
def test_data_that_cannot_be_shared_is_refused(spark, make_data, words):
    assert words in refusal(sparkdl.launch, spark, read_rows, data=make_data(spark))


def test_the_session_comes_first(spark):
    assert "takes the SparkSession first" in refusal(sparkdl.launch, read_rows, [True])
