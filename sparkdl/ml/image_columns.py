"""Finds a DataFrame's images, their ids and their classes."""

from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparkdl.data.labels import Classes, sorted_classes
from sparkdl.errors import SparkdlError, format_names
from sparkdl.models.vision.batches import ID, IMAGE, LABEL
from sparkdl.spark.columns import ID_NAMES, default_image_column, image_expression
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import Field, require_column

_MOST_CLASSES = 100_000
_LABEL_RULE = (
    f"Labels are text, or whole numbers from 0 to {_MOST_CLASSES - 1:,}. Cast it to a string."
)


def find_images(schema: T.StructType, name: str | None) -> Field:
    """`name` is the Param inputCol."""
    found = require_column(schema, name) if name else default_image_column(schema)
    if found is None:
        raise SparkdlError(
            "name the column of images in inputCol. The DataFrame has "
            f"{format_names(schema.names, 30)}."
        )
    return found


def image_columns(frame: DataFrame, name: str | None) -> dict[str, Column | str]:
    """The images as the image tasks read them, after their ids if the frame has any."""
    images = find_images(frame.schema, name)
    columns: dict[str, Column | str] = {}
    if ids := _find_ids(frame.schema, images):
        columns[ID] = ids.values.cast("string")
    columns[IMAGE] = image_expression(frame.schema, images)
    return columns


def _find_ids(schema: T.StructType, images: Field) -> Field | None:
    for name in ID_NAMES:
        fields = [each for each in schema.fields if each.name.lower() == name.lower()]
        # After a join, a name may stand for several columns.
        if len(fields) == 1 and isinstance(fields[0].dataType, T.StringType | T.NumericType):
            return Field((fields[0].name,), fields[0].dataType)
    # Spark's images have an origin, and Hugging Face's a path.
    for name in ("origin", "path"):
        if isinstance(images.dataType, T.StructType) and name in images.dataType.names:
            return Field((*images.path, name), images.dataType[name].dataType)
    return None


def check_label_type(schema: T.StructType, name: str) -> None:
    kind = require_column(schema, name).dataType
    if not isinstance(kind, T.StringType | T.NumericType | T.BooleanType | T.NullType):
        raise SparkdlError(f'the column "{name}" is {kind.simpleString()}. {_LABEL_RULE}')


def find_classes(rows: DataFrame, name: str) -> tuple[int, Classes]:
    """Their number, and their names if the labels are text. `name` is the user's column."""
    with explained("read the labels"):
        distinct = rows.select(LABEL).dropna().distinct().take(_MOST_CLASSES + 1)
    labels = [row[LABEL] for row in distinct]
    if not labels:
        raise SparkdlError(f'the column "{name}" has no values.')
    if isinstance(labels[0], str):
        names = sorted_classes(filter(str.strip, labels))
        count = len(names)
    else:
        names = ()
        count = max(2, max(_class_number(label, name) for label in labels) + 1)
    if not 2 <= count <= _MOST_CLASSES:
        raise SparkdlError(
            f'the column "{name}" must have from 2 to {_MOST_CLASSES:,} classes, but has {count:,}.'
        )
    return count, names


def _class_number(label: Any, name: str) -> int:
    if not (0 <= label < _MOST_CLASSES and label == int(label)):
        raise SparkdlError(f'the column "{name}" has the label {label!r}. {_LABEL_RULE}')
    return int(label)
