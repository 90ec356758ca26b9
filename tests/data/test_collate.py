import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparkdl.data.arrow_types import VECTOR
from sparkdl.data.collate import check_collatable, default_collate
from sparkdl.errors import BadRecord, SparkdlError

ITEM = pa.struct({"id": pa.int32(), "name": pa.string(), "tags": pa.list_(pa.int8())})
MOMENT = datetime.datetime(1970, 1, 1, 0, 0, 2)


def collate(array):
    """Collates a slice, whose buffers begin with rows that must not show."""
    doubled = pa.concat_arrays([array, array])
    return default_collate(pa.record_batch({"x": doubled}).slice(len(array)))


@pytest.mark.parametrize(
    ("kind", "values", "dtype", "expected"),
    [
        (pa.int8(), [1, -2], torch.int64, [1, -2]),
        (pa.int64(), [2**62 + 1], torch.int64, [2**62 + 1]),
        (pa.uint64(), [2**63 - 1], torch.int64, [2**63 - 1]),
        (pa.float32(), [0.5], torch.float32, [0.5]),
        (pa.float64(), [0.5, np.inf, 1e-300], torch.float32, [0.5, np.inf, 0]),
        (pa.decimal128(20, 0), [Decimal(2**53 + 1)], torch.int64, [2**53 + 1]),
        (pa.decimal128(6, 2), [Decimal("1.25")], torch.float32, [1.25]),
        (pa.bool_(), [True, False], torch.bool, [True, False]),
        (pa.date32(), [datetime.date(1970, 1, 3)], torch.int64, [2]),
        (pa.date64(), [datetime.date(1969, 12, 31)], torch.int64, [-1]),
        (pa.timestamp("s"), [MOMENT], torch.int64, [2_000_000]),
        (pa.timestamp("ns", "Asia/Tokyo"), [2_000_000_000], torch.int64, [2_000_000]),
        (pa.time32("ms"), [MOMENT.time()], torch.int64, [2_000_000]),
        (pa.duration("us"), [datetime.timedelta(seconds=1)], torch.int64, [1_000_000]),
        (pa.dictionary(pa.int8(), pa.int32()), [7, 9, 7], torch.int64, [7, 9, 7]),
        (pa.list_(pa.int32(), 2), [[1, 2], [3, 4]], torch.int64, [[1, 2], [3, 4]]),
        (VECTOR, [[1, 2], [3, 4]], torch.float32, [[1, 2], [3, 4]]),
    ],
)
def test_a_type_decides_its_tensor(kind, values, dtype, expected):
    array = pa.array(values, kind)
    batch = collate(array)
    assert list(batch) == ["x"]
    assert batch["x"].dtype == dtype
    assert batch["x"].tolist() == expected
    check_collatable(pa.schema({"x": kind}))

    rows = pa.record_batch({"x": array})
    default_collate(rows)["x"].zero_()
    assert default_collate(rows)["x"].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.string(), ["a", ""]),
        (pa.large_string(), ["a"]),
        (pa.string_view(), ["a" * 20]),
        (pa.binary_view(), [b"a"]),
        (pa.binary(2), [b"ab"]),
        (pa.dictionary(pa.int32(), pa.string()), ["a", "b", "a"]),
        (pa.list_(pa.list_(pa.string())), [[["a"], []], [], [["b", "c"]]]),
        (pa.list_(pa.binary(), 2), [[b"a", b"b"], [b"c", b"d"]]),
    ],
)
def test_strings_and_bytes_stay_lists(kind, values):
    assert collate(pa.array(values, kind)) == {"x": values}


@given(
    rows=st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=3), max_size=4),
    list_of=st.sampled_from([pa.list_, pa.large_list, pa.list_view, pa.large_list_view]),
)
def test_arrays_are_padded_at_every_depth(rows, list_of):
    batch = collate(pa.array(rows, list_of(list_of(pa.int16()))))
    outer = max(map(len, rows), default=0)
    inner = max((len(part) for row in rows for part in row), default=0)
    expected = torch.zeros(len(rows), outer, inner, dtype=torch.int64)
    for i, row in enumerate(rows):
        for j, part in enumerate(row):
            expected[i, j, : len(part)] = torch.tensor(part)
    torch.testing.assert_close(batch, {"x": expected, "x_mask": expected > 0})


def test_a_dictionary_of_string_views_is_decoded():
    words = pa.DictionaryArray.from_arrays([1, 0, 1], pa.array(["a", "b"], pa.string_view()))
    assert default_collate(pa.record_batch({"x": words})) == {"x": ["b", "a", "b"]}


def test_a_mask_ends_at_the_innermost_padded_axis():
    batch = collate(pa.array([[[1, 2]], []], pa.list_(VECTOR)))
    assert batch["x"].tolist() == [[[1, 2]], [[0, 0]]]
    assert batch["x_mask"].tolist() == [[True], [False]]
    batch = collate(pa.array([[[1], []]], pa.list_(pa.list_(pa.int8()), 2)))
    assert batch["x_mask"].tolist() == [[[True], [False]]]


def test_structs_and_maps_become_dicts():
    first = {"id": 1, "name": "a", "tags": [5, 6]}
    second = {"id": 2, "name": "b", "tags": []}
    assert list(collate(pa.array([first], ITEM))["x"]) == ["id", "name", "tags", "tags_mask"]

    batch = collate(pa.array([[first, second], [second]], pa.list_(ITEM)))
    assert batch["x_mask"].tolist() == [[True, True], [True, False]]
    assert batch["x"]["id"].tolist() == [[1, 2], [2, 0]]
    assert batch["x"]["name"] == [["a", "b"], ["b"]]
    assert batch["x"]["tags"].tolist() == [[[5, 6], [0, 0]], [[0, 0], [0, 0]]]
    assert torch.equal(batch["x"]["tags_mask"], batch["x"]["tags"] > 0)

    batch = collate(pa.array([{"a": 1, "b": 2}, {"c": 3}], pa.map_(pa.string(), pa.int8())))
    assert batch["x"]["key"] == [["a", "b"], ["c"]]
    assert batch["x"]["value"].tolist() == [[1, 2], [3, 0]]
    assert batch["x_mask"].tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_fixed_shape_tensors_keep_their_shape(axes):
    values = np.arange(48.0).reshape(2, 2, 3, 4)
    permutation = [axis - 1 for axis in axes[1:]]
    kind = pa.fixed_shape_tensor(pa.float64(), (2, 3, 4), permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    batch = collate(pa.ExtensionArray.from_storage(kind, storage))
    torch.testing.assert_close(batch, {"x": torch.tensor(values.transpose(axes)).float()})
    check_collatable(pa.schema({"x": kind}))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (pa.array([1.0, None]), '"x" has a null'),
        (pa.array(["a", None]), '"x" has a null'),
        (pa.array([[1], None]), '"x" has a null'),
        (pa.array([[[1, None]]]), '"x" has a null'),
        (pa.array([[{"id": None, "name": "", "tags": []}]], pa.list_(ITEM)), '"x.id" has a null'),
        (pa.DictionaryArray.from_arrays([1], ["a", None]), '"x" has a null'),
        (pa.array([np.inf, -1e39]), r'"x" has -1e\+39, which is too large for float32'),
        (pa.array([2**63], pa.uint64()), "too large for int64"),
        (pa.array([[1], [1, 2]], VECTOR), '"x" has vectors of 1 and of 2 numbers'),
    ],
)
def test_a_bad_value_names_its_column(array, message):
    with pytest.raises(BadRecord, match=message):
        default_collate(pa.record_batch({"x": array}))


def test_a_null_outside_a_slice_is_harmless():
    rows = pa.record_batch({"x": [[None], [1]], "y": [{"a": None}, {"a": 2}]})
    batch = default_collate(rows.slice(1))
    assert batch["x"].tolist() == [[1]]
    assert batch["y"]["a"].tolist() == [2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([("x", pa.list_(pa.int8())), ("x_mask", pa.bool_())], 'a mask called "x_mask"'),
        ([("x", pa.int8()), ("x", pa.int8())], 'two columns are called "x"'),
        ([("x", pa.struct({"y": pa.month_day_nano_interval()}))], '"x.y" has the type month_day'),
        ([("x", pa.null())], '"x" has the type null'),
    ],
)
def test_a_schema_is_refused_before_any_row(fields, message):
    with pytest.raises(SparkdlError, match=message) as caught:
        check_collatable(pa.schema(fields))
    assert not isinstance(caught.value, BadRecord)
