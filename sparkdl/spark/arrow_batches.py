"""Keeps the Arrow batches that Spark 3.5 sends to Python small.

Later versions limit a batch's bytes. Spark 3.5 limits only its rows, to 10,000, and that many
photos are more than the 2 GB that an Arrow column can hold.
"""

import operator
import threading
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.logs import log
from sparkdl.spark.compat import IS_SPARK_3
from sparkdl.spark.fields import column
from sparkdl.spark.selection import struct_fields

_MOST_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
#: The value that this module has given to _MOST_ROWS, which tells it from one of the user's.
_OWN_VALUE = "spark.sparkdl.arrow.maxRecordsPerBatch"
_BATCH_BYTES = 64 << 20
#: A number takes at most this much, and so does the offset of a text or a list.
_VALUE_BYTES = 16
#: What is assumed of a row that cannot be measured: one with bytes, and one with text or lists.
_FILE_ROW_BYTES = 1 << 20
_OTHER_ROW_BYTES = 1 << 16
#: A CrossValidator transforms in several threads.
_lowering = threading.Lock()


def in_small_batches(frame: DataFrame, sources: list[DataFrame]) -> DataFrame:
    """The frame, for a query of sparkdl's own. The user's session stays as it is.

    `sources` have the rows that the frame is made of. They are read once more, to find the largest.
    """
    if not IS_SPARK_3:
        return frame
    session: Any = frame.sparkSession
    rows = max(1, _BATCH_BYTES // max(map(_largest_row_bytes, sources)))
    if _is_at_most(session, rows):
        return frame
    copy = session._jsparkSession.cloneSession()
    copy.conf().set(_MOST_ROWS, str(rows))
    plan = frame._jdf.queryExecution().analyzed()
    return DataFrame(session._jvm.org.apache.spark.sql.Dataset.ofRows(copy, plan), session)


def limit_session_batches(frame: DataFrame) -> None:
    """For a frame whose rows go to Python later, in a query of the user's.

    Nothing may run yet, so this goes by the columns' types. The limit has to be the session's,
    since Spark reads it when that query runs. One that the user has set is kept.
    """
    if not IS_SPARK_3 or not (row_bytes := _assumed_bytes(frame.schema)):
        return
    rows = _BATCH_BYTES // row_bytes
    session = frame.sparkSession
    with _lowering:
        given = session.conf.get(_MOST_ROWS, None)
        is_users = given is not None and given != session.conf.get(_OWN_VALUE, None)
        if is_users or _is_at_most(session, rows):
            return
        session.conf.set(_MOST_ROWS, str(rows))
        session.conf.set(_OWN_VALUE, str(rows))
    log.info("Set %s to %d, since Spark 3.5 does not limit a batch's bytes.", _MOST_ROWS, rows)


def _is_at_most(session: Any, rows: int) -> bool:
    # Zero or less stands for no limit.
    return 0 < int(session.conf.get(_MOST_ROWS)) <= rows


def _assumed_bytes(kind: T.DataType) -> int:
    """It is 0 if all values have a fixed size."""
    if isinstance(kind, T.BinaryType):
        return _FILE_ROW_BYTES
    if isinstance(kind, T.StructType):
        return max((_assumed_bytes(each.dataType) for each in kind), default=0)
    if isinstance(kind, T.ArrayType):
        return max(_OTHER_ROW_BYTES, _assumed_bytes(kind.elementType))
    if isinstance(kind, T.MapType):
        return max(_OTHER_ROW_BYTES, _assumed_bytes(kind.valueType))
    return _OTHER_ROW_BYTES if isinstance(kind, T.StringType) else 0


def _largest_row_bytes(frame: DataFrame) -> int:
    if not _assumed_bytes(frame.schema):
        return _fixed_bytes(frame.schema)
    row = F.struct(*map(column, frame.columns))
    ((largest,),) = frame.agg(F.max(_bytes(row, frame.schema))).collect()
    return largest or _VALUE_BYTES


def _fixed_bytes(kind: T.DataType) -> int:
    """What a value takes in Arrow at most, without the contents of its texts, bytes and lists."""
    if isinstance(kind, T.StructType):
        return _VALUE_BYTES + sum(_fixed_bytes(each.dataType) for each in kind)
    return _VALUE_BYTES


def _bytes(values: Column, kind: T.DataType) -> Column:
    """What each value takes in Arrow at most, as a long."""
    fixed = F.lit(_fixed_bytes(kind)).cast("long")
    if not _assumed_bytes(kind):
        return fixed
    if isinstance(kind, T.StructType):
        fields = zip(struct_fields(values, kind), kind, strict=True)
        sizes = [
            _bytes(each, field.dataType) for each, field in fields if _assumed_bytes(field.dataType)
        ]
        return reduce(operator.add, sizes, fixed)
    if isinstance(kind, T.MapType):
        keys = _bytes(F.map_keys(values), T.ArrayType(kind.keyType))
        return keys + _bytes(F.map_values(values), T.ArrayType(kind.valueType))
    if not isinstance(kind, T.ArrayType):
        return F.coalesce(fixed + F.octet_length(values), fixed)
    element = kind.elementType
    if _assumed_bytes(element):
        total = F.aggregate(values, fixed, lambda so_far, each: so_far + _bytes(each, element))
    else:
        total = fixed + F.array_size(values).cast("long") * _fixed_bytes(element)
    return F.coalesce(total, fixed)
