"""Finds a DataFrame's columns and nested fields by the names that users give."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.errors import SparkdlError, suggest_or_list


def column(name: str) -> Column:
    """Returns the column of exactly this name. A dot in it does not select a field."""
    return F.col(_quoted(name))


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


@dataclass(frozen=True)
class Field:
    """A column of a DataFrame, or a field inside a column that is a struct."""

    #: The column's name, and those of the fields down to this one.
    path: tuple[str, ...]
    dataType: T.DataType

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def values(self) -> Column:
        values = column(self.path[0])
        for name in self.path[1:]:
            values = values[name]
        return values

    def inner(self, name: str) -> "Field":
        """The field of exactly this name in a struct."""
        assert isinstance(self.dataType, T.StructType)
        return Field((*self.path, name), self.dataType[name].dataType)

    def try_cast(self, kind: str) -> Column:
        """Null where a value does not fit. Spark 3.5 has this only in SQL."""
        return F.expr(f"try_cast({'.'.join(map(_quoted, self.path))} AS {kind})")


def look_up(schema: T.StructType, name: str) -> Field | None:
    """Finds a column in any case, or a nested field such as "image.bytes".

    An exact match is preferred to one in another case, and a column to a nested field.
    """
    exact_first = sorted(schema.fields, key=lambda each: not name.startswith(each.name))
    for each in exact_first:
        if each.name.lower() == name.lower():
            return Field((each.name,), each.dataType)
    for each in exact_first:
        prefix = f"{each.name.lower()}."
        if isinstance(each.dataType, T.StructType) and name.lower().startswith(prefix):
            inner = look_up(each.dataType, name[len(prefix) :])
            if inner:
                return Field((each.name, *inner.path), inner.dataType)
    return None


def all_names(schema: T.StructType) -> Iterator[str]:
    for each in schema.fields:
        yield each.name
        if isinstance(each.dataType, T.StructType):
            yield from (f"{each.name}.{inner}" for inner in all_names(each.dataType))


def require_column(schema: T.StructType, name: str) -> Field:
    found = look_up(schema, name)
    if found is None:
        raise SparkdlError(
            f'the data has no column "{name}".{suggest_or_list(name, all_names(schema))}'
        )
    return found


def is_vector_type(kind: T.DataType) -> bool:
    """Returns whether it is the vector type of pyspark.ml or of pyspark.mllib."""
    return type(kind).__name__ == "VectorUDT"
