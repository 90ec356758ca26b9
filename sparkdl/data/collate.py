"""Turns rows into a dict of tensors, by their Arrow types."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkdl.arrays import Array
from sparkdl.data.arrow_types import (
    empty_batch,
    is_text_or_bytes,
    is_variable_list,
    is_vector,
    without_views,
)
from sparkdl.data.padding import padded_length
from sparkdl.errors import BadRecord, SparkdlError

_LARGEST_INT64 = np.iinfo(np.int64).max


def default_collate(rows: pa.RecordBatch) -> dict[str, Any]:
    """A dict by column name. Each tensor is a writable copy, with the rows as its first axis.

    - Whole numbers are int64, other numbers float32, and booleans bool.
    - ML vectors, fixed-size lists and fixed-shape tensors are stacked.
    - An array is padded with zeros to the batch's longest, at every depth. Beside it is the bool
      `NAME_mask`, which has its axes down to the innermost padded one.
    - Strings and bytes stay lists, and arrays of them lists of lists, with no padding or mask.
    - A struct is a dict, and an array of structs is a dict of arrays. A map is an array of structs
      with the fields "key" and "value".
    - Dates are int64 days since 1970. Timestamps, times and durations are int64 microseconds.

    A null at any depth is a BadRecord, and so is a number that its tensor cannot hold.
    """
    return _collate_fields(rows.schema, rows.columns, prefix="", nesting=_Nesting(len(rows)))


def check_collatable(schema: pa.Schema) -> None:
    """Refuse a type that `default_collate` cannot take, or names that would collide."""
    default_collate(empty_batch(schema))


@dataclass(frozen=True)
class _Axis:
    """One level of lists."""

    size: int
    #: The length of each list at this level, or None if the type makes them all `size`.
    lengths: Array | None = None


@dataclass(frozen=True)
class _Nesting:
    """The lists that enclose some values, from the outermost in."""

    rows: int
    axes: tuple[_Axis, ...] = ()

    def inside(self, axis: _Axis) -> "_Nesting":
        return _Nesting(self.rows, (*self.axes, axis))

    def arrange(self, values: Array) -> Array:
        """Put values that lie end to end into an array with an axis for each level."""
        for level in reversed(range(len(self.axes))):
            axis = self.axes[level]
            shape = (self._count_lists(level), axis.size, *values.shape[1:])
            if axis.lengths is None or len(values) == shape[0] * axis.size:
                values = values.reshape(shape)
            else:
                padded = np.zeros(shape, values.dtype)
                padded[np.arange(axis.size) < axis.lengths[:, None]] = values
                values = padded
        return values

    def group(self, values: list[Any]) -> list[Any]:
        """Put values that lie end to end into lists of lists."""
        for level in reversed(range(len(self.axes))):
            axis = self.axes[level]
            lengths = axis.lengths
            if lengths is None:
                lengths = np.full(self._count_lists(level), axis.size)
            edges = [0, *lengths.cumsum().tolist()]
            values = [values[start:stop] for start, stop in pairwise(edges)]
        return values

    def mask(self, outer: "_Nesting") -> Array | None:
        """True where there is a value. It is None if no level inside `outer` is padded."""
        for level in reversed(range(len(outer.axes), len(self.axes))):
            axis = self.axes[level]
            if axis.lengths is not None:
                present = np.arange(axis.size) < axis.lengths[:, None]
                return _Nesting(self.rows, self.axes[:level]).arrange(present)
        return None

    def _count_lists(self, level: int) -> int:
        count = self.rows
        for axis in self.axes[:level]:
            count = count * axis.size if axis.lengths is None else int(axis.lengths.sum())
        return count


def _collate_fields(
    fields: Iterable[pa.Field], arrays: Iterable[pa.Array], prefix: str, nesting: _Nesting
) -> dict[str, Any]:
    names = [field.name for field in fields]
    batch: dict[str, Any] = {}
    for name, array in zip(names, arrays, strict=True):
        column = prefix + name
        if name in batch:
            raise SparkdlError(f'two columns are called "{column}". Rename one of them.')
        values, inner = _flatten(array, column, nesting)
        if is_text_or_bytes(values.type):
            batch[name] = inner.group(values.to_pylist())
            continue
        if pa.types.is_struct(values.type):
            batch[name] = _collate_fields(values.type, values.flatten(), f"{column}.", inner)
        else:
            batch[name] = torch.from_numpy(inner.arrange(_numbers(values, column)))
        mask = inner.mask(nesting)
        if mask is None:
            continue
        if f"{name}_mask" in names:
            raise SparkdlError(
                f'the array "{column}" gets a mask called "{column}_mask", but a column has that '
                "name already. Rename that column."
            )
        batch[f"{name}_mask"] = torch.from_numpy(mask)
    return batch


def _flatten(array: pa.Array, column: str, nesting: _Nesting) -> tuple[pa.Array, _Nesting]:
    """The values inside all of the array's levels of lists, and those levels."""
    kind = array.type
    if array.null_count:
        raise BadRecord(f'the column "{column}" has a null. Fill it in, or drop such rows.')
    if isinstance(kind, pa.DictionaryType):
        return _flatten(array.cast(without_views(kind)).dictionary_decode(), column, nesting)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _flatten_tensors(array, column, nesting)
    if isinstance(kind, pa.BaseExtensionType):
        return _flatten(array.storage, column, nesting)
    if isinstance(kind, pa.MapType):
        entry = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
        return _flatten(array.view(pa.list_(entry)), column, nesting)
    if isinstance(kind, pa.FixedSizeListType):
        return _flatten(array.flatten(), column, nesting.inside(_Axis(kind.list_size)))
    if not is_variable_list(kind):
        return array, nesting
    lengths = pc.list_value_length(array).to_numpy()
    longest = int(lengths.max(initial=0))
    if not is_vector(kind):
        # Arrays of one length get no padding on any device, so their model may not expect any.
        size = padded_length(longest) if (lengths != longest).any() else longest
        return _flatten(array.flatten(), column, nesting.inside(_Axis(size, lengths)))
    if (lengths != longest).any():
        raise BadRecord(
            f'the column "{column}" has vectors of {lengths.min():,} and of {longest:,} numbers. '
            "Give them all one size, or make them arrays, which are padded."
        )
    return _flatten(array.flatten(), column, nesting.inside(_Axis(longest)))


def _flatten_tensors(array: pa.Array, column: str, nesting: _Nesting) -> tuple[pa.Array, _Nesting]:
    kind = array.type
    values = array.storage.flatten()
    shape = kind.shape
    if kind.permutation:
        # The type's shape is the one in memory, and its permutation gives the axes to show.
        places = np.arange(len(values)).reshape(len(array), *shape)
        places = places.transpose(0, *(axis + 1 for axis in kind.permutation))
        values = values.take(places.ravel())
        shape = places.shape[1:]
    for size in shape:
        nesting = nesting.inside(_Axis(size))
    return _flatten(values, column, nesting)


def _numbers(values: pa.Array, column: str) -> Array:
    """A copy of the values, as int64, float32 or bool."""
    kind = values.type
    if pa.types.is_floating(kind):
        return _as_float32(values.to_numpy(), column)
    if pa.types.is_integer(kind):
        return _as_int64(values.to_numpy(), column)
    if pa.types.is_boolean(kind):
        return np.array(values.to_numpy(zero_copy_only=False))
    if pa.types.is_decimal(kind) and kind.scale <= 0:
        return _whole_decimals(values, column)
    if pa.types.is_decimal(kind):
        return _as_float32(values.cast(pa.float64()).to_numpy(), column)
    if pa.types.is_date(kind):
        return np.array(values.to_numpy(zero_copy_only=False), "datetime64[D]").view(np.int64)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time(kind):
        counts = values.view(pa.int32() if kind.bit_width == 32 else pa.int64()).to_numpy()
        times = np.array(counts, f"timedelta64[{kind.unit}]")
        return times.astype("timedelta64[us]").view(np.int64)
    raise SparkdlError(
        f'the column "{column}" has the type {kind}, which cannot become a tensor. Cast it to a '
        "number or a string, or give the task a collate of its own."
    )


def _whole_decimals(values: pa.Array, column: str) -> Array:
    """Databases give ids such a type."""
    try:
        return np.array(values.cast(pa.int64()))
    except pa.ArrowInvalid:
        raise BadRecord(
            f'the column "{column}" has a whole number that is too large for int64. Hash it, or '
            "cast it to a double."
        ) from None


def _as_float32(numbers: Array, column: str) -> Array:
    try:
        with np.errstate(all="ignore", over="raise"):
            return numbers.astype(np.float32)
    except FloatingPointError:
        largest = max(numbers[np.isfinite(numbers)], key=abs)
        raise BadRecord(
            f'the column "{column}" has {largest:g}, which is too large for float32. Scale it down.'
        ) from None


def _as_int64(numbers: Array, column: str) -> Array:
    if numbers.dtype == np.uint64 and int(numbers.max(initial=0)) > _LARGEST_INT64:
        raise BadRecord(
            f'the column "{column}" has {numbers.max()}, which is too large for int64. Give its '
            "values smaller numbers."
        )
    return numbers.astype(np.int64)
