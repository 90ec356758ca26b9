"""What the stages find out about a DataFrame on the driver."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.sources.columns import IMAGE_FIELDS
from sparkdl.errors import SparkdlError, format_names
from sparkdl.spark.columns import ColumnNames, default_image_column, numbers, require_column
from sparkdl.spark.failures import explained
from sparkdl.spark.session import context_of


def require_frame(frame: object, verb: str) -> None:
    if not isinstance(frame, DataFrame):
        raise SparkdlError(f"{verb} takes a Spark DataFrame, not a {type(frame)}.")


def require_fittable(frame: DataFrame) -> None:
    require_frame(frame, "fit")
    context_of(frame.sparkSession)
    if frame.isStreaming:
        raise SparkdlError("a streaming DataFrame has no end, so it cannot be fitted on.")


def has_column(schema: T.StructType, name: str) -> bool:
    """Whether `require_column` finds it."""
    try:
        require_column(schema, name)
    except SparkdlError:
        return False
    return True


def image_column(schema: T.StructType, name: str | None) -> str:
    found = require_column(schema, name) if name else default_image_column(schema)
    if found is None:
        raise SparkdlError(
            "name the column of images in inputCol. The DataFrame has "
            f"{format_names(schema.names, 30)}."
        )
    return found.name


@dataclass(frozen=True)
class Readable:
    """How a data layer is to read a DataFrame."""

    names: ColumnNames
    #: The user's own columns that it would take for facts about the image.
    hidden: Sequence[str] = ()
    #: Those of them that it reads, under other names.
    copies: Mapping[str, Column] = field(default_factory=dict)

    def with_copies(self, frame: DataFrame) -> DataFrame:
        return frame.withColumns(dict(self.copies)) if self.copies else frame

    def view(self, frame: DataFrame) -> DataFrame:
        return self.with_copies(frame).drop(*self.hidden) if self.hidden else frame


def readable(schema: T.StructType, inputs: Mapping[str, str]) -> Readable:
    """Bytes are image files, unless all of `IMAGE_FIELDS` are there, as `convert` writes them."""
    if "data" not in inputs or set(IMAGE_FIELDS).issubset(schema.names):
        return Readable(ColumnNames(inputs))
    found = {key: require_column(schema, name) for key, name in inputs.items()}
    hidden = [name for name in schema.names if name.lower() in IMAGE_FIELDS]
    moved = {key: f"sparkdl_{key}" for key, each in found.items() if each.path[0] in hidden}
    return Readable(
        ColumnNames({**inputs, **moved}, encoded=found["data"].dataType == T.BinaryType()),
        hidden,
        {name: found[key].values for key, name in moved.items()},
    )


def element_type(frame: DataFrame, name: str) -> T.DataType:
    kind = require_column(frame.schema, name).dataType
    while isinstance(kind, T.ArrayType):
        kind = kind.elementType
    return kind


def present_values(frame: DataFrame, name: str) -> DataFrame:
    """The column as `value`, without nulls and NaN."""
    return frame.select(require_column(frame.schema, name).values.alias("value")).dropna()


def value_shape(frame: DataFrame, name: str) -> tuple[int, ...]:
    """That of the column's first value."""
    with explained("read the DataFrame"):
        rows = present_values(frame, name).take(1)
    if not rows:
        raise SparkdlError(f'the column "{name}" has no values.')
    value, shape = rows[0][0], []
    while isinstance(value, list) or hasattr(value, "toArray"):
        shape.append(len(value))
        value = value[0] if len(value) else None
    return tuple(shape)


def first_stranger(frame: DataFrame, name: str, classes: int) -> float | None:
    """A value that is not the number of one of `classes`. torch's losses leave out -100."""
    values = frame.select(numbers(require_column(frame.schema, name)).alias("value"))
    if isinstance(values.schema[0].dataType, T.ArrayType):
        values = values.select(F.explode("value").alias("value"))
    odd = f"value != rint(value) or value >= {classes} or value < 0 and value != -100"
    with explained("read the labels"):
        return next((row[0] for row in values.dropna().where(odd).take(1)), None)


def digest_rows(frame: DataFrame, names: Iterable[str]) -> list[Any]:
    """The same for the same rows, in any order and in any process."""
    values: list[Column] = [require_column(frame.schema, name).values for name in names]
    with explained("read the DataFrame"):
        (row,) = frame.agg(F.count("*"), F.sum(F.xxhash64(*values).cast("decimal(38)"))).collect()
    return list(row)
