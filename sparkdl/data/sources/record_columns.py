"""Turns rows of parquet files into the columns of a data layer, where there is no Spark to do it.

For the same rows, they are those that `select_records` of sparkdl/spark/columns.py gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.data.streams.projection import Computed, Taken


@dataclass(frozen=True)
class Flattened(Taken):
    """Lists of any depth become plain lists, and bytes lose any fixed width."""

    def __call__(self, rows: pa.RecordBatch) -> pa.Array:
        values = _of_any_length(super().__call__(rows))
        while pa.types.is_list(values.type):
            inner = _of_any_length(values.values)
            if not pa.types.is_list(inner.type):
                break
            offsets = inner.offsets.take(values.offsets)
            values = pa.ListArray.from_arrays(offsets, inner.values, mask=values.is_null())
        return values


@dataclass(frozen=True)
class NumberColumn(Flattened):
    """Gives a double, a text or a list of float32 for each row."""

    def __call__(self, rows: pa.RecordBatch) -> pa.Array:
        values = super().__call__(rows)
        if pa.types.is_list(values.type):
            return values.cast(pa.list_(pa.float32()), safe=False)
        if pa.types.is_string(values.type):
            return values
        return values.cast(pa.float64(), safe=False)


@dataclass(frozen=True)
class RecordColumns:
    #: One for each top of the data layer that the files have.
    columns: Sequence[Computed]
    #: Texts or numbers, if the rows have ids.
    id: Taken | None

    @property
    def sources(self) -> list[str]:
        """The columns of the files that have to be read."""
        columns = [*self.columns, self.id] if self.id else self.columns
        return list(dict.fromkeys(name for column in columns for name in column.sources))

    def select(self, rows: pa.RecordBatch, numbers: pa.Array) -> dict[str, pa.Array]:
        """Returns the arrays "id", "0", "1" and so on. A row with no id gets that of `numbers`."""
        ids = numbers.cast(pa.string())
        if self.id:
            ids = pc.coalesce(self.id(rows).cast(pa.string()), ids)
        columns = {str(index): column(rows) for index, column in enumerate(self.columns)}
        return {"id": ids, **columns}


def _of_any_length(values: pa.Array) -> pa.Array:
    if pa.types.is_fixed_size_list(values.type):
        return values.cast(pa.list_(values.type.value_type))
    if pa.types.is_fixed_size_binary(values.type):
        return values.cast(pa.binary())
    return values
