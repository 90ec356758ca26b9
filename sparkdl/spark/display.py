"""`show_df`: a DataFrame's first rows as HTML, with thumbnails."""

from typing import Any

import numpy as np
from pyspark.sql import DataFrame, Row

from sparkdl.errors import SparkdlError, format_count
from sparkdl.report.pages import Markup, Picture, escape, shortened, table
from sparkdl.report.thumbnails import thumbnail
from sparkdl.spark.compat import refuse_old_connect

_MAX_CHARACTERS = 120
_MAX_VALUES = 4


def show_df(df: DataFrame, nrows: int = 10) -> Picture:
    """Shows the first rows, with thumbnails in the place of images."""
    refuse_old_connect(df)
    if not isinstance(df, DataFrame):
        raise SparkdlError(f"show_df takes a Spark DataFrame, not a {type(df)}.")
    if df.isStreaming:
        raise SparkdlError("a stream has no first rows. Write it to a table, and show that.")
    if not isinstance(nrows, int) or nrows < 0:
        raise SparkdlError(f"nrows must be a whole number, 0 or more, not {nrows!r}.")
    rows = [[_cell(value, row.asDict()) for value in row] for row in df.take(nrows)]
    return Picture(f"a table of {format_count(len(rows), 'row')}", table(df.columns, rows))


def _cell(value: Any, row: dict[str, Any]) -> object:
    """Formats a value. The other fields of its `row` may give the size of an image."""
    if isinstance(value, Row):
        fields = value.asDict()
        image = fields.get("data") or fields.get("image") or fields.get("bytes")
        if isinstance(image, bytes | bytearray):
            return _cell(image, fields)
    if isinstance(value, bytes | bytearray):
        return thumbnail(_pixels(bytes(value), row))
    is_vector = hasattr(value, "toArray") and hasattr(value, "__len__")
    if isinstance(value, list) or is_vector:
        shown = [escape(_cell(value[index], {})) for index in range(min(len(value), _MAX_VALUES))]
        if len(value) > _MAX_VALUES:
            shown.append(f"… {len(value):,} in all")
        return Markup(f"[{', '.join(shown)}]")
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    text = "NULL" if value is None else shortened(str(value), _MAX_CHARACTERS)
    # A path that could not wrap would squeeze the other columns.
    return Markup(escape(text).replace("/", "/<wbr>"))


def _pixels(data: bytes, row: dict[str, Any]) -> Any:
    """Returns raw pixels as an array if the row gives a size that fits, and else the bytes."""
    sizes = [row.get("height"), row.get("width"), row.get("channels", row.get("nChannels"))]
    shape = [size for size in sizes if isinstance(size, int) and size > 0]
    if len(shape) == 3 and not row.get("encoded"):
        for dtype in (np.dtype(np.uint8), np.dtype("<f4")):
            if len(data) == np.prod(shape) * dtype.itemsize:
                return np.frombuffer(data, dtype).reshape(shape).transpose(2, 0, 1)
    return data
