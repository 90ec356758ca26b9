from decimal import Decimal

import pyarrow as pa
import pytest

from sparkdl.errors import BadRecord
from sparkdl.models.modules.columns import TensorColumn, usual_shape

BIG = 10**12 + 1


def read(values, shape=(), dtype="float32"):
    return TensorColumn("c", shape, shape, dtype).read(pa.record_batch({"c": values})).tolist()


def test_values_arrive_unchanged():
    assert read([BIG, -BIG], dtype="int64") == [BIG, -BIG]
    assert read([float(BIG)], dtype="int64") == read([Decimal(BIG)], dtype="int64") == [BIG]
    assert read([2**24, 2**40, -3]) == [2**24, 2**40, -3]
    assert read([Decimal("0.5")]) == [0.5]
    assert read([True, False]) == [1, 0]
    assert read([[[1, 2], [3, 4]]], (2, 2)) == read([[1, 2, 3, 4]], (2, 2)) == [[[1, 2], [3, 4]]]
    assert read(pa.array([[9], [1, 2], [3, 4], None]).slice(1, 2), (2,)) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("values", "shape", "dtype", "expected"),
    [
        ([1, 2**24 + 1], (), "float32", "16777217, which would be rounded"),
        ([2**63 - 1], (), "float32", "which would be rounded"),
        ([Decimal(BIG)], (), "float32", "which would be rounded"),
        ([Decimal(10**30)], (), "int64", "too large for int64"),
        ([1.5], (), "int64", "1.5, where a whole number is needed"),
        ([2], (), "bool", "true or false"),
        ([1e300], (), "float32", "too large for float32"),
        ([float("nan")], (), "float32", "NaN"),
        ([1.0, None], (), "float32", "a null"),
        ([[1.0, None]], (2,), "float32", "a null"),
        ([[1.0, 2.0], None], (2,), "float32", "a null"),
        ([[1], [2, 3, 4]], (2,), "float32", "length 1 where 2 is expected.*TaskEstimator"),
        ([[[1, 2, 3], [4]]], (2, 2), "float32", "length 3 where 2 is expected"),
        ([[[1, 2], [3, 4], [5, 6]]], (2, 3), "float32", "length 3 where 2 is expected"),
        ([[[1], [2]]], (2,), "float32", "arrays nested 2 deep"),
        ([1], (2,), "float32", "one number in each row"),
    ],
)
def test_a_value_that_would_change_is_a_bad_row(values, shape, dtype, expected):
    with pytest.raises(BadRecord, match=f'the column "c" has .*{expected}'):
        read(values, shape, dtype)


def test_the_shape_is_the_commonest_and_not_the_first():
    assert usual_shape(pa.array([[1], None, [], [], [], [1, 2], [3, 4]])) == (2,)
    assert usual_shape(pa.array([None, 1.0])) == ()
    assert usual_shape(pa.array([None, []], pa.list_(pa.int32()))) is None
