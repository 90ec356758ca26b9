"""A function over Arrow batches as a column, with every value unchanged on its way.

From Spark 4.1 this is `arrow_udf`. Before that there is only `pandas_udf`, and pandas rounds whole
numbers beside a null through floats, and takes NaN for null. So there, values travel in one of two
forms. In the plain form, whole numbers and timestamps are text. In the exact form floats are too,
which is slow, so it is used only where there is a NaN, or a null in an array of floats.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.functions import pandas_udf
from pyspark.sql.pandas.types import to_arrow_type

from sparkdl.spark.arrow_batches import limit_session_batches

#: It gives one row for each that it takes, in their order, but may cut them otherwise.
BatchFunction = Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]]

_FLOATS = (T.FloatType, T.DoubleType)
_TIMESTAMP_FORMAT = "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX"


def with_batch_function(
    frame: DataFrame,
    name: str,
    function: BatchFunction,
    inputs: list[Column],
    result: T.StructType,
    is_deterministic: bool,
) -> DataFrame:
    """Add the struct column `name`. Only `inputs` go to Python."""
    row = F.struct(*inputs)
    if hasattr(F, "arrow_udf"):
        udf = _arrow_udf(function, result)
        return frame.withColumn(name, _marked(udf, is_deterministic)(row))
    sent = frame.select(*inputs)
    limit_session_batches(sent)
    row_type = sent.schema
    plain = _encoded(row, row_type, exact=False)
    exact = F.when(_row_needs_exact(row, row_type), _encoded(row, row_type, exact=True))
    # A struct that is not an argument itself reaches pandas as dicts, and keeps its nulls.
    argument = F.struct(plain.alias("plain"), exact.alias("exact"))
    udf = _pandas_udf(function, row_type, result)
    both = F.col(name)
    decoded = F.coalesce(both["exact"].cast(result), both["plain"].cast(result))
    return frame.withColumn(name, _marked(udf, is_deterministic)(argument)).withColumn(
        name, decoded
    )


def _marked(udf: Any, is_deterministic: bool) -> Any:
    return udf if is_deterministic else udf.asNondeterministic()


def _arrow_udf(function: BatchFunction, result: T.StructType) -> Any:
    def predict(structs: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for batch in function(map(pa.RecordBatch.from_struct_array, structs)):
            yield batch.to_struct_array()

    return F.arrow_udf(predict, result)  # type: ignore[attr-defined]


def _pandas_udf(function: BatchFunction, row_type: T.StructType, result: T.StructType) -> Any:
    def predict(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for batch in function(map(partial(_from_pandas, row_type), frames)):
            yield _to_pandas(result, batch)

    forms = T.StructType()
    forms.add("plain", _text_type(result, exact=False))
    forms.add("exact", _text_type(result, exact=True))
    return pandas_udf(predict, forms)  # type: ignore[call-overload]


def _from_pandas(row_type: T.StructType, forms: pd.DataFrame) -> pa.RecordBatch:
    def decoded(values: pd.Series, exact: bool) -> pa.Array:
        text_type = to_arrow_type(_text_type(row_type, exact))
        return _parsed(pa.array(values, text_type, from_pandas=True), row_type)

    rows = decoded(forms["plain"], exact=False)
    is_exact = forms["exact"].notna().to_numpy()
    if is_exact.any():
        both = pa.concat_arrays([rows, decoded(forms["exact"], exact=True)])
        places = np.arange(len(rows))
        rows = both.take(np.where(is_exact, places + len(rows), places))
    return pa.RecordBatch.from_struct_array(rows)


def _parsed(array: pa.Array, kind: T.DataType) -> pa.Array:
    """Undo `_encoded`. One cast would fail on the empty text that Arrow puts in a null struct."""
    is_null = array.is_null()
    if isinstance(kind, T.ArrayType):
        items = _parsed(array.values, kind.elementType)
        return pa.ListArray.from_arrays(array.offsets, items, mask=is_null)
    if isinstance(kind, T.MapType):
        keys = _parsed(array.keys, kind.keyType)
        items = _parsed(array.items, kind.valueType)
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=is_null)
    if isinstance(kind, T.StructType):
        pairs = zip(array.flatten(), kind, strict=True)
        fields = [_parsed(values, field.dataType) for values, field in pairs]
        return pa.StructArray.from_arrays(fields, kind.names, mask=is_null)
    if isinstance(kind, T.TimestampType):
        return array.cast(pa.timestamp("us", "UTC"))
    return array.cast(to_arrow_type(kind))


def _to_pandas(result: T.StructType, batch: pa.RecordBatch) -> pd.DataFrame:
    rows = batch.to_struct_array()
    exact = _batch_needs_exact(rows)
    values = rows.cast(to_arrow_type(_text_type(result, exact))).to_pandas()
    unused = pd.Series([None] * len(rows), dtype=object)
    if exact:
        return pd.DataFrame({"plain": unused, "exact": values})
    return pd.DataFrame({"plain": values, "exact": unused})


def _is_sent_as_text(kind: T.DataType, exact: bool) -> bool:
    if isinstance(kind, _FLOATS):
        return exact
    return isinstance(kind, T.IntegralType | T.TimestampType)


def _text_type(kind: T.DataType, exact: bool) -> T.DataType:
    """The type of the plain or the exact form."""
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(_text_type(kind.elementType, exact))
    if isinstance(kind, T.MapType):
        return T.MapType(_text_type(kind.keyType, exact), _text_type(kind.valueType, exact))
    if isinstance(kind, T.StructType):
        fields = [T.StructField(each.name, _text_type(each.dataType, exact)) for each in kind]
        return T.StructType(fields)
    return T.StringType() if _is_sent_as_text(kind, exact) else kind


def _encoded(values: Column, kind: T.DataType, exact: bool) -> Column:
    """The values in the plain or the exact form. A cast would drop a timestamp's zone."""
    if _text_type(kind, exact) == kind:
        return values
    if isinstance(kind, T.ArrayType):
        return F.transform(values, lambda each: _encoded(each, kind.elementType, exact))
    if isinstance(kind, T.MapType):
        values = F.transform_keys(values, lambda key, _: _encoded(key, kind.keyType, exact))
        return F.transform_values(values, lambda _, each: _encoded(each, kind.valueType, exact))
    if isinstance(kind, T.StructType):
        fields = [
            _encoded(values[each.name], each.dataType, exact).alias(each.name) for each in kind
        ]
        return F.when(values.isNotNull(), F.struct(*fields))
    if isinstance(kind, T.TimestampType):
        return F.date_format(values, _TIMESTAMP_FORMAT)
    return values.cast("string")


def _row_needs_exact(values: Column, kind: T.DataType) -> Column:
    if _text_type(kind, exact=True) == _text_type(kind, exact=False):
        # The type has no floats.
        return F.lit(False)
    if isinstance(kind, T.ArrayType) and isinstance(kind.elementType, _FLOATS):
        return F.exists(values, lambda each: each.isNull() | F.isnan(each))
    if isinstance(kind, T.ArrayType):
        return F.exists(values, lambda each: _row_needs_exact(each, kind.elementType))
    if isinstance(kind, T.MapType):
        in_keys = _row_needs_exact(F.map_keys(values), T.ArrayType(kind.keyType))
        return in_keys | _row_needs_exact(F.map_values(values), T.ArrayType(kind.valueType))
    if isinstance(kind, T.StructType):
        return reduce(
            operator.or_, (_row_needs_exact(values[each.name], each.dataType) for each in kind)
        )
    return F.isnan(values)


def _batch_needs_exact(array: pa.Array) -> bool:
    if pa.types.is_list(array.type):
        items = array.flatten()
        return (pa.types.is_floating(items.type) and items.null_count > 0) or _batch_needs_exact(
            items
        )
    if pa.types.is_struct(array.type):
        return any(map(_batch_needs_exact, array.flatten()))
    return pa.types.is_floating(array.type) and bool(pc.any(pc.is_nan(array)).as_py())
