"""The Arrow types in which rows reach a collate, that of an ML vector among them."""

from dataclasses import dataclass

import pyarrow as pa

_VECTOR_MARK = b"sparkdl.vector"
#: A dense ML vector. Its length is not in Spark's schema, so it is a list with a mark.
VECTOR = pa.list_(pa.field("element", pa.float32(), metadata={_VECTOR_MARK: b"dense"}))


@dataclass(frozen=True)
class RowRestorer:
    """Gives the columns that Spark has sent, in order, the names and types that a collate sees."""

    schema: pa.Schema

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(batch.columns, self.schema, strict=True)
        columns = [with_whole_offsets(column).cast(field.type) for column, field in pairs]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def with_whole_offsets(array: pa.Array) -> pa.Array:
    """The same values, with an offsets buffer in every nested array that has no elements.

    Older versions of Spark send such a buffer empty. pyarrow reads its first offset all the same,
    as in `nbytes`, which can crash the process.
    """
    kind = array.type
    if not len(array):
        return pa.array([], kind)
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = [with_whole_offsets(array.field(place)) for place in range(kind.num_fields)]
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=mask)
    if pa.types.is_list(kind) or pa.types.is_map(kind):
        own_buffers = array.buffers()[: kind.num_buffers]
        elements = with_whole_offsets(array.values)
        return pa.Array.from_buffers(
            kind, len(array), own_buffers, offset=array.offset, children=[elements]
        )
    return array


def is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) and _VECTOR_MARK in (kind.value_field.metadata or {})


def is_variable_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType)


def is_text_or_bytes(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_string(kind)
        or pa.types.is_large_string(kind)
        or pa.types.is_string_view(kind)
        or pa.types.is_binary(kind)
        or pa.types.is_large_binary(kind)
        or pa.types.is_binary_view(kind)
        or pa.types.is_fixed_size_binary(kind)
    )


def without_views(kind: pa.DataType) -> pa.DataType:
    """The same type with large strings and bytes for views of them, which Arrow cannot `take`."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([field_without_views(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(field_without_views(kind.key_field), field_without_views(kind.item_field))
    if pa.types.is_list(kind):
        return pa.list_(field_without_views(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(field_without_views(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(field_without_views(kind.value_field), kind.list_size)
    return kind


def field_without_views(field: pa.Field) -> pa.Field:
    return field.with_type(without_views(field.type))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
