"""`show_df`, and small tables as DataFrames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession

from sparkdl.errors import SparkdlError, format_count
from sparkdl.report.pages import Markup, Picture, escape, shortened, table
from sparkdl.report.thumbnails import thumbnail

_MOST_CHARACTERS, _MOST_VALUES = 120, 4


def show_df(df: DataFrame, nrows: int = 10) -> Picture:
    """The first rows, with thumbnails in the place of images."""
    if not isinstance(df, DataFrame):
        raise SparkdlError(f"show_df takes a Spark DataFrame, not a {type(df)}.")
    if df.isStreaming:
        raise SparkdlError("a stream has no first rows. Write it to a table, and show that.")
    if not isinstance(nrows, int) or nrows < 0:
        raise SparkdlError(f"nrows must be a whole number, 0 or more, not {nrows!r}.")
    rows = [[_cell(value, row.asDict()) for value in row] for row in df.take(nrows)]
    return Picture(f"a table of {format_count(len(rows), 'row')}", table(df.columns, rows))


def table_frame(
    session: SparkSession, header: Sequence[str], rows: Sequence[Sequence[Any]]
) -> DataFrame:
    """A column of several types is of the widest of them."""
    columns = []
    for at in range(len(header)):
        values = [row[at] for row in rows]
        types = {type(value) for value in values if value is not None}
        kind = float if types == {int, float} else types.pop() if len(types) == 1 else str
        arrow = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}.get(kind, pa.string())
        columns.append(
            pa.array([None if value is None else kind(value) for value in values], arrow)
        )
    return session.createDataFrame(pa.table(columns, [f"c{at}" for at in range(len(header))])).toDF(
        *header
    )


def _cell(value: Any, beside: dict[str, Any]) -> object:
    if isinstance(value, Row):
        fields = value.asDict()
        image = fields.get("data") or fields.get("image") or fields.get("bytes")
        if isinstance(image, bytes | bytearray):
            return _cell(image, fields)
    if isinstance(value, bytes | bytearray):
        return thumbnail(_pixels(bytes(value), beside))
    if isinstance(value, list) or (hasattr(value, "toArray") and hasattr(value, "__len__")):
        first = [escape(_cell(value[at], {})) for at in range(min(len(value), _MOST_VALUES))]
        rest = f", … {len(value):,} in all" * (len(value) > len(first))
        return Markup(f"[{', '.join(first)}{rest}]")
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    text = "NULL" if value is None else shortened(str(value), _MOST_CHARACTERS)
    # A path that could not wrap would squeeze the other columns.
    return Markup(escape(text).replace("/", "/<wbr>"))


def _pixels(data: bytes, beside: dict[str, Any]) -> Any:
    """Raw pixels, if the columns beside them give a size that fits. Otherwise a file."""
    sizes = [
        beside.get("height"),
        beside.get("width"),
        beside.get("channels", beside.get("nChannels")),
    ]
    shape = [size for size in sizes if isinstance(size, int) and size > 0]
    if len(shape) == 3 and not beside.get("encoded"):
        for dtype in (np.dtype(np.uint8), np.dtype("<f4")):
            if len(data) == np.prod(shape) * dtype.itemsize:
                return np.frombuffer(data, dtype).reshape(shape).transpose(2, 0, 1)
    return data
