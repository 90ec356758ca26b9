"""Gives every column of a DataFrame a type that Arrow can carry, with its values unchanged."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.errors import SettingError
from sparkdl.spark.selection import Conversion, converted, vector_conversion


def plain_columns(frame: DataFrame) -> tuple[DataFrame, dict[str, Column]]:
    """Returns a frame, and the column of it for each of the user's names."""
    if not frame.columns:
        raise SettingError("data has no columns.")
    for name in frame.columns:
        if frame.columns.count(name) > 1:
            raise SettingError(
                f'data has several columns called "{name}", as a join can leave. Drop or rename '
                "all but one."
            )
    # The user's names may have dots, or differ only by case.
    numbered = frame.toDF(*(f"given{index}" for index in range(len(frame.columns))))
    columns = {
        field.name: converted(F.col(name), field.dataType, _conversion)
        for name, field in zip(numbered.columns, frame.schema, strict=True)
    }
    return numbered, columns


def _conversion(kind: T.DataType) -> Conversion | None:
    """Older versions of Spark lack some of these types, so they are known by their names."""
    name = type(kind).__name__
    if name == "VariantType":
        return F.to_json
    if name in ("GeometryType", "GeographyType"):
        return lambda values: F.call_function("st_asbinary", values)
    if name in ("YearMonthIntervalType", "CalendarIntervalType"):
        return lambda values: values.cast("string")
    return vector_conversion(kind, "float64")
