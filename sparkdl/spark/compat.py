"""What differs between the versions of Spark, behind functions that work on all of them.

Two larger differences have modules of their own: `arrow_udfs` and `arrow_batches`.
"""

import json
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyspark
from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from sparkdl.errors import SparkdlError

#: Such as (3, 5).
SPARK_VERSION = tuple(int(part) for part in pyspark.__version__.split(".")[:2])
IS_SPARK_3 = SPARK_VERSION < (4, 0)


def refuse_old_connect(session_or_frame: object) -> None:
    """Before Spark 4.0, pyspark.ml does not work over Connect."""
    if IS_SPARK_3 and type(session_or_frame).__module__.startswith("pyspark.sql.connect"):
        raise SparkdlError(
            "sparkdl works over Spark Connect from Spark 4.0 on, and this is pyspark "
            f"{pyspark.__version__}. Upgrade Spark, or use a classic session (spark-submit, or "
            "pyspark without --remote)."
        )


def local_checkpoint(frame: DataFrame, level: StorageLevel, eager: bool = True) -> DataFrame:
    """Returns the frame's rows as the executors store them: now if `eager`, or else when read."""
    if not IS_SPARK_3:
        return frame.localCheckpoint(eager=eager, storageLevel=level)
    # Spark 3.5 takes no level here, but lets one be set until the rows are computed.
    stored = frame.localCheckpoint(eager=False)
    context: Any = frame.sparkSession.sparkContext
    rdd = stored._jdf.queryExecution().logical().rdd()
    rdd.persist(context._getJavaStorageLevel(level))
    if eager:
        # A job on the RDD itself would run without the session's SQL settings.
        stored.count()
        rdd.doCheckpoint()
    return stored


def is_cancellation(java_exception: Any) -> bool:
    """Whether the exception says that a job was cancelled."""
    if IS_SPARK_3:
        # Spark 3.5 gives this error no condition.
        return re.match(r"Job \d+ cancelled", str(java_exception.getMessage())) is not None
    # Only Spark's own exceptions have a condition.
    with suppress(Py4JError):
        return bool(java_exception.getCondition() == "SPARK_JOB_CANCELLED")
    return False


def to_arrow(frame: DataFrame) -> pa.Table:
    """Collects the rows."""
    if not IS_SPARK_3:
        return frame.toArrow()
    schema = to_arrow_schema(frame.schema)
    batches = frame._collect_as_arrow()  # type: ignore[operator]
    return pa.Table.from_batches(batches).cast(schema) if batches else schema.empty_table()


def from_arrow(session: SparkSession, table: pa.Table) -> DataFrame:
    """For a small table of numbers, booleans and text. Reading it needs no Python worker."""
    if not IS_SPARK_3:
        return session.createDataFrame(table)
    # Spark 3.5 takes Arrow only through pandas, which cannot tell NaN from null.
    kind = T.ArrayType(from_arrow_schema(table.schema))
    rows = F.from_json(F.lit(json.dumps(table.to_pylist())), kind, {"mode": "FAILFAST"})
    return session.range(1, numPartitions=1).select(F.inline(rows))


def parse_type(ddl: str) -> T.DataType:
    """From text such as "score float"."""
    return T._parse_datatype_string(ddl) if IS_SPARK_3 else T.DataType.fromDDL(ddl)


def to_nullable(schema: T.StructType) -> T.StructType:
    """The schema in which any value may be null, at any depth."""
    return T.StructType([T.StructField(each.name, _nullable(each.dataType)) for each in schema])


def _nullable(kind: T.DataType) -> T.DataType:
    if isinstance(kind, T.ArrayType):
        return T.ArrayType(_nullable(kind.elementType))
    if isinstance(kind, T.MapType):
        return T.MapType(_nullable(kind.keyType), _nullable(kind.valueType))
    return to_nullable(kind) if isinstance(kind, T.StructType) else kind


def array_position(values: Column, wanted: Column) -> Column:
    """Counts from 1. The function of this name in pyspark 3.5 takes only a literal."""
    return F.call_function("array_position", values, wanted)
