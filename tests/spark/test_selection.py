import datetime
import pickle

import pytest
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.sql import Row
from pyspark.sql import functions as F

from sparkdl.data.collate import default_collate
from sparkdl.spark.compat import IS_SPARK_3, to_arrow
from sparkdl.spark.selection import select_columns
from tests.support import refusal


def selected(frame, columns):
    selection = select_columns(frame, columns)
    (batch,) = to_arrow(frame.select(*selection.expressions)).combine_chunks().to_batches()
    return pickle.loads(pickle.dumps(selection.restore))(batch)


def test_awkward_names_reach_the_right_keys(spark):
    nested = F.struct(F.lit(6).alias("x"), F.lit(7).alias("X"))
    names = ["a.b", "with space", "ti`ck", "é (x)", "é (X)", "s"]
    frame = spark.range(1).select(*map(F.lit, range(1, 6)), nested).toDF(*names)
    columns = {name: name for name in [*names, "s.X", "WITH SPACE"]} | {"sum": F.lit(4) + 4}
    (row,) = selected(frame, columns).to_pylist()
    assert list(row) == list(columns)
    assert list(row.values()) == [1, 2, 3, 4, 5, {"x": 6, "X": 7}, 7, 2, 8]


def test_vectors_are_dense_and_unmasked_at_any_depth(spark):
    sparse = Vectors.sparse(3, {1: 5.0})
    dense = Vectors.dense(1, 2, 3)
    matrix = Matrices.dense(1, 1, [4])
    rows = [
        (sparse, [dense, sparse], Row(inner=dense), {"k": sparse}, [1.0], matrix),
        (dense, [], Row(inner=sparse), {}, [1.0, 2.0], matrix),
        (None, None, None, None, None, None),
    ]
    frame = spark.createDataFrame(rows, ["v", "many", "s", "m", "array", "matrix"])
    found = selected(frame, {name: name for name in frame.columns})
    assert set(found.to_pylist()[2].values()) == {None}
    assert found["matrix"][0]["values"].as_py() == [4]
    batch = default_collate(found.drop_columns("matrix").slice(0, 2))
    assert list(batch) == ["v", "many", "many_mask", "s", "m", "m_mask", "array", "array_mask"]
    assert batch["v"].tolist() == [[0, 5, 0], [1, 2, 3]]
    assert batch["many_mask"].tolist() == [[True, True], [False, False]]
    assert list(batch["s"]) == ["inner"]
    assert batch["s"]["inner"].tolist() == [[1, 2, 3], [0, 5, 0]]
    assert batch["m"]["value"].tolist() == [[[0, 5, 0]], [[0, 0, 0]]]


def test_types_survive(spark):
    frame = spark.sql(
        "select 9007199254740993 id, 1.25 price, date'1970-01-03' day, timestamp_seconds(2) at, "
        "array(named_struct('a', 1Y)) items, x'00ff' raw, null nothing"
    )
    (row,) = selected(frame, {name: name for name in frame.columns}).to_pylist()
    assert row == {
        "id": 2**53 + 1,
        "price": 1.25,
        "day": datetime.date(1970, 1, 3),
        "at": datetime.datetime.fromtimestamp(2, datetime.timezone.utc),
        "items": [{"a": 1}],
        "raw": b"\0\xff",
        "nothing": None,
    }


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select 1 y", 'no column "x"'),
        ("select 1 x, 2 x", 'several columns called "x"'),
        ("select named_struct('a', 1, 'a', 2) x", 'several fields called "a"'),
        pytest.param(
            "select array(parse_json('1')) x",
            '"x" has the type variant',
            marks=pytest.mark.skipif(IS_SPARK_3, reason="variants came with Spark 4.0"),
        ),
        ("select interval 1 year x", '"x" has the type interval year'),
    ],
)
def test_a_column_that_cannot_be_sent_is_refused(spark, query, message):
    assert message in refusal(select_columns, spark.sql(query), {"key": "x"})
