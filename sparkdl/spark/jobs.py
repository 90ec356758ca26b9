"""The Spark jobs of one piece of work, which another thread can watch and cancel."""

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

from sparkdl.spark.session import context_of, is_connect


class TaskCounts(NamedTuple):
    """The tasks of the stages that are under way."""

    total: int = 0
    done: int = 0
    running: int = 0


class TaggedJobs(ABC):
    def __init__(self) -> None:
        self._tag = f"sparkdl-{uuid.uuid4()}"

    @staticmethod
    def of(session: SparkSession) -> "TaggedJobs":
        return _ConnectJobs(session) if is_connect(session) else _ClassicJobs(session)

    @abstractmethod
    def tagging(self) -> AbstractContextManager[None]:
        """The jobs are those that this thread starts inside the block."""

    @abstractmethod
    def counts(self) -> TaskCounts: ...

    @abstractmethod
    def cancel(self) -> None:
        """Cancels those that are running now. If Spark has gone, so have they."""

    def running_tasks(self) -> int:
        """For callers that poll, since counting the finished tasks too may cost more."""
        return self.counts().running

    def others_are_running(self) -> bool:
        """Whether the application is known to run tasks of other jobs."""
        return False

    def may_have_other_clients(self) -> bool:
        """Whether the application may run jobs that this process cannot see."""
        return False

    def lacks_executors(self) -> bool:
        """Whether the application is known to have none."""
        return False

    def executor_ids(self) -> set[str]:
        """The executors that are known to have got tasks of the stages under way."""
        return set()


class _ClassicJobs(TaggedJobs):
    def __init__(self, session: SparkSession) -> None:
        super().__init__()
        self._context: Any = context_of(session)

    @contextmanager
    def tagging(self) -> Iterator[None]:
        self._context.addJobTag(self._tag)
        try:
            yield
        finally:
            with suppress(Exception):  # If the JVM has gone, an earlier error matters more.
                self._context.removeJobTag(self._tag)

    def counts(self) -> TaskCounts:
        stages = self._active_stages()
        return TaskCounts(
            total=sum(stage.numTasks for stage in stages),
            done=sum(map(self._done_tasks, stages)),
            running=self._running_in(stages),
        )

    def running_tasks(self) -> int:
        return self._running_in(self._active_stages())

    def cancel(self) -> None:
        with suppress(Exception):
            self._context.cancelJobsWithTag(self._tag)

    def others_are_running(self) -> bool:
        executors = self._scala.statusTracker().getExecutorInfos()
        return sum(each.numRunningTasks() for each in executors) > self.running_tasks()

    def lacks_executors(self) -> bool:
        return not self._scala.isLocal() and bool(self._scala.getExecutorIds().isEmpty())

    def executor_ids(self) -> set[str]:
        found = set()
        for stage in self._active_stages():
            store = self._scala.statusStore()
            tasks = store.taskList(stage.stageId, stage.currentAttemptId, stage.numTasks)
            found |= {tasks.apply(index).executorId() for index in range(tasks.size())}
        return found

    @property
    def _scala(self) -> Any:
        return self._context._jsc.sc()

    def _running_in(self, stages: list[Any]) -> int:
        return sum(self._count_tasks(stage, "RUNNING") for stage in stages)

    def _done_tasks(self, stage: Any) -> int:
        """Spark drops finished tasks from a very long list, and its own count is then higher."""
        return max(int(stage.numCompletedTasks), self._count_tasks(stage, "SUCCESS"))

    def _count_tasks(self, stage: Any, status: str) -> int:
        """A stage's own counts may be ten seconds old, but its list of tasks is current."""
        api = self._context._jvm.org.apache.spark.status.api.v1
        offset, limit = 0, stage.numTasks
        order, statuses = api.TaskSorting.ID, [api.TaskStatus.valueOf(status)]
        tasks = self._scala.statusStore().taskList(
            stage.stageId, stage.currentAttemptId, offset, limit, order, statuses
        )
        return int(tasks.size())

    def _active_stages(self) -> list[Any]:
        tracker = self._context.statusTracker()
        job_ids = self._scala.statusTracker().getJobIdsForTag(self._tag)
        jobs = filter(None, map(tracker.getJobInfo, job_ids))
        own = {stage for job in jobs for stage in job.stageIds}
        active = own.intersection(tracker.getActiveStageIds())
        return list(filter(None, map(tracker.getStageInfo, active)))


class _ConnectJobs(TaggedJobs):
    def __init__(self, session: SparkSession) -> None:
        super().__init__()
        self._session = session
        self._counts = TaskCounts()

    @contextmanager
    def tagging(self) -> Iterator[None]:
        thread = threading.current_thread()

        def on_progress(stages: Iterable[Any] | None, inflight_tasks: int, **_: object) -> None:
            # Each query of the session calls this, in the thread that waits for that query.
            if threading.current_thread() is thread:
                active = [stage for stage in stages or () if not stage.done]
                self._counts = TaskCounts(
                    total=sum(stage.num_tasks for stage in active),
                    done=sum(stage.num_completed_tasks for stage in active),
                    running=inflight_tasks,
                )

        session: Any = self._session
        session.addTag(self._tag)
        session.registerProgressHandler(on_progress)
        try:
            yield
        finally:
            session.removeProgressHandler(on_progress)
            session.removeTag(self._tag)

    def counts(self) -> TaskCounts:
        return self._counts

    def cancel(self) -> None:
        with suppress(Exception):
            self._session.interruptTag(self._tag)

    def may_have_other_clients(self) -> bool:
        return True
