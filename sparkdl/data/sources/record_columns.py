"""Turns rows of parquet files into the columns of a data layer, where there is no Spark to do it.

For the same rows, they are those that `select_records` of sparkdl/spark/columns.py gives.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.data.sources.columns import IMAGE_FIELDS
from sparkdl.data.streams.vectors import with_dense_vectors

#: A column's name, and those of the fields inside it down to the one that is meant.
FieldPath: TypeAlias = tuple[str, ...]

#: PNG, JPEG, GIF and WebP. JPEG's signature is short, so its last two bytes are checked too.
_IMAGE_FILE = r"(?s)^(\x89PNG\r\n\x1a\n|\xff\xd8\xff.*\xff\xd9$|GIF8[79]a|RIFF.{4}WEBP)"


@dataclass(frozen=True)
class NumberColumn:
    """A number, a text, or an array or a vector of numbers."""

    path: FieldPath

    def paths(self) -> Iterator[FieldPath]:
        yield self.path

    def values(self, rows: pa.RecordBatch) -> pa.Array:
        values = _flat(_field(rows, self.path))
        if pa.types.is_list(values.type):
            return values.cast(pa.list_(pa.float32()), safe=False)
        if pa.types.is_string(values.type):
            return values
        return values.cast(pa.float64(), safe=False)


@dataclass(frozen=True)
class ImageColumn:
    """Bytes, or an array of pixels."""

    path: FieldPath
    #: The channels, the height and the width of a row that does not give its own.
    sizes: Mapping[str, int]
    #: Whether such a row is an image file. With None, it is if it cannot be raw pixels.
    encoded: bool | None
    #: Where a row gives any of IMAGE_FIELDS.
    fields: Mapping[str, FieldPath] = field(default_factory=dict)

    def paths(self) -> Iterator[FieldPath]:
        yield self.path
        yield from self.fields.values()

    def values(self, rows: pa.RecordBatch) -> pa.Array:
        data = _flat(_field(rows, self.path))
        sizes = [self._size(rows, name) for name in self.sizes]
        if self.encoded is None:
            lengths = pc.binary_length(data).fill_null(0).to_numpy()
            is_raw_size = lengths == np.prod(sizes, axis=0, dtype=np.float64)
            encoded = pc.or_(pa.array(~is_raw_size), pc.match_substring_regex(data, _IMAGE_FILE))
        else:
            encoded = pa.repeat(self.encoded, len(rows))
        if path := self.fields.get("encoded"):
            encoded = pc.coalesce(_field(rows, path).cast(pa.bool_()), encoded)
        return pa.StructArray.from_arrays([data, *sizes, encoded], ["data", *IMAGE_FIELDS])

    def _size(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        if name not in self.fields:
            return pa.repeat(pa.scalar(self.sizes[name], pa.int32()), len(rows))
        given = _field(rows, self.fields[name]).cast(pa.float64(), safe=False)
        fits = pc.less(pc.abs(given), 2.0**31).fill_null(False)
        return pc.if_else(fits, given, float(self.sizes[name])).cast(pa.int32(), safe=False)


@dataclass(frozen=True)
class RecordColumns:
    #: One for each top of the data layer that the files have.
    columns: tuple[NumberColumn | ImageColumn, ...]
    #: A field of texts or of numbers, if the rows have ids.
    id: FieldPath | None

    @property
    def names(self) -> list[str]:
        """The columns of the files that have to be read."""
        paths = [path for column in self.columns for path in column.paths()]
        return list(dict.fromkeys(path[0] for path in [*paths, self.id] if path))

    def select(self, rows: pa.RecordBatch, numbers: pa.Array) -> dict[str, pa.Array]:
        """Returns the arrays "id", "0", "1" and so on. A row with no id gets that of `numbers`."""
        ids = numbers.cast(pa.string())
        if self.id:
            ids = pc.coalesce(_field(rows, self.id).cast(pa.string()), ids)
        columns = {str(index): column.values(rows) for index, column in enumerate(self.columns)}
        return {"id": ids, **columns}


def _field(rows: pa.RecordBatch, path: FieldPath) -> pa.Array:
    values = rows.column(path[0])
    for name in path[1:]:
        values = pc.struct_field(values, [name])
    return values


def _flat(values: pa.Array) -> pa.Array:
    """Vectors, and lists of any depth, become plain lists. Bytes lose any fixed width."""
    values = _of_any_length(with_dense_vectors(values))
    while pa.types.is_list(values.type):
        inner = _of_any_length(values.values)
        if not pa.types.is_list(inner.type):
            break
        offsets = inner.offsets.take(values.offsets)
        values = pa.ListArray.from_arrays(offsets, inner.values, mask=values.is_null())
    return values


def _of_any_length(values: pa.Array) -> pa.Array:
    if pa.types.is_fixed_size_list(values.type):
        return values.cast(pa.list_(values.type.value_type))
    if pa.types.is_fixed_size_binary(values.type):
        return values.cast(pa.binary())
    return values
