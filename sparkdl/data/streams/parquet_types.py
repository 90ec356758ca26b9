"""The types of a parquet file's columns, as Spark reads them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl.data.streams.column_types import plain_type, with_inner_types

#: Under this key, a footer has the schema of the DataFrame that Spark has written, as JSON.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_DAY_TIME_INTERVALS = ("interval day", "interval hour", "interval minute", "interval second")


def plain_schema(reader: pq.ParquetFile) -> pa.Schema:
    """Each column has its `plain_type`, and Spark's timestamps and intervals have their meaning."""
    are_int96 = defaultdict(list)
    for leaf, path in enumerate(reader.reader.column_paths):
        column = reader.schema.column(leaf)
        if column.physical_type == "INT96" or column.logical_type.type == "TIMESTAMP":
            are_int96[path[0]].append(column.physical_type == "INT96")
    fields = []
    for field in reader.schema_arrow:
        fields.append((field.name, _in_utc(plain_type(field.type), iter(are_int96[field.name]))))
    written = (reader.metadata.metadata or {}).get(_SPARK_SCHEMA, b"")
    if b'"interval ' not in written:
        return pa.schema(fields)
    return pa.schema(list(_with_durations(pa.struct(fields), json.loads(written))))


def _in_utc(kind: pa.DataType, are_int96: Iterator[bool]) -> pa.DataType:
    """Spark's timestamps, of the type INT96, are in UTC. pyarrow gives them no zone.

    `are_int96` has an answer for each timestamp in the type, in their order.
    """
    if pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit, "UTC") if next(are_int96, False) else kind
    return with_inner_types(kind, lambda inner: _in_utc(inner, are_int96))


def _with_durations(kind: pa.DataType, written: Any) -> pa.DataType:
    """Spark stores a day-time interval as plain int64. `written` is the JSON of its own type.

    Another tool may have changed the columns and kept that JSON, so the two need not agree.
    """
    if not isinstance(written, dict):
        is_interval = kind == pa.int64() and str(written).startswith(_DAY_TIME_INTERVALS)
        return pa.duration("us") if is_interval else kind
    if pa.types.is_struct(kind):
        by_name = {field["name"]: field["type"] for field in written.get("fields", ())}
        inner_types = iter([by_name.get(field.name) for field in kind])
    elif pa.types.is_map(kind):
        inner_types = iter([written.get("keyType"), written.get("valueType")])
    else:
        inner_types = iter([written.get("elementType")])
    return with_inner_types(kind, lambda inner: _with_durations(inner, next(inner_types)))
