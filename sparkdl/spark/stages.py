"""A Spark job in a thread of its own, which the driver can watch and cancel."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import wait
from typing import Generic, TypeVar

from pyspark import InheritableThread
from pyspark.sql import SparkSession

from sparkdl.errors import SparkdlError
from sparkdl.report.waiting import Reminder
from sparkdl.spark.failures import explain
from sparkdl.spark.jobs import TaggedJobs
from sparkdl.spark.session import close_gateway_connection, is_connect
from sparkdl.spark.turns import Turns
from sparkdl.spark.waits import describe_wait

T = TypeVar("T")
#: An executor may take this many timeouts to fetch and unpack its files.
FETCH_PERIODS = 10
_POLL_S = 1


class Stage(Generic[T]):
    """`ended` becomes readable when it is over."""

    result: T

    def __init__(self, session: SparkSession, description: str, action: Callable[[], T]) -> None:
        self._session = session
        self.jobs = TaggedJobs.of(session)
        self.error: Exception | None = None
        self.ended, self._running = socket.socketpair()
        # The job keeps the tags and the group of this thread, so that the user can cancel it.
        self._users_tags = set(session.getTags()) if is_connect(session) else set()
        thread = threading.Thread if is_connect(session) else InheritableThread
        self._thread = thread(target=self._run, args=(description, action), daemon=True)
        self._thread.start()

    def is_crowded_out(self) -> bool:
        """Whether other jobs' tasks run while none of this one's does.

        A count of the slots cannot tell: it includes executors that still unpack their archives.
        """
        return not self.jobs.running_tasks() and self.jobs.others_are_running()

    def close(self, patience_s: float = 2) -> None:
        # Tasks that have been hung up on end in a moment. Any that wait for a slot are cancelled.
        self._thread.join(patience_s)
        for _ in range(10):
            if self._thread.is_alive():
                self.jobs.cancel()
                self._thread.join(3)
        self.ended.close()

    def _run(self, description: str, action: Callable[[], T]) -> None:
        session = self._session
        with self._running:
            try:
                for tag in self._users_tags:
                    session.addTag(tag)
                if not is_connect(session):
                    session.sparkContext.setJobDescription(f"sparkdl: {description}")
                with self.jobs.tagging():
                    self.result = action()
            except Exception as error:
                self.error = error
            finally:
                close_gateway_connection(session)


def run_within(session: SparkSession, timeout_s: float, doing: str, action: Callable[[], T]) -> T:
    """Runs a Spark job, and gives up if it gets no slot. `doing` is as for `explain`."""
    turns = Turns.of(session)
    reminder = Reminder()
    began = time.monotonic()
    with closing(Stage(session, doing, action)) as stage:
        while not wait([stage.ended], min(_POLL_S, timeout_s)):
            reminder.tell(lambda: describe_wait(doing, stage.jobs, bool(turns.busy_others())))
            if turns.busy_others():
                began = time.monotonic()
            waited_s = time.monotonic() - began
            if waited_s > timeout_s and stage.is_crowded_out():
                raise _overdue(doing, timeout_s, "no task slot was free")
            if waited_s > timeout_s * FETCH_PERIODS:
                raise _overdue(doing, timeout_s * FETCH_PERIODS, "an executor is not ready")
    if stage.error:
        raise explain(stage.error, doing)
    return stage.result


def _overdue(doing: str, limit_s: float, cause: str) -> SparkdlError:
    return SparkdlError(
        f"Spark could not {doing} within {limit_s:g} s: {cause}. See what else the application is "
        "running, or raise timeout."
    )
