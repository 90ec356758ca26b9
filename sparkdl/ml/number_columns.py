"""What TorchEstimator finds out about its columns of numbers, from a fit's one evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError
from sparkdl.ml.column_types import NUMBERS, holds_numbers, wrong_type
from sparkdl.models.modules.columns import (
    LAST_EXACT,
    TensorColumn,
    is_whole,
    list_depth,
    usual_shape,
)
from sparkdl.spark.compat import to_arrow
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import require_column
from sparkdl.spark.selection import find_column
from sparkdl.spark.stored import repeated_if_rows_are_lost
from sparkdl.spark.streamed import FitRows, StreamedFrame

#: A loss may ignore a few labels. Among this many others, it would be odd if it refused none.
_MOST_ODD_LABELS = 16


def require_numbers(frame: DataFrame, names: Iterable[str], param: str) -> None:
    """`param` is the Param that names the columns."""
    for name in names:
        field = require_column(frame.schema, name)
        if not holds_numbers(field.dataType):
            raise wrong_type(field, param, NUMBERS)


def describe_columns(rows: FitRows, sample: pa.RecordBatch) -> dict[str, TensorColumn]:
    """Each column as float32, by name. One number becomes a vector of one."""
    large = _with_large_numbers(rows)
    columns = {}
    for name in rows.schema.names:
        shape = _shape(rows, sample, name)
        columns[name] = TensorColumn(name, shape, shape or (1,), has_large_numbers=name in large)
    return columns


@dataclass(frozen=True)
class FrameLabels:
    """The labels of all the rows, those that validate included."""

    rows: FitRows
    name: str

    @repeated_if_rows_are_lost
    def outside(self, highest: int, whole: bool) -> Sequence[float]:
        frame = self.rows.label_frame([self.name])
        values = frame.select(F.explode(_as_flat_array(self.rows, frame, self.name)).alias("label"))
        label = F.col("label").cast("double")
        is_odd = ~label.between(0, highest)
        if whole:
            is_odd = is_odd | (label != F.rint(label))
        # A null, NaN or an infinite label makes a bad row, which onBadRecord decides on.
        is_finite = F.abs(label) < float("inf")
        odd = values.where(is_odd & is_finite).select(label.alias("odd")).distinct().orderBy("odd")
        with explained("read the labels"):
            return [row[0] for row in odd.take(_MOST_ODD_LABELS)]


@repeated_if_rows_are_lost
def _shape(rows: FitRows, sample: pa.RecordBatch, name: str) -> Shape:
    shape = usual_shape(sample.column(name))
    if shape is None:
        frame = rows.column_frame([name])
        has_values = F.exists(_as_flat_array(rows, frame, name), lambda each: each.isNotNull())
        with explained("read the rows"):
            found = to_arrow(frame.where(has_values).select(find_column(frame, name)).limit(1))
        shape = usual_shape(found.column(0))
    if shape is None:
        raise SparkdlError(f'the column "{name}" has no values.')
    return shape


def _with_large_numbers(rows: FitRows) -> set[str]:
    """The columns with a whole number that float32 would round."""
    names = [field.name for field in rows.schema if is_whole(field.type)]
    large = set()
    if names and isinstance(rows, StreamedFrame):
        # The files' statistics mostly settle it, which spares a pass before the first step.
        for name, extremes in rows.extremes(names, LAST_EXACT).items():
            if any(int(np.float32(number)) != number for number in extremes.numbers):
                large.add(name)
            if name in large or (extremes.is_complete and not extremes.numbers):
                names.remove(name)
    return large | _found_in_rows(rows, names)


@repeated_if_rows_are_lost
def _found_in_rows(rows: FitRows, names: Sequence[str]) -> set[str]:
    """Those of the columns in which a pass finds a number that float32 would round."""

    def is_rounded(number: Column) -> Column:
        # Spark's optimizer drops a cast of a long to float and on to double. So this goes by the
        # bits: float32 holds a number whose odd factor is small enough.
        whole = F.when(number.between(-(2**63), 2**63 - 1), number.cast("long"))
        lowest_bit = whole.bitwiseAND(F.try_subtract(F.lit(0), whole))
        is_beyond_int64 = whole.isNull() & number.isNotNull()
        return is_beyond_int64 | (F.abs(F.try_divide(whole, lowest_bit)) > LAST_EXACT)

    if not names:
        return set()
    frame = rows.column_frame(names)
    checks = [F.bool_or(F.exists(_as_flat_array(rows, frame, name), is_rounded)) for name in names]
    with explained("read the rows"):
        (answers,) = frame.agg(*checks).collect()
    return {name for name, answer in zip(names, answers, strict=True) if answer}


def _as_flat_array(rows: FitRows, frame: DataFrame, name: str) -> Column:
    """A row's numbers, however they are nested. `frame` is one of `rows`."""
    values = find_column(frame, name)
    depth = list_depth(rows.schema.field(name).type)
    for _ in range(depth - 1):
        values = F.flatten(values)
    return values if depth else F.array(values)
