"""Finds a DataFrame's images and their ids."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparkdl.data.streams.projection import Computed, Taken
from sparkdl.data.streams.tar_samples import KEY
from sparkdl.errors import SparkdlError, format_names
from sparkdl.ml.column_types import IMAGES, wrong_type
from sparkdl.models.vision.batches import ID, IMAGE
from sparkdl.spark.columns import ID_NAMES, default_image_column, image_source
from sparkdl.spark.fields import Field, require_column


def find_images(schema: T.StructType, name: str | None) -> Field:
    """`name` is the Param inputCol."""
    found = require_column(schema, name) if name else default_image_column(schema)
    if found is None:
        raise SparkdlError(
            f"name the column of images in inputCol. The data has {format_names(schema.names, 30)}."
        )
    try:
        # With no other columns to look at, only the type can be at fault.
        image_source(T.StructType(), found)
    except SparkdlError:
        raise wrong_type(found, "inputCol", IMAGES) from None
    return found


def image_columns(frame: DataFrame, name: str | None) -> dict[str, Column | str]:
    """The images as the image tasks read them, after their ids if the frame has any."""
    images = find_images(frame.schema, name)
    columns: dict[str, Column | str] = {}
    if ids := _find_ids(frame.schema, images):
        columns[ID] = ids.values.cast("string")
    columns[IMAGE] = image_source(frame.schema, images).expression()
    return columns


def computed_image_columns(frame: DataFrame, name: str | None) -> dict[str, Computed]:
    """What gives the values of `image_columns` from streamed rows."""
    images = find_images(frame.schema, name)
    columns: dict[str, Computed] = {IMAGE: image_source(frame.schema, images).streamed()}
    if ids := _find_ids(frame.schema, images):
        columns[ID] = Taken(ids.path)
    return columns


def _find_ids(schema: T.StructType, images: Field) -> Field | None:
    for name in (*ID_NAMES, KEY):
        fields = [each for each in schema.fields if each.name.lower() == name.lower()]
        # After a join, a name may stand for several columns.
        if len(fields) == 1 and isinstance(fields[0].dataType, T.StringType | T.NumericType):
            return Field((fields[0].name,), fields[0].dataType)
    # Spark's images have an origin, and Hugging Face's a path.
    for name in ("origin", "path"):
        if isinstance(images.dataType, T.StructType) and name in images.dataType.names:
            return images.inner(name)
    return None
