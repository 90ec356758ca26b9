"""A Spark job in a thread of its own, which the driver can watch and cancel."""

import socket
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from pyspark import InheritableThread, SparkContext

from sparkdl.errors import SparkdlError
from sparkdl.spark.failures import explain

T = TypeVar("T")
#: An executor may take this many timeouts to fetch and unpack its files.
FETCH_PERIODS = 10


class Stage(Generic[T]):
    """`ended` becomes readable when it is over."""

    result: T

    def __init__(self, context: SparkContext, description: str, action: Callable[[], T]) -> None:
        self._context = context
        self._tag = f"sparkdl-{uuid.uuid4()}"
        self.error: Exception | None = None
        self.ended, self._running = socket.socketpair()
        self._thread = InheritableThread(self._run, args=(description, action), daemon=True)
        self._thread.start()

    def has_running_tasks(self) -> bool:
        tracker = self._context.statusTracker()
        job_ids = self._java().sc().statusTracker().getJobIdsForTag(self._tag)
        jobs = filter(None, map(tracker.getJobInfo, job_ids))
        stages = (tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds)
        return any(stage and stage.numActiveTasks for stage in stages)

    def is_crowded_out(self) -> bool:
        """Whether other jobs' tasks run while none of this one's does.

        A count of the slots cannot tell: it includes executors that still unpack their archives.
        """
        executors = self._java().sc().statusTracker().getExecutorInfos()
        return not self.has_running_tasks() and any(each.numRunningTasks() for each in executors)

    def close(self, patience_s: float = 2) -> None:
        # Tasks that have been hung up on end in a moment. Any that wait for a slot are cancelled.
        self._thread.join(patience_s)
        for _ in range(10):
            if self._thread.is_alive():
                with suppress(Exception):  # If the JVM has gone, an earlier error matters more.
                    self._context.cancelJobsWithTag(self._tag)
                self._thread.join(3)
        self.ended.close()

    def _java(self) -> Any:
        return self._context._jsc

    def _run(self, description: str, action: Callable[[], T]) -> None:
        with self._running:
            try:
                self._context.addJobTag(self._tag)
                self._context.setJobDescription(f"sparkdl: {description}")
                self.result = action()
            except Exception as error:
                self.error = error
            finally:
                _close_gateway_connection(self._context)


def run_within(context: SparkContext, timeout_s: float, doing: str, action: Callable[[], T]) -> T:
    """Runs a Spark job, and gives up if it gets no slot. `doing` is as for `explain`."""
    with closing(Stage(context, doing, action)) as stage:
        for periods in range(1, FETCH_PERIODS + 1):
            if wait([stage.ended], timeout_s):
                break
            if periods == FETCH_PERIODS or stage.is_crowded_out():
                cause = (
                    "no task slot was free"
                    if periods < FETCH_PERIODS
                    else "an executor is not ready"
                )
                raise SparkdlError(
                    f"Spark could not {doing} within {periods * timeout_s:g} s: {cause}. See what "
                    "else the application is running, or raise timeout."
                )
    if stage.error:
        raise explain(stage.error, doing)
    return stage.result


def _close_gateway_connection(context: Any) -> None:
    """Each Python thread has its own socket to the JVM, and a thread there, until it is closed."""
    with suppress(Exception):
        context._gateway._gateway_client.get_thread_connection().close()
