"""Keeps one evaluation of a DataFrame on the executors' disks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Generic, ParamSpec, TypeVar

from pyspark.sql import DataFrame

from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.spark.checkpointed import Checkpointed
from sparkdl.spark.failures import RowsLost, explained
from sparkdl.spark.turns import Turns
from sparkdl.spark.waits import announced

Summary = TypeVar("Summary")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: By default, Spark tries a task this often too.
_ATTEMPTS = 4


def repeated_if_rows_are_lost(query: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Executors may be lost after `StoredRows.frame` has found the rows whole.

    Spark then fails the query. So `query` must ask for that frame itself, each time it is called.
    """

    @wraps(query)
    def repeated(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for _ in range(_ATTEMPTS - 1):
            try:
                return query(*arguments, **options)
            except RowsLost as loss:
                log.warning("%s Trying again.", loss)
        return query(*arguments, **options)

    return repeated


class StoredRows(Generic[Summary]):
    """Making one evaluates the DataFrame. `close` frees the disk.

    It is a local checkpoint, because Spark would silently compute a cache's lost rows again.
    """

    def __init__(
        self, source: DataFrame, name: str, summarize: Callable[[DataFrame], Summary]
    ) -> None:
        """`name` is what messages call the source. `summarize` runs a query on all the rows."""
        self._source = source
        self._name = name
        self._summarize = summarize
        self._rows: Checkpointed | None = None
        self._closed = False
        self.summary = self._store()

    def frame(self, is_same: Callable[[Summary, Summary], bool]) -> DataFrame:
        """The rows, which are evaluated again if they have been released, or some have been lost.

        `is_same` then says from the old and the new summary whether the new rows will do.
        """
        assert not self._closed, "the stored rows have been freed"
        with explained(f"find the stored rows of {self._name}"):
            if self._rows and self._rows.is_whole():
                return self._rows.frame
        fate = "were lost with an executor" if self._rows else "went back with the executors"
        log.warning("Stored rows of %s %s. Reading it again.", self._name, fate)
        self.release()
        summary = self._store()
        if not is_same(self.summary, summary):
            self.release()
            raise SparkdlError(
                f"stored rows of {self._name} {fate}, and reading it again gave other rows or "
                "another order. Write it to parquet, and train on that."
            )
        self.summary = summary
        assert self._rows
        return self._rows.frame

    def release(self) -> None:
        """Frees the disk until the rows are needed again."""
        if self._rows:
            self._rows.free()
        self._rows = None

    def close(self) -> None:
        self._closed = True
        self.release()

    @repeated_if_rows_are_lost
    def _store(self) -> Summary:
        session = self._source.sparkSession
        doing = f"read {self._name}"
        with (
            explained(doing),
            Turns.of(session).busy(),
            announced(session, doing),
            ExitStack() as on_failure,
        ):
            self._rows = Checkpointed.of(self._source)
            on_failure.callback(self.release)
            summary = self._summarize(self._rows.frame)
            on_failure.pop_all()
        return summary
