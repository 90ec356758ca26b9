"""Reads a column of numbers as a tensor. Every row has one shape, and no whole number changes."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.data.arrow_types import is_variable_list
from sparkdl.errors import BadRecord, format_shape

FLOAT = "float32"
WHOLE = "int64"
BOOLEAN = "bool"

#: float32 holds every whole number up to this one.
LAST_EXACT = 1 << 24


@dataclass(frozen=True)
class TensorColumn:
    """A column, and the tensor that it becomes."""

    name: str
    #: The shape of a row's value. It is () for one number.
    shape: Shape
    #: The shape of a row of the tensor, which has as many values.
    tensor_shape: Shape
    dtype: str = FLOAT
    #: Whether the fit met whole numbers in it that float32 cannot hold.
    has_large_numbers: bool = False

    def zeros(self, count: int) -> Tensor:
        return torch.zeros((count, *self.tensor_shape), dtype=getattr(torch, self.dtype))

    def read(self, rows: pa.RecordBatch) -> Tensor:
        """Raises BadRecord if any row's value is missing, has another shape or would change."""
        values = self._flatten(rows.column(self.name))
        if pa.types.is_decimal(values.type):
            values = self._from_decimals(values)
        numbers = values.to_numpy(zero_copy_only=False)
        if numbers.dtype.kind == "f" and not np.isfinite(numbers).all():
            raise self._bad("NaN or an infinite number. Fill it in, or drop such rows.")
        return torch.from_numpy(self._convert(numbers)).reshape(len(rows), *self.tensor_shape)

    def _flatten(self, values: pa.Array) -> pa.Array:
        depth = list_depth(values.type)
        # A column that is not nested may hold a row's numbers end to end.
        sizes = self.shape if depth == len(self.shape) else (math.prod(self.shape),)
        if depth > len(sizes) or (depth == 0 and math.prod(self.shape) != 1):
            found = f"arrays nested {depth} deep" if depth else "one number in each row"
            raise self._bad(f"{found}, but the model was fitted on {format_shape(self.shape)}.")
        for size in sizes[:depth]:
            self._refuse_nulls(values)
            lengths = pc.list_value_length(values).to_numpy()
            if (lengths != size).any():
                raise self._bad(
                    f"an array of length {lengths[lengths != size][0]:,} where {size:,} is "
                    f"expected, since its rows are {format_shape(self.shape)}. Give all rows one "
                    "shape, or use TaskEstimator, which pads arrays and gives a mask."
                )
            values = values.flatten()
        self._refuse_nulls(values)
        return values

    def _refuse_nulls(self, values: pa.Array) -> None:
        if values.null_count:
            raise self._bad("a null. Fill it in, or drop such rows.")

    def _from_decimals(self, values: pa.Array) -> pa.Array:
        if not is_whole(values.type):
            return values.cast(pa.float64())
        try:
            return values.cast(pa.int64())
        except pa.ArrowInvalid:
            raise self._bad("a number that is too large for int64. Cast it to double.") from None

    def _convert(self, numbers: Array) -> Array:
        with np.errstate(all="ignore"):
            converted = numbers.astype(self.dtype)
            if self.dtype == FLOAT and numbers.dtype.kind == "f":
                changed = np.isinf(converted)
            else:
                changed = converted.astype(numbers.dtype) != numbers
        if not changed.any():
            return converted
        value = numbers[changed][0]
        if self.dtype == WHOLE:
            raise self._bad(f"{value}, where a whole number is needed. Correct it, or round it.")
        if self.dtype == BOOLEAN:
            raise self._bad(f"{value}, where true or false is needed. Cast it to boolean.")
        if numbers.dtype.kind == "f":
            raise self._bad(f"{value:g}, which is too large for float32. Scale it down.")
        raise self._bad(
            f"{value}, which would be rounded, since the model was fitted to take this column as "
            "float32. Cast it to float if it is an amount. For ids, use TaskEstimator, which "
            "always gives int64."
        )

    def _bad(self, what: str) -> BadRecord:
        return BadRecord(f'the column "{self.name}" has {what}')


def list_depth(kind: pa.DataType) -> int:
    return 1 + list_depth(kind.value_type) if _is_list(kind) else 0


def element_type(kind: pa.DataType) -> pa.DataType:
    return element_type(kind.value_type) if _is_list(kind) else kind


def is_whole(kind: pa.DataType) -> bool:
    """Whether a column of this type holds whole numbers, at any depth of arrays."""
    element = element_type(kind)
    return bool(
        pa.types.is_integer(element) or (pa.types.is_decimal(element) and not element.scale)
    )


def usual_shape(values: pa.Array) -> Shape | None:
    """The commonest shape among some rows. None if all are null or empty."""
    depth = list_depth(values.type)
    shapes = Counter(_shape_of(value) for value in values if value.is_valid)
    full = (shape for shape, _ in shapes.most_common() if len(shape) == depth and all(shape))
    return next(full, None)


def _shape_of(value: Any) -> Shape:
    """It goes by the first element of each array."""
    if not (value.is_valid and _is_list(value.type)):
        return ()
    return (len(value), *_shape_of(value[0])) if len(value) else (0,)


def _is_list(kind: pa.DataType) -> bool:
    return is_variable_list(kind) or isinstance(kind, pa.FixedSizeListType)
