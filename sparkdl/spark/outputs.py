"""Writes a job's output folder, so that a failed job leaves what was there as it was."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from sparkdl.errors import DiskFull, SparkdlError, suggest
from sparkdl.spark.failures import explained
from sparkdl.spark.staging import shares_folder
from sparkdl.spark.storage import HadoopStorage, spark_uri
from sparkdl.storage.drafts import drafting, scratch_beside
from sparkdl.storage.paths import absolute, display, local_path
from sparkdl.storage.protection import (
    ReadPaths,
    prepare_output_folder,
    refuse_existing,
)

_BUILT_IN = ("json", "parquet", "orc")
#: Spark reads a row group of parquet at once, so those of images are kept small.
_ROW_GROUP_BYTES = 32 << 20


class OutputFolder:
    def __init__(
        self, session: SparkSession, path: str, overwrite: bool, by_spark: bool = True
    ) -> None:
        """With `by_spark`, Spark writes it, so a plain path is on Spark's default file system."""
        self._session = session
        self._storage = HadoopStorage(session)
        self.path = self._storage.spark_path(path) if by_spark else absolute(path)
        self._overwrite = overwrite

    def check(self, read: ReadPaths) -> None:
        """Fails now if the write would fail, or if it would change what the job reads."""
        prepare_output_folder(self._storage, self.path, read, self._overwrite)

    def check_format(self, format: str, schema: StructType) -> None:
        """Fails now if Spark cannot write `schema` in `format`, by writing an empty table."""
        if format.lower() in _BUILT_IN:
            return
        with scratch_beside(self._storage, self.path) as scratch:
            try:
                write_frame(self._session.createDataFrame([], schema), format, scratch)
            except DiskFull:
                raise
            except SparkdlError as error:
                hint = suggest(format, _BUILT_IN) or " Use json, parquet or orc."
                raise SparkdlError(
                    f'the output cannot be written as "{format}".{hint} {error}'
                ) from None

    @contextmanager
    def drafting(self) -> Iterator[str]:
        """Gives a free path, whose content becomes the output unless the block raises."""
        try:
            with drafting(self._storage, self.path) as draft:
                yield draft
                self._refuse_existing()
        except DiskFull:
            raise DiskFull(
                f"cannot write {display(self.path)}: No space left on device. The output's disk is "
                "full, or that of Spark's scratch folder (spark.local.dir). Free some space, or "
                "use another disk."
            ) from None

    def write(self, frame: DataFrame, format: str) -> None:
        with self.drafting() as draft:
            write_frame(frame, format, draft)

    def _refuse_existing(self) -> None:
        if not self._overwrite:
            refuse_existing(self._storage, self.path, "-output")


def write_frame(frame: DataFrame, format: str, path: str) -> None:
    with explained("write the output"):
        if local_path(path) and not shares_folder(frame.sparkSession.sparkContext, path):
            _write_on_driver(frame, format.lower(), path)
        else:
            writer = frame.write.format(format).option("parquet.block.size", _ROW_GROUP_BYTES)
            writer.save(spark_uri(path))


def in_small_partitions(frame: DataFrame) -> DataFrame:
    """Prepares a frame for `toLocalIterator`, so that the driver holds few rows at a time.

    The shuffle also lets the frame's own tasks run side by side. It loses the rows' order.
    """
    return frame.repartition(frame.sparkSession.sparkContext.defaultParallelism * 16)


def _write_on_driver(frame: DataFrame, format: str, path: str) -> None:
    """Writes to the driver's disk, where Spark would leave each part on an executor's."""
    if format not in ("json", "parquet"):
        raise SparkdlError(
            "the executors cannot see the output's folder, and the driver writes only json and "
            "parquet. Give -output a Hadoop URI, or a path that all hosts share."
        )
    os.makedirs(path)
    part = os.path.join(path, f"part-00000.{format}")
    if format == "json":
        _write_json(frame, part)
    else:
        _write_parquet(frame, part)
    Path(path, "_SUCCESS").touch()


def _write_json(frame: DataFrame, path: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        for line in in_small_partitions(frame).toJSON().toLocalIterator():
            file.write(f"{line}\n")


def _write_parquet(frame: DataFrame, path: str) -> None:
    import pyarrow.parquet as pq
    from pyspark.sql.pandas.types import to_arrow_schema

    streams = in_small_partitions(frame.mapInArrow(_as_streams, "stream binary"))
    schema = to_arrow_schema(frame.schema)
    with pq.ParquetWriter(path, schema) as writer:
        for row in streams.toLocalIterator():
            table = pa.ipc.open_stream(row.stream).read_all()
            writer.write_table(table.cast(schema))


def _as_streams(batches: Iterable[Any]) -> Iterator[Any]:
    """Packs each Arrow batch into one row of bytes, which the driver need not convert."""
    for batch in batches:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        yield pa.record_batch([pa.array([sink.getvalue().to_pybytes()])], ["stream"])
