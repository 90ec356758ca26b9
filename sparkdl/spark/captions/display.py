"""`show_captions`: images beside the captions that a net has predicted, as HTML."""

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import whole
from sparkdl.errors import SparkdlError, format_count
from sparkdl.report.pages import Picture, table
from sparkdl.report.thumbnails import thumbnail
from sparkdl.spark.captions.arguments import check_frame, checked
from sparkdl.spark.compat import refuse_old_connect
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import require_column


def show_captions(df: DataFrame, nrows: int = 10) -> Picture:
    """Shows the id, the image in data.image and the prediction of the first rows."""
    refuse_old_connect(df)
    check_frame("df", df)
    count = checked("nrows", nrows, whole)
    frame = _with_distinct_names(df)
    fields = [require_column(frame.schema, name) for name in ("id", "data.image", "prediction")]
    _check_image_type(fields[1].dataType)
    with explained("read the rows"):
        first = frame.select([each.values for each in fields]).take(count)
    rows = [[_text(name), _picture(image), _text(prediction)] for name, image, prediction in first]
    title = f"a table of {format_count(len(rows), 'caption')}"
    return Picture(title, table(["id", "image", "prediction"], rows))


def _with_distinct_names(frame: DataFrame) -> DataFrame:
    """A join of images and predictions has `id` twice. The first column of a name keeps it."""
    lowered = [name.lower() for name in frame.columns]
    names = [
        name if lowered.index(name.lower()) == index else f"{name} ({index})"
        for index, name in enumerate(frame.columns)
    ]
    return frame.toDF(*names)


def _check_image_type(kind: T.DataType) -> None:
    is_numbers = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.IntegralType)
    if not (is_numbers or isinstance(kind, T.BinaryType)):
        raise SparkdlError(
            f'"data.image" holds {kind.simpleString()}, but it must hold the bytes of an image '
            "file, as Image2Embedding gives them."
        )


def _picture(image: Any) -> str:
    if image is None:
        return "NULL"
    if isinstance(image, list):
        # CaffeOnSpark's own DataFrames hold a file as an array of signed bytes.
        return thumbnail(bytes(each & 0xFF for each in image))
    return thumbnail(bytes(image))


def _text(value: object) -> object:
    return "NULL" if value is None else value
