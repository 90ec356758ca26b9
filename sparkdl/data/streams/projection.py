"""Makes the columns that a collate sees from those of the files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from sparkdl.data.streams.vectors import type_with_dense_vectors, with_dense_vectors


class Computed(Protocol):
    """One column of a batch. It is pickled."""

    @property
    def sources(self) -> Sequence[str]:
        """The columns of the files that it needs."""

    def __call__(self, rows: pa.RecordBatch) -> pa.Array: ...


@dataclass(frozen=True)
class Taken:
    """A column of the files, or a field inside one. Spark ML's vectors become dense."""

    #: The column's name, and those of the fields down to this one.
    path: tuple[str, ...]

    @property
    def sources(self) -> Sequence[str]:
        return self.path[:1]

    def __call__(self, rows: pa.RecordBatch) -> pa.Array:
        values = rows.column(self.path[0])
        for name in self.path[1:]:
            # Unlike `field`, this keeps the nulls of the struct itself.
            values = values.flatten()[values.type.get_field_index(name)]
        return with_dense_vectors(values)


@dataclass(frozen=True)
class Projection:
    schema: pa.Schema
    #: For each field of the schema. Their values are cast to its type, which must hold them.
    columns: Sequence[Computed]

    @staticmethod
    def of_columns(schema: pa.Schema) -> "Projection":
        """Keeps the names and the types, but for vectors."""
        fields = [(each.name, type_with_dense_vectors(each.type)) for each in schema]
        return Projection(pa.schema(fields), [Taken((name,)) for name in schema.names])

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.columns for name in each.sources))

    def only(self, names: Sequence[str]) -> "Projection":
        places = [self.schema.get_field_index(name) for name in names]
        schema = pa.schema([self.schema.field(place) for place in places])
        return Projection(schema, [self.columns[place] for place in places])

    def __call__(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(self.columns, self.schema, strict=True)
        arrays = [column(rows).cast(field.type, safe=False) for column, field in pairs]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)
