"""Reads CaffeOnSpark's SequenceFiles as a DataFrame. Only their keys pass through Python."""

from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkdl.errors import BadRecord
from sparkdl.models.caffe.formats.sequence_keys import Key, parse_key
from sparkdl.spark.session import prepare_workers
from sparkdl.spark.sharding import ROW_BITS
from sparkdl.storage.paths import display

_KEY_SCHEMA = "id string, label string, channels int, height int, width int, encoded boolean"
RECORD_SCHEMA = f"{_KEY_SCHEMA}, data binary"
#: A stored BytesWritable begins with its length, in this many bytes.
_LENGTH_BYTES = 4


class SequenceFiles:
    """Their records, in the columns of RECORD_SCHEMA.

    If `skips_bad_records`, a record whose key cannot be read has no data. Otherwise it is an error.
    """

    def __init__(self, session: SparkSession, uri: str, skips_bad_records: bool) -> None:
        prepare_workers(session.sparkContext)
        self._session = session
        self._pairs = _pairs(session, uri).withColumn("place", F.monotonically_increasing_id())
        self._parse = partial(_parse, display(uri), skips_bad_records)

    def records(self) -> DataFrame:
        parse = F.udf(self._parse, f"{_KEY_SCHEMA}, is_good boolean", useArrow=False)
        parsed = self._pairs.select(parse("key", "place").alias("key"), "value")
        fields = [F.col("key")[name].alias(name) for name in Key._fields]
        return parsed.select(*fields, F.when(F.col("key.is_good"), F.col("value")).alias("data"))

    def first(self, count: int) -> DataFrame:
        """A limit on `records` would cut off the Python worker, which then prints a traceback."""
        rows = []
        for key, value, place in self._pairs.take(count):
            *fields, is_good = self._parse(key, place)
            rows.append((*fields, value if is_good else None))
        parallel = self._session.sparkContext.parallelize(rows, 1)
        return self._session.createDataFrame(parallel, RECORD_SCHEMA, verifySchema=False)


def _pairs(session: Any, uri: str) -> DataFrame:
    """The columns `key` and `value`, which are null where they are not a BytesWritable.

    Hadoop gives each as the bytes that it has stored, whatever their class and compression. Spark
    takes the object that holds them for a Java bean, and so reads it with no code of ours.
    """
    jvm = session._jvm
    holder = jvm.org.apache.hadoop.io.BytesWritable._java_lang_class
    reader = jvm.org.apache.hadoop.mapred.SequenceFileAsBinaryInputFormat._java_lang_class
    pairs = session._jsc.hadoopFile(uri, reader, holder, holder)
    encoders = jvm.org.apache.spark.sql.Encoders
    encoder = encoders.tuple(encoders.bean(holder), encoders.bean(holder))
    held = DataFrame(session._jsparkSession.createDataset(pairs.rdd(), encoder).toDF(), session)
    return held.select(_contents(F.col("_1")).alias("key"), _contents(F.col("_2")).alias("value"))


def _contents(holder: Column) -> Column:
    """The holder's buffer is longer than what it holds."""
    length = holder["length"] - _LENGTH_BYTES
    stated = F.conv(F.hex(F.substring(holder["bytes"], 1, _LENGTH_BYTES)), 16, 10).cast("long")
    return F.when(stated == length, holder["bytes"].substr(F.lit(_LENGTH_BYTES + 1), length))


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
