"""Reads CaffeOnSpark's SequenceFiles as a DataFrame. Only their keys pass through Python."""

from functools import partial
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from sparkdl.errors import BadRecord, SparkdlError
from sparkdl.models.caffe.formats.sequence_keys import Key, parse_key
from sparkdl.spark.session import prepare_workers
from sparkdl.spark.sharding import ROW_BITS
from sparkdl.storage.paths import display

_KEY_SCHEMA = "id string, label string, channels int, height int, width int, encoded boolean"
RECORD_SCHEMA = f"{_KEY_SCHEMA}, data binary"


class SequenceFiles:
    """Their records, in the columns of RECORD_SCHEMA.

    If `skips_bad_records`, a record whose key cannot be read has no data. Otherwise it is an error.
    """

    def __init__(self, session: SparkSession, uri: str, skips_bad_records: bool) -> None:
        prepare_workers(session.sparkContext)
        self._session = session
        self._pairs = _pairs(session, uri).withColumn("place", F.monotonically_increasing_id())
        self._name = display(uri)
        self._parse = partial(_parse, self._name, skips_bad_records)

    def records(self) -> DataFrame:
        parse = F.udf(self._parse, f"{_KEY_SCHEMA}, is_good boolean", useArrow=False)
        parsed = self._pairs.select(parse("key", "place").alias("key"), "value")
        fields = [F.col("key")[name].alias(name) for name in Key._fields]
        return parsed.select(*fields, F.when(F.col("key.is_good"), F.col("value")).alias("data"))

    def first(self, count: int) -> DataFrame:
        """A limit on `records` would cut off the Python worker, which then prints a traceback."""
        rows = []
        for key, value, place in self._first_pairs(count):
            *fields, is_good = self._parse(key, place)
            rows.append((*fields, value if is_good else None))
        parallel = self._session.sparkContext.parallelize(rows, 1)
        return self._session.createDataFrame(parallel, RECORD_SCHEMA, verifySchema=False)

    def _first_pairs(self, count: int) -> list[Row]:
        try:
            return self._pairs.take(count)
        except Py4JJavaError as error:
            cause = error.java_exception.getCause()
            if cause is None or cause.getClass().getName() != "java.lang.ClassCastException":
                raise
            raise SparkdlError(
                f"{self._name} is not one of CaffeOnSpark's SequenceFiles, whose keys and values "
                "are BytesWritables. Write it with `sparkdl convert`."
            ) from None


def _pairs(session: Any, uri: str) -> DataFrame:
    """The bytes of each `key` and `value`.

    Spark takes a BytesWritable for a Java bean, and so reads it with no code of ours. Hadoop's
    format for raw bytes would accept other classes too, but it misreads records under BZip2.
    """
    if session.version.startswith("3.5.0"):
        # That release refuses a bean with a property that cannot be set (SPARK-45081).
        pairs = session.sparkContext.sequenceFile(uri).map(_only_bytes)
        frame: DataFrame = session.createDataFrame(pairs, "key binary, value binary")
        return frame
    jvm = session._jvm
    writable = jvm.org.apache.hadoop.io.BytesWritable._java_lang_class
    pairs = session._jsc.sequenceFile(uri, writable, writable)
    encoders = jvm.org.apache.spark.sql.Encoders
    encoder = encoders.tuple(encoders.bean(writable), encoders.bean(writable))
    held = DataFrame(session._jsparkSession.createDataset(pairs.rdd(), encoder).toDF(), session)
    return held.select(_contents(F.col("_1")).alias("key"), _contents(F.col("_2")).alias("value"))


def _only_bytes(pair: tuple[Any, Any]) -> list[bytes | bytearray | None]:
    return [each if isinstance(each, bytes | bytearray) else None for each in pair]


def _contents(writable: Column) -> Column:
    """A copy of the used part of its buffer, which Hadoop fills again for the next record."""
    return writable["bytes"].substr(F.lit(1), writable["length"])


def _parse(name: str, skip: bool, key: bytes | bytearray | None, place: int) -> tuple[Any, ...]:
    """The key's fields, and whether it could be read."""
    try:
        return (*parse_key(bytes(key or b"")), True)
    except BadRecord as error:
        split, number = divmod(place, 1 << ROW_BITS)
        where = f"{number + 1} of split {split + 1}"
        if not skip:
            raise BadRecord(f"{name}, record {where}: {error}") from None
        return (*Key(where, "0"), False)
