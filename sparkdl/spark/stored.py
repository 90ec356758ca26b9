"""Keeps one evaluation of a DataFrame on the executors' disks."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeVar

from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.sql import DataFrame

from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.spark.compat import local_checkpoint
from sparkdl.spark.failures import explained
from sparkdl.spark.session import context_of, is_local

Summary = TypeVar("Summary")


class StoredRows(Generic[Summary]):
    """Making one evaluates the DataFrame. `close` frees the disk.

    It is a local checkpoint, because Spark would silently compute a cache's lost rows again.
    """

    def __init__(
        self, source: DataFrame, name: str, summarize: Callable[[DataFrame], Summary]
    ) -> None:
        """`name` is what messages call the source. `summarize` runs a query on the stored rows."""
        self._source = source
        self._name = name
        self._summarize = summarize
        self._context: Any = context_of(source.sparkSession)
        self._closed = False
        self.summary = self._store()

    def frame(self, is_same: Callable[[Summary, Summary], bool]) -> DataFrame:
        """The rows, which are evaluated again if some have been lost with their executors.

        `is_same` then says from the old and the new summary whether the new rows will do.
        """
        assert not self._closed, "the stored rows have been freed"
        if self._is_whole():
            return self._frame
        log.warning("Stored rows of %s were lost with an executor. Reading it again.", self._name)
        self._free()
        summary = self._store()
        if not is_same(self.summary, summary):
            self._free()
            raise SparkdlError(
                f"stored rows of {self._name} were lost with an executor, and reading it again "
                "gave other rows or another order. Write it to parquet, and train on that."
            )
        self.summary = summary
        return self._frame

    def close(self) -> None:
        self._closed = True
        self._free()

    def _store(self) -> Summary:
        level = StorageLevel.DISK_ONLY if is_local(self._context) else StorageLevel.DISK_ONLY_2
        with explained(f"read {self._name}"), ExitStack() as on_failure:
            self._frame = local_checkpoint(self._source, level)
            self._rdd: Any = self._frame._jdf.queryExecution().logical().rdd()
            on_failure.callback(self._free)
            summary = self._summarize(self._frame)
            on_failure.pop_all()
        return summary

    def _is_whole(self) -> bool:
        """A stored partition's preferred places are the executors that have it.

        The scheduler looks them up anew after an executor's loss, and for each job. The first job
        to find them all is the summary's.
        """
        if self._rdd is None:
            return False
        scala = self._context._jsc.sc()
        partitions = range(self._rdd.getNumPartitions())
        return all(scala.getPreferredLocs(self._rdd, each).nonEmpty() for each in partitions)

    def _free(self) -> None:
        # A context that has stopped has freed everything.
        if self._rdd is not None and self._context._jsc is not None:
            # RDD.unpersist would log a warning that a checkpoint cannot be computed again.
            blocking = False
            with suppress(Py4JError):
                self._context._jsc.sc().unpersistRDD(self._rdd.id(), blocking)
        self._rdd = None
