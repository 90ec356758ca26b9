"""Selects a DataFrame's columns for their way through Arrow, for fit and transform alike."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_schema

from sparkdl.data.arrow_types import VECTOR, RowRestorer
from sparkdl.errors import SparkdlError
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import column, is_vector_type, require_column

__all__ = [
    "Conversion",
    "RowRestorer",
    "Selection",
    "converted",
    "find_column",
    "nested_types",
    "select_columns",
    "struct_fields",
    "vector_conversion",
]

Conversion = Callable[[Column], Column]


@dataclass(frozen=True)
class Selection:
    #: They are called "c0", "c1" and so on, which no setting of Spark's can make ambiguous.
    expressions: list[Column]
    #: Takes an Arrow batch of just those columns. It can be pickled, and needs no JVM.
    restore: RowRestorer


def select_columns(frame: DataFrame, columns: Mapping[str, Column | str]) -> Selection:
    """A key is the name in the batch. A string names one of the user's columns or fields.

    ML vectors become dense float32 lists, at any depth. Timestamps are in UTC.
    """
    sources = [
        find_column(frame, each) if isinstance(each, str) else each for each in columns.values()
    ]
    with explained("read the DataFrame's columns"):
        schema = frame.select(*sources).schema
    expressions = []
    fields = []
    for index, (key, given) in enumerate(columns.items()):
        kind = schema[index].dataType
        name = given if isinstance(given, str) else key
        fields.append(pa.field(key, _arrow_type(kind, name)))
        values = converted(sources[index], kind, vector_conversion)
        expressions.append(values.cast(_spark_type(kind)).alias(f"c{index}"))
    return Selection(expressions, RowRestorer(pa.schema(fields)))


def find_column(frame: DataFrame, name: str) -> Column:
    """The user's column or field, even beside another whose name differs only by case."""
    top, *inner = require_column(frame.schema, name).path
    if frame.columns.count(top) > 1:
        raise SparkdlError(
            f'the DataFrame has several columns called "{top}", as a join can leave. Drop or '
            "rename all but one."
        )
    values = column(top)
    if [each.lower() for each in frame.columns].count(top.lower()) > 1:
        # Spark ignores case in a name, but a pattern can turn that off.
        values = F.struct(frame.colRegex(f"`(?-i){re.escape(top)}`"))[top]
    kind = frame.schema[top].dataType
    for field in inner:
        assert isinstance(kind, T.StructType)
        _check_field_names(kind, top)
        values = struct_fields(values, kind)[kind.names.index(field)]
        kind = kind[field].dataType
    return values


def struct_fields(values: Column, kind: T.StructType) -> list[Column]:
    """Each field of a struct, even where two names differ only by case."""
    if len({name.lower() for name in kind.names}) == len(kind):
        return [values[name] for name in kind.names]
    numbered = T.StructType(
        [T.StructField(f"f{index}", field.dataType) for index, field in enumerate(kind)]
    )
    return struct_fields(values.cast(numbered), numbered)


def converted(
    values: Column, kind: T.DataType, conversion_of: Callable[[T.DataType], Conversion | None]
) -> Column:
    """Converts the values of each type that has a conversion, at any depth.

    Any other user-defined type becomes what Spark stores for it.
    """

    def inside(each: Column, inner: T.DataType) -> Column:
        return converted(each, inner, conversion_of)

    if conversion := conversion_of(kind):
        return conversion(values)
    kinds = nested_types(kind)
    if not any(conversion_of(each) or isinstance(each, T.UserDefinedType) for each in kinds):
        return values
    if isinstance(kind, T.UserDefinedType):
        return inside(F.unwrap_udt(values), kind.sqlType())
    if isinstance(kind, T.ArrayType):
        return F.transform(values, lambda each: inside(each, kind.elementType))
    if isinstance(kind, T.MapType):
        return F.map_from_arrays(
            inside(F.map_keys(values), T.ArrayType(kind.keyType)),
            inside(F.map_values(values), T.ArrayType(kind.valueType)),
        )
    assert isinstance(kind, T.StructType)
    fields = [
        inside(each, field.dataType).alias(field.name)
        for each, field in zip(struct_fields(values, kind), kind, strict=True)
    ]
    return F.when(values.isNotNull(), F.struct(*fields))


def vector_conversion(kind: T.DataType, dtype: str = "float32") -> Conversion | None:
    """An ML vector becomes a dense array."""
    if not is_vector_type(kind):
        return None
    from pyspark.ml.functions import vector_to_array

    return lambda values: F.when(values.isNotNull(), vector_to_array(values, dtype))


def nested_types(kind: T.DataType) -> Iterator[T.DataType]:
    """The type, and all those inside it."""
    yield kind
    if isinstance(kind, T.ArrayType):
        yield from nested_types(kind.elementType)
    elif isinstance(kind, T.MapType):
        yield from nested_types(kind.keyType)
        yield from nested_types(kind.valueType)
    elif isinstance(kind, T.StructType):
        for field in kind:
            yield from nested_types(field.dataType)


def _spark_type(kind: T.DataType) -> T.DataType:
    """The type in which a column is sent: all of it nullable, and strings without a collation.

    Spark writes nulls into the fields of a null struct, which Arrow refuses for other fields.
    """
    if is_vector_type(kind):
        return T.ArrayType(T.FloatType())
    if isinstance(kind, T.UserDefinedType):
        return _spark_type(kind.sqlType())
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(_spark_type(kind.elementType))
    if isinstance(kind, T.MapType):
        return T.MapType(_spark_type(kind.keyType), _spark_type(kind.valueType))
    if isinstance(kind, T.StructType):
        return T.StructType([T.StructField(each.name, _spark_type(each.dataType)) for each in kind])
    return T.StringType() if isinstance(kind, T.StringType) else kind


def _arrow_type(kind: T.DataType, name: str) -> pa.DataType:
    """The type in which a collate sees a column. `name` is for messages."""
    if is_vector_type(kind):
        return VECTOR
    if isinstance(kind, T.UserDefinedType):
        return _arrow_type(kind.sqlType(), name)
    if isinstance(kind, T.ArrayType):
        return pa.list_(pa.field("element", _arrow_type(kind.elementType, name)))
    if isinstance(kind, T.MapType):
        return pa.map_(_arrow_type(kind.keyType, name), _arrow_type(kind.valueType, name))
    if isinstance(kind, T.StructType):
        _check_field_names(kind, name)
        return pa.struct({field.name: _arrow_type(field.dataType, name) for field in kind})
    if isinstance(kind, T.TimestampType):
        return pa.timestamp("us", "UTC")
    try:
        (field,) = to_arrow_schema(T.StructType([T.StructField("value", kind)]))
    except PySparkTypeError:
        raise _unusable(kind, name) from None
    # Arrow carries variants and geometries as structs of Spark's own encodings.
    if pa.types.is_struct(field.type):
        raise _unusable(kind, name)
    return field.type


def _unusable(kind: T.DataType, name: str) -> SparkdlError:
    return SparkdlError(
        f'the column "{name}" has the type {kind.simpleString()}, which a model cannot be given. '
        "Cast it to a number, a string, an array or a struct."
    )


def _check_field_names(kind: T.StructType, name: str) -> None:
    for field in kind.names:
        if kind.names.count(field) > 1:
            raise SparkdlError(
                f'the column "{name}" has several fields called "{field}". Rename all but one.'
            )
