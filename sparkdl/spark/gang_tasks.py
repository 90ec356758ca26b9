"""Watches the Spark tasks of one attempt, chiefly while they gather."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparkdl.errors import format_count
from sparkdl.gang.failures import NoSlots, PartialGang, StartPostponed
from sparkdl.gang.follower import CAUSE_WAIT_S
from sparkdl.gang.gang import StartedSlots
from sparkdl.report.waiting import Reminder
from sparkdl.spark.failures import explain_gang_failure
from sparkdl.spark.stages import FETCH_PERIODS, Stage
from sparkdl.spark.waits import describe_wait

if TYPE_CHECKING:
    from sparkdl.spark.cluster import Cluster

#: Spark is asked about the tasks no more often than this.
_ASK_EVERY_S = 1


class SlotsTaken(StartPostponed):
    """Another fit of this session has the rest of the slots."""


class ProfileUnmet(StartPostponed):
    """Spark has not found room for tasks with the resources that they asked for."""


@dataclass(frozen=True)
class StartLimits:
    tasks: int
    timeout_s: float
    #: How long tasks with a resource profile are waited for. None if they have none.
    profile_s: float | None
    recovering: bool


class GangTasks(StartedSlots):
    def __init__(
        self,
        cluster: "Cluster",
        stage: Stage[None],
        limits: StartLimits,
        on_gathered: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self.ended = stage.ended
        self.may_be_copied = not cluster.allows_barrier
        self.has_gathered = False
        #: Some of them, or of those that prepare their rows, are running.
        self.use_slots = False
        #: The executors of these tasks that the cluster is taking away.
        self.leaving: list[str] = []
        self._cluster = cluster
        self._stage = stage
        self._limits = limits
        self._on_gathered = on_gathered
        self._clock = clock
        self._reminder = Reminder(clock)
        self._waiting_since = self._last_asked = clock()
        #: How many tasks had joined, and whether another fit was busy, when Spark was last asked.
        self._last_seen = (0, False)

    def failure(self) -> Exception:
        return explain_gang_failure(self._stage.error)

    def gathered(self) -> None:
        self.has_gathered = True
        self.use_slots = True
        self._on_gathered()

    def reason_to_move(self) -> str | None:
        if not (self._cluster.settings.is_on("spark.decommission.enabled") and self._may_ask()):
            return None
        self.leaving = self._cluster.decommissioned(self._stage.jobs.executor_ids())
        return f"executor {self.leaving[0]} is being decommissioned." if self.leaving else None

    def check_start(self, joined: int, names: str) -> None:
        if not self._may_ask():
            return
        now = self._clock()
        running = self._stage.jobs.running_tasks()
        self.use_slots = bool(running or joined)
        another_is_busy = bool(self._cluster.turns.busy_others())
        has_changed = (joined, another_is_busy) != self._last_seen
        self._last_seen = (joined, another_is_busy)
        # While it holds no slot, a gang waits for its rows or its turn as long as those take.
        if has_changed or (not joined and (running or another_is_busy)):
            self._waiting_since = now
        waited_s = now - self._waiting_since - CAUSE_WAIT_S
        # Tasks that Spark has started may still be fetching files, or sorting their rows.
        if running < self._limits.tasks:
            self._check_unstarted(waited_s, joined, names, another_is_busy)
        if waited_s > self._limits.timeout_s * FETCH_PERIODS:
            raise NoSlots(self._overdue(joined, names, self._limits.timeout_s * FETCH_PERIODS))
        self._reminder.tell(lambda: self._describe_wait(joined, running, another_is_busy))

    def _check_unstarted(
        self, waited_s: float, joined: int, names: str, another_is_busy: bool
    ) -> None:
        limits = self._limits
        if another_is_busy:
            # The other fit may itself need a slot that this gang holds, as for a callback.
            if waited_s > limits.timeout_s:
                raise SlotsTaken
            return
        if limits.profile_s is not None and waited_s > limits.profile_s:
            raise ProfileUnmet
        if waited_s <= limits.timeout_s:
            return
        message = self._overdue(joined, names, limits.timeout_s)
        if self.may_be_copied:
            raise PartialGang(message, joined) if joined else NoSlots(message)
        # An executor that still unpacks its archives gets no task. After a failure, an executor
        # that gets none is more likely lost.
        if not joined and (limits.recovering or self._stage.is_crowded_out()):
            raise NoSlots(message)

    def _may_ask(self) -> bool:
        now = self._clock()
        if now - self._last_asked < _ASK_EVERY_S:
            return False
        self._last_asked = now
        return True

    def _overdue(self, joined: int, names: str, limit_s: float) -> str:
        tasks = self._limits.tasks
        started = f" (started: {names})" if joined else ""
        return (
            f"{format_count(tasks - joined, 'task')} of {tasks} did not start within "
            f"{limit_s:g} s{started}. Training needs all its task slots free at once. Add "
            "executors, lower clusterSize or set minClusterSize for a fit. If executors are slow "
            "to start, raise timeout."
        )

    def _describe_wait(self, joined: int, running: int, another_is_busy: bool) -> str:
        if joined:
            missing = format_count(self._limits.tasks - joined, "more task")
            return f"Waiting for Spark to start {missing} of {self._limits.tasks}."
        doing = "send the rows to the trainers" if running else "start the trainers"
        return describe_wait(doing, self._stage.jobs, another_is_busy)
