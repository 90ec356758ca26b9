"""Turns what a task's `predict` returns into Arrow columns, with their types and nesting."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, format_count, format_names

#: Spark has neither half precision nor unsigned numbers.
_WIDER_TYPES = {
    "float16": np.float32,
    "uint8": np.int16,
    "uint16": np.int32,
    "uint32": np.int64,
}
#: The Python and NumPy types of each kind of value. The first that matches counts.
_KINDS: dict[str, Any] = {
    "booleans": (bool, np.bool_),
    "numbers": (int, float, np.integer, np.floating),
    "strings": str,
    "bytes": (bytes, bytearray),
    "lists": (list, tuple, np.ndarray),
    "dicts": Mapping,
}
_SPARK_NAMES = {
    pa.bool_(): "boolean",
    pa.int8(): "tinyint",
    pa.int16(): "smallint",
    pa.int32(): "int",
    pa.int64(): "bigint",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "binary",
    pa.null(): "void",
}


def to_columns(result: object, count: int, method: str) -> pa.RecordBatch:
    """`result` is what `method`, such as "Ranker.predict", returned for `count` rows."""
    if not isinstance(result, Mapping) or not result:
        found = "an empty dict" if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise SparkdlError(
            f"{method} returned {found}, but must return a dict of output columns, such as "
            '{"score": scores}.'
        )
    columns = {}
    for name, values in result.items():
        if not isinstance(name, str) or not name:
            raise SparkdlError(f"{method} returned an output called {name!r}. Give it a name.")
        try:
            columns[name] = _column(values, count)
        except (SparkdlError, pa.ArrowException, OverflowError, UnicodeError) as error:
            cause = error if isinstance(error, SparkdlError) else f"does not fit a column: {error}"
            raise SparkdlError(f'the output "{name}" of {method} {cause}') from None
    return pa.record_batch(columns)


def conform(columns: pa.RecordBatch, schema: pa.Schema, method: str) -> pa.RecordBatch:
    """The columns with the types of `schema`. No value changes, and none is left out."""
    if set(columns.schema.names) != set(schema.names):
        raise SparkdlError(
            f"{method} returned the outputs {format_names(columns.schema.names)}, but "
            f"{format_names(schema.names)} were expected. Return the same outputs for every "
            "batch, or list the present ones in outputSchema."
        )
    arrays = []
    for field in schema:
        found = columns.column(field.name)
        try:
            arrays.append(_cast_exactly(found, field.type))
        except _Mismatch:
            raise SparkdlError(
                f'the output "{field.name}" of {method} is {describe_type(found.type)} in one '
                f"batch, which its column of {describe_type(field.type)} cannot hold unchanged. "
                "Return one type for all rows, or state a wider type in outputSchema."
            ) from None
    return pa.record_batch(arrays, names=schema.names)


def merge_types(first: pa.Schema, second: pa.Schema, method: str) -> pa.Schema:
    """Types that hold the outputs of two batches. One may tell what the other leaves open."""
    if set(first.names) != set(second.names):
        raise SparkdlError(
            f"{method} returned the outputs {format_names(first.names)} for one batch, and "
            f"{format_names(second.names)} for another. Return the same for every batch."
        )
    fields = []
    for field in first:
        other = second.field(field.name)
        try:
            both = [pa.schema([field]), pa.schema([other])]
            fields += pa.unify_schemas(both, promote_options="permissive")
        except pa.ArrowException:
            raise SparkdlError(
                f'the output "{field.name}" of {method} is {describe_type(field.type)} in one '
                f"batch, and {describe_type(other.type)} in another. Return one type for all rows."
            ) from None
    return pa.schema(fields)


def is_complete(kind: pa.DataType) -> bool:
    """Whether it is made only of types that an output can have, with none left open.

    None and empty lists leave a type open.
    """
    if pa.types.is_list(kind):
        return is_complete(kind.value_type)
    if pa.types.is_struct(kind):
        return kind.num_fields > 0 and all(is_complete(field.type) for field in kind)
    return kind in _SPARK_NAMES and not pa.types.is_null(kind)


def describe_type(kind: pa.DataType) -> str:
    """The type as Spark's DDL writes it."""
    if pa.types.is_list(kind):
        return f"array<{describe_type(kind.value_type)}>"
    if pa.types.is_struct(kind):
        fields = (f"{field.name}: {describe_type(field.type)}" for field in kind)
        return f"struct<{', '.join(fields)}>"
    return _SPARK_NAMES.get(kind, str(kind))


def _column(values: Any, count: int) -> pa.Array:
    if isinstance(values, Mapping):
        names = _field_names([values])
        if not names:
            raise SparkdlError("is an empty dict. Give it one entry for each row.")
        return pa.StructArray.from_arrays([_column(values[name], count) for name in names], names)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _arrow_column(values, count)
    values = _on_host(values)
    expected = f"but needs one entry for each of the batch's {format_count(count, 'row')}."
    if isinstance(values, np.generic):
        raise SparkdlError(
            f"is a single value, {expected} Note that squeeze() also drops the axis of a batch of "
            "one row."
        )
    if not isinstance(values, list | tuple | np.ndarray):
        raise SparkdlError(f"is a {type(values).__name__}, {expected} Return a tensor or a list.")
    if len(values) != count:
        raise SparkdlError(f"has a length of {len(values):,}, {expected}")
    return _from_numpy(values) if isinstance(values, np.ndarray) else _from_entries(values)


def _arrow_column(values: Any, count: int) -> pa.Array:
    """A collate may pass on one of its columns as it came."""
    if isinstance(values, pa.Array) and is_complete(values.type) and len(values) == count:
        return values
    return _column(values.to_pylist(), count)


def _on_host(value: Any) -> Any:
    """A tensor as a NumPy array or, if it has no axes, as a NumPy scalar."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return list(value.unbind())
        tensor = value.detach().cpu().to_dense()
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.float()
        value = tensor.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value[()]
    return value


def _from_numpy(values: Array) -> pa.Array:
    """Each axis after the first becomes a level of lists."""
    flat = values.reshape(-1)
    if flat.dtype.kind in "OUST":
        array = _from_entries(flat.tolist())
    elif flat.dtype == np.uint64:
        array = pa.array(flat).cast(pa.int64())
    elif flat.dtype.kind in "bifu":
        array = pa.array(flat.astype(_WIDER_TYPES.get(flat.dtype.name, flat.dtype), copy=False))
    else:
        raise SparkdlError(f"has the type {flat.dtype}, which no column has. Convert it.")
    for axis in reversed(range(1, values.ndim)):
        lists = int(np.prod(values.shape[:axis]))
        array = _lists(array, np.full(lists, values.shape[axis]))
    return array


def _from_entries(entries: Sequence[Any]) -> pa.Array:
    """Arrow's own inference is not used, since it takes True for 1.0 and text for bytes."""
    types = set(map(type, entries))
    if any(issubclass(each, Tensor | np.ndarray) for each in types):
        entries = [_on_host(entry) for entry in entries]
        types = set(map(type, entries))
    types.discard(type(None))
    kinds = sorted({_kind_of(each) for each in types})
    if not kinds:
        return pa.nulls(len(entries))
    if len(kinds) > 1:
        raise SparkdlError(f"mixes {' and '.join(kinds)}. Return one type for all rows.")
    if kinds == ["lists"]:
        return _from_lists(entries)
    if kinds == ["dicts"]:
        return _from_dicts(entries)
    if kinds == ["numbers"] and any(issubclass(each, np.generic) for each in types):
        return _from_numpy_scalars(entries, is_uniform=len(types) == 1)
    return pa.array(entries)


def _kind_of(value_type: type) -> str:
    for kind, types in _KINDS.items():
        if issubclass(value_type, types):
            return kind
    raise SparkdlError(
        f"holds a {value_type.__name__}, which no column can. Return tensors, numbers, strings "
        "or bytes, or lists or dicts of those."
    )


def _from_numpy_scalars(entries: Sequence[Any], is_uniform: bool) -> pa.Array:
    if not is_uniform:
        return pa.array([each.item() if isinstance(each, np.generic) else each for each in entries])
    is_null = _is_null(entries)
    numbers = _from_numpy(np.array([each for each in entries if each is not None]))
    return numbers.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))


def _from_lists(entries: Sequence[Any]) -> pa.Array:
    present = [entry for entry in entries if entry is not None]
    all_arrays = all(isinstance(entry, np.ndarray) for entry in present)
    if all_arrays and len({(entry.dtype, entry.shape[1:]) for entry in present}) == 1:
        items = _from_numpy(np.concatenate(present))
    else:
        items = _from_entries([item for entry in present for item in entry])
    lengths = np.array([0 if entry is None else len(entry) for entry in entries])
    return _lists(items, lengths, pa.array(_is_null(entries)))


def _from_dicts(entries: Sequence[Any]) -> pa.Array:
    """A key that a dict lacks is null there."""
    names = _field_names(entry for entry in entries if entry is not None)
    if not names:
        return pa.array(entries, pa.struct([]))
    fields = [
        _from_entries([None if entry is None else entry.get(name) for entry in entries])
        for name in names
    ]
    return pa.StructArray.from_arrays(fields, names, mask=pa.array(_is_null(entries)))


def _field_names(dicts: Iterable[Mapping[Any, Any]]) -> list[str]:
    names = list({name: None for each in dicts for name in each})
    for name in names:
        if not isinstance(name, str):
            raise SparkdlError(f"has a dict with the key {name!r}. A field's name is a string.")
    return names


def _is_null(entries: Sequence[Any]) -> Array:
    return np.array([entry is None for entry in entries], bool)


def _lists(items: pa.Array, lengths: Array, is_null: pa.Array | None = None) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = np.cumsum(lengths)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=is_null)


class _Mismatch(Exception):
    """Some value cannot have the type that is asked for."""


def _cast_exactly(array: pa.Array, kind: pa.DataType) -> pa.Array:
    found = array.type
    if found == kind:
        return array
    if pa.types.is_null(found):
        return pa.nulls(len(array), kind)
    if pa.types.is_list(found) and pa.types.is_list(kind):
        items = _cast_exactly(array.flatten(), kind.value_type)
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return _lists(items, lengths, array.is_null())
    if pa.types.is_struct(found) and pa.types.is_struct(kind):
        return _cast_struct(array, kind)
    stays_whole = pa.types.is_integer(found) and pa.types.is_integer(kind)
    is_number = pa.types.is_integer(found) or pa.types.is_floating(found)
    if stays_whole or (is_number and pa.types.is_floating(kind)):
        cast = array.cast(kind, safe=False)
        is_same = pc.or_(pc.equal(cast.cast(found, safe=False), array), pc.is_nan(array))
        if pc.all(is_same, min_count=0).as_py():
            return cast
    raise _Mismatch


def _cast_struct(array: pa.Array, kind: pa.StructType) -> pa.Array:
    found = {field.name: values for field, values in zip(array.type, array.flatten(), strict=True)}
    names = [field.name for field in kind]
    if not set(found).issubset(names):
        raise _Mismatch
    missing = pa.nulls(len(array))
    fields = [_cast_exactly(found.get(field.name, missing), field.type) for field in kind]
    return pa.StructArray.from_arrays(fields, names, mask=array.is_null())
