"""Makes a DataFrame of a small table that the driver holds."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from sparkdl.spark.compat import from_arrow

_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


def table_frame(
    session: SparkSession, header: Sequence[str], rows: Sequence[Sequence[Any]]
) -> DataFrame:
    """Returns the rows as a DataFrame. A column of mixed types takes the widest of them."""
    indices = range(len(header))
    columns = [_arrow_column([row[index] for row in rows]) for index in indices]
    # The header may have dots and repeats, so it is put on after the conversion from Arrow.
    table = pa.table(columns, [f"c{index}" for index in indices])
    return from_arrow(session, table).toDF(*header)


def _arrow_column(values: Sequence[Any]) -> Any:
    types = {type(value) for value in values if value is not None}
    common: type = str
    if types == {int, float}:
        common = float
    elif len(types) == 1:
        common = types.pop()
    converted = [None if value is None else common(value) for value in values]
    return pa.array(converted, _ARROW_TYPES.get(common, pa.string()))
