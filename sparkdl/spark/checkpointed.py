"""The rows of a DataFrame as a local checkpoint, which is lost with the executors that hold it."""

import gc
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, cast

from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkdl.spark.compat import local_checkpoint
from sparkdl.spark.failures import RowsLost, explain
from sparkdl.spark.session import close_gateway_connection, context_of, is_connect
from sparkdl.spark.settings import SparkSettings

#: Py4J tells the JVM within a second which of its objects Python has dropped.
_RELEASE_S = 1.5


class Checkpointed(ABC):
    """Making one may leave the evaluation to the first query of `frame`, which must read it all."""

    def __init__(self, source: DataFrame) -> None:
        self._session = source.sparkSession
        self._settings = SparkSettings.of(self._session)
        is_local = self._settings.is_local
        level = StorageLevel.DISK_ONLY if is_local else StorageLevel.DISK_ONLY_2
        eager = not _may_wait_for_query(self._session)
        # A DataFrame that has been run keeps its shuffle files for as long as it lives.
        self.frame = local_checkpoint(source.select("*"), level, eager)

    @staticmethod
    def of(source: DataFrame) -> "Checkpointed":
        return _OverConnect(source) if is_connect(source.sparkSession) else _InContext(source)

    @abstractmethod
    def is_whole(self) -> bool: ...

    @abstractmethod
    def free(self) -> None:
        """Call this last, and then drop this object and its `frame`."""


class _InContext(Checkpointed):
    def __init__(self, source: DataFrame) -> None:
        super().__init__(source)
        self._context: Any = context_of(self._session)
        self._rdd: Any = self.frame._jdf.queryExecution().logical().rdd()

    def is_whole(self) -> bool:
        if self._has_places():
            return True
        if not _may_wait_for_query(self._session):
            return False
        # The scheduler may have last looked when the job that has stored them began.
        self._session.range(1, numPartitions=1)._jdf.collect()
        return self._has_places()

    def _has_places(self) -> bool:
        """A stored partition's preferred places are the executors that have it.

        The scheduler looks them up anew after an executor's loss, and for each job.
        """
        scala = self._context._jsc.sc()
        partitions = range(self._rdd.getNumPartitions())
        return all(scala.getPreferredLocs(self._rdd, each).nonEmpty() for each in partitions)

    def free(self) -> None:
        # A context that has stopped has freed everything.
        if self._context._jsc is None:
            return
        # RDD.unpersist would log a warning that a checkpoint cannot be computed again.
        blocking = False
        with suppress(Py4JError):
            self._context._jsc.sc().unpersistRDD(self._rdd.id(), blocking)
        if self._settings.is_dynamic:
            threading.Thread(target=_free_shuffles, args=[self._session], daemon=True).start()


class _OverConnect(Checkpointed):
    def __init__(self, source: DataFrame) -> None:
        super().__init__(source)
        self._relation = cast(Any, self.frame._plan)
        # Without a session, pyspark's finalizer does nothing. Its call to the server expects a
        # single response, and now and then waits for ever.
        self._relation._spark_session = None

    def is_whole(self) -> bool:
        if self._settings.is_local:
            return True
        try:
            # Under a count, a limit reads one row of every partition.
            self.frame.limit(1).count()
        except PySparkException as error:
            if isinstance(explain(error, "count the rows"), RowsLost):
                return False
            raise
        return True

    def free(self) -> None:
        """The server then frees the disk in one of its garbage collections."""
        from pyspark.sql.connect.plan import RemoveRemoteCachedRelation

        client: Any = self._session.client
        # A session that has ended has freed everything.
        with suppress(Exception):
            client.execute_command(RemoveRemoteCachedRelation(self._relation).command(client))


def _may_wait_for_query(session: SparkSession) -> bool:
    """That saves a pass over the stored rows, which Spark makes just to count them.

    Until the query has ended, Spark would silently compute lost rows again. So there must be no
    executor that can be lost.
    """
    return SparkSettings.of(session).is_local and not is_connect(session)


def _free_shuffles(session: SparkSession) -> None:
    """Spark keeps an executor while it has shuffle files, and drops those only in a collection.

    By itself, it collects garbage every half hour.
    """
    time.sleep(_RELEASE_S)
    gc.collect()
    time.sleep(_RELEASE_S)
    # If the application has ended, its executors have gone.
    with suppress(Exception):
        jvm: Any = session._jvm
        jvm.java.lang.System.gc()
    close_gateway_connection(session)
