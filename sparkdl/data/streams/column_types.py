"""The types in which streamed columns are kept, whichever tool has written each file."""

from collections.abc import Callable

import pyarrow as pa


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without what only says how values are stored.

    That is dictionaries, views of text, wide offsets, the names of elements and "not null".
    """
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    return with_inner_types(kind, plain_type)


def with_inner_types(
    kind: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    """Converts the types of a struct's fields, a list's elements or a map's keys and values."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, convert(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(convert(kind.key_type), convert(kind.item_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(pa.field("element", convert(kind.value_type)), kind.list_size)
    # Views of lists stay as they are, since pyarrow's cast makes invalid lists of them.
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(pa.field("element", convert(kind.value_type)))
    return kind


def plain_array(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`kind` is the `plain_type` of the array's type, unless the array has only nulls."""
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    return array.cast(kind)
