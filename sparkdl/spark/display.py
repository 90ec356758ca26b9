"""`show_df`: a DataFrame's first rows as HTML, with thumbnails."""

from contextlib import suppress
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, Row

from sparkdl.arrays import Array
from sparkdl.errors import BadRecord, SparkdlError, format_count
from sparkdl.report.overlays import draw
from sparkdl.report.pages import Markup, Picture, escape, shortened, table
from sparkdl.report.thumbnails import as_pixels, thumbnail
from sparkdl.spark.compat import refuse_old_connect
from sparkdl.spark.overlays import read_overlay
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.files import Storage
from sparkdl.storage.image_names import is_image_name
from sparkdl.storage.paths import local_path

_MAX_CHARACTERS = 120
_MAX_VALUES = 4


def show_df(df: DataFrame, nrows: int = 10) -> Picture:
    """Shows the first rows, with thumbnails in the place of images, and boxes and masks drawn."""
    refuse_old_connect(df)
    if not isinstance(df, DataFrame):
        raise SparkdlError(f"show_df takes a Spark DataFrame, not a {type(df)}.")
    if df.isStreaming:
        raise SparkdlError("a stream has no first rows. Write it to a table, and show that.")
    if not isinstance(nrows, int) or nrows < 0:
        raise SparkdlError(f"nrows must be a whole number, 0 or more, not {nrows!r}.")
    rows = [_cells(df, row) for row in df.take(nrows)]
    return Picture(f"a table of {format_count(len(rows), 'row')}", table(df.columns, rows))


def _cells(df: DataFrame, row: Row) -> list[object]:
    fields = row.asDict()
    cells: list[object] = []
    for column, value in zip(df.schema, row, strict=True):
        overlay = read_overlay(column, value, fields)
        if overlay is None:
            cells.append(_cell(value, fields))
        else:
            cells.append(draw(overlay, _image_of(df, fields, column.name)))
    return cells


def _image_of(df: DataFrame, row: dict[str, Any], overlay_column: str) -> Array | None:
    """Returns the pixels of the row's first image, or else of the file that it names."""
    others = [value for name, value in row.items() if name not in (overlay_column, "mask")]
    for value in others:
        with suppress(BadRecord):
            image = _image_in(value, row)
            if image is not None:
                return as_pixels(image)
    path = row.get("file")
    if not (isinstance(path, str) and is_image_name(path)):
        return None
    with suppress(SparkdlError):
        storage = Storage() if local_path(path) else HadoopStorage(df.sparkSession)
        return as_pixels(storage.read(path))
    return None


def _image_in(value: Any, row: dict[str, Any]) -> Any:
    """Returns the bytes or the pixels that a value holds, or None if it holds neither."""
    if isinstance(value, Row):
        row = value.asDict()
        value = row.get("data") or row.get("image") or row.get("bytes")
        if _are_signed_bytes(row.get("image")):
            # This is how JSON, and CaffeOnSpark's caption tools, hold a file.
            value = np.array(row["image"], np.int8).tobytes()
    return _pixels(bytes(value), row) if isinstance(value, bytes | bytearray) else None


def _are_signed_bytes(values: object) -> bool:
    if not (isinstance(values, list) and values):
        return False
    return all(isinstance(each, int) and -128 <= each < 128 for each in values)


def _cell(value: Any, row: dict[str, Any]) -> object:
    """Formats a value. The other fields of its `row` may give the size of an image."""
    image = _image_in(value, row)
    if image is not None:
        return thumbnail(image)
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
