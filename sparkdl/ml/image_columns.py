"""Finds a DataFrame's images and their ids."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparkdl.data.sources.columns import IMAGE_FIELDS
from sparkdl.data.streams.image_column import SIZES, ImageColumn
from sparkdl.data.streams.projection import Computed, Taken
from sparkdl.data.streams.tar_samples import KEY
from sparkdl.errors import SparkdlError, format_names
from sparkdl.ml.column_types import IMAGES, wrong_type
from sparkdl.models.vision.batches import ID, IMAGE
from sparkdl.spark.columns import ID_NAMES, default_image_column, image_expression
from sparkdl.spark.fields import Field, require_column


def find_images(schema: T.StructType, name: str | None) -> Field:
    """`name` is the Param inputCol."""
    found = require_column(schema, name) if name else default_image_column(schema)
    if found is None:
        raise SparkdlError(
            "name the column of images in inputCol. The DataFrame has "
            f"{format_names(schema.names, 30)}."
        )
    try:
        # With no other columns to look at, only the type can be at fault.
        image_expression(T.StructType(), found)
    except SparkdlError:
        raise wrong_type(found, "inputCol", IMAGES) from None
    return found


def image_columns(frame: DataFrame, name: str | None) -> dict[str, Column | str]:
    """The images as the image tasks read them, after their ids if the frame has any."""
    images = find_images(frame.schema, name)
    columns: dict[str, Column | str] = {}
    if ids := _find_ids(frame.schema, images):
        columns[ID] = ids.values.cast("string")
    columns[IMAGE] = image_expression(frame.schema, images)
    return columns


def computed_image_columns(frame: DataFrame, name: str | None) -> dict[str, Computed]:
    """What gives the values of `image_columns` from streamed rows."""
    images = find_images(frame.schema, name)
    columns: dict[str, Computed] = {IMAGE: _streamed_images(frame.schema, images)}
    if ids := _find_ids(frame.schema, images):
        columns[ID] = Taken(ids.path)
    return columns


def _streamed_images(schema: T.StructType, images: Field) -> ImageColumn:
    """It follows `image_expression`, and a test compares the two."""

    def field(name: str) -> Taken:
        return Taken((*images.path, name))

    kind = images.dataType
    data = Taken(images.path)
    if isinstance(kind, T.StructType):
        if {"nChannels", "data"}.issubset(kind.names):
            sizes = dict(zip(SIZES, map(field, ("nChannels", "height", "width")), strict=True))
            return ImageColumn(field("data"), sizes, encoded=False)
        if {"bytes", "path"}.issubset(kind.names):
            return ImageColumn(field("bytes"), {}, encoded=True)
        data = field("image")
        kind = kind["image"].dataType
    encoded = None if isinstance(kind, T.BinaryType) else False
    if set(IMAGE_FIELDS).issubset(schema.names):
        sizes = {name: Taken((name,)) for name in SIZES}
        return ImageColumn(data, sizes, encoded, encoded_column=Taken(("encoded",)))
    return ImageColumn(data, {}, True if isinstance(images.dataType, T.BinaryType) else encoded)


def _find_ids(schema: T.StructType, images: Field) -> Field | None:
    for name in (*ID_NAMES, KEY):
        fields = [each for each in schema.fields if each.name.lower() == name.lower()]
        # After a join, a name may stand for several columns.
        if len(fields) == 1 and isinstance(fields[0].dataType, T.StringType | T.NumericType):
            return Field((fields[0].name,), fields[0].dataType)
    # Spark's images have an origin, and Hugging Face's a path.
    for name in ("origin", "path"):
        if isinstance(images.dataType, T.StructType) and name in images.dataType.names:
            return Field((*images.path, name), images.dataType[name].dataType)
    return None
