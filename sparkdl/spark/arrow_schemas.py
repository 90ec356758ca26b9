"""The Spark types of columns that Arrow has read from files."""

import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from sparkdl.data.streams.vectors import STORED_VECTOR

#: Spark lacks these, and takes a type that holds all their values.
_WIDER = {
    pa.uint8(): T.ShortType(),
    pa.uint16(): T.IntegerType(),
    pa.uint32(): T.LongType(),
    pa.uint64(): T.DecimalType(20, 0),
    pa.float16(): T.FloatType(),
}


def spark_type(kind: pa.DataType) -> T.DataType | None:
    """The type that Spark would read from parquet, or None if it has none."""
    if isinstance(kind, pa.BaseExtensionType):
        return spark_type(kind.storage_type)
    if kind == STORED_VECTOR:
        return VectorUDT()
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        element = spark_type(kind.value_type)
        return None if element is None else T.ArrayType(element)
    if pa.types.is_map(kind):
        key = spark_type(kind.key_type)
        value = spark_type(kind.item_type)
        return None if key is None or value is None else T.MapType(key, value)
    if pa.types.is_struct(kind):
        struct = spark_schema(kind)
        return struct if len(struct) == kind.num_fields else None
    if pa.types.is_fixed_size_binary(kind):
        return T.BinaryType()
    if pa.types.is_time(kind) or pa.types.is_nested(kind):
        return None
    try:
        return _WIDER.get(kind) or from_arrow_type(kind, prefer_timestamp_ntz=True)
    except PySparkTypeError:
        return None


def spark_schema(fields: pa.Schema | pa.StructType) -> T.StructType:
    """A field whose type Spark lacks is left out."""
    kinds = [(field.name, spark_type(field.type)) for field in fields]
    return T.StructType([T.StructField(name, kind) for name, kind in kinds if kind is not None])
