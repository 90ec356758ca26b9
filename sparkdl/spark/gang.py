"""A gang whose slots are the tasks of a Spark stage.

It is a barrier stage where Spark allows one. Elsewhere its tasks start one by one, and wait for
each other at the driver.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pyspark.sql import DataFrame

from sparkdl.gang.channel import SlotListener
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.gang import Client, Gang, Layout, StartedSlots
from sparkdl.gang.slot import SlotSpec
from sparkdl.logs import log
from sparkdl.spark.capacity import wait_for_slots
from sparkdl.spark.failures import explained
from sparkdl.spark.gang_resources import GangResources
from sparkdl.spark.gang_tasks import GangTasks, ProfileUnmet, SlotsTaken, StartLimits
from sparkdl.spark.stages import Stage
from sparkdl.spark.task import SlotTask
from sparkdl.spark.waits import announced

if TYPE_CHECKING:
    from sparkdl.spark.cluster import Cluster

#: A decommissioned executor ends when its tasks have, and its stored rows have moved.
_LEAVING_S = 60
_POLL_S = 0.2


@dataclass(frozen=True)
class GangJob:
    """What a gang on Spark needs to know of its job."""

    footprint: Footprint
    #: `rows(tasks)` has a partition for each task, which `sharding.write_shards` writes there.
    #: It is called for each attempt, since a later one may have fewer tasks.
    rows: Callable[[int], DataFrame] | None = None
    #: Frees the stored rows behind `rows`, which are then evaluated again when they are needed.
    release_rows: Callable[[], None] = lambda: None
    uses_gpus: bool = False
    #: The driver runs the user's code during the training, and that may start Spark jobs.
    has_callbacks: bool = False


class SparkGang(Gang):
    def __init__(self, cluster: "Cluster", layout: Layout, job: GangJob) -> None:
        super().__init__(layout)
        self._cluster = cluster
        self._job = job
        self._resources = GangResources(cluster, layout, job)
        #: It holds the present attempt's turn to gather its tasks, until they have gathered.
        self._turn = ExitStack()
        #: The tasks of the present attempt, once they have been asked for.
        self._tasks: GangTasks | None = None
        #: The decommissioned executors that the last attempt has left.
        self._leaving: list[str] = []

    def run(self, client: Client) -> bool:
        with self._cluster.turns.busy(when=self._uses_slots):
            return super().run(client)

    def _uses_slots(self) -> bool:
        tasks = self._tasks
        return tasks is not None and tasks.use_slots

    def _attempt(self, client: Client, most_tasks: int, failures: Sequence[RetryableError]) -> bool:
        turns = self._cluster.turns
        try:
            with self._turn:
                if not self._cluster.allows_barrier:
                    self._turn.enter_context(turns.gathering(client.wants_to_stop))
                return super()._attempt(client, most_tasks, failures)
        except SlotsTaken:
            turns.wait_until_one_ends(client.wants_to_stop)
            raise
        except ProfileUnmet:
            self._resources.give_up_profile()
            raise

    def _wait_for_slots(self, most: int, recovering: bool, give_up: Callable[[], bool]) -> int:
        # Stored rows on an executor that is about to end would cost a second restart.
        _wait_until(lambda: not self._cluster.decommissioned(self._leaving), _LEAVING_S, give_up)
        tasks = wait_for_slots(
            self._cluster,
            needed=most,
            least=self.layout.least_tasks,
            timeout_s=self.layout.network.timeout_s,
            recovering=recovering,
            give_up=give_up,
        )
        self._resources.choose(tasks, recovering, give_up)
        return tasks

    def _yield_slots(self, give_up: Callable[[], bool]) -> None:
        """Jobs that wait for each other come back at different times, so one gets all it needs."""
        settings = self._cluster.settings
        pause_s = random.SystemRandom().uniform(0, self.layout.network.timeout_s)
        if settings.is_dynamic:
            # Spark gives back only executors that are idle and have no stored rows.
            self._job.release_rows()
            pause_s += settings.idle_timeout_s
        log.info("Leaving the task slots to other jobs for %.0f s.", pause_s)
        _wait_until(lambda: False, pause_s, give_up)

    def _listen(self) -> SlotListener:
        return self._cluster.listen(self.layout.network)

    def _cores_per_slot(self, tasks: int) -> int:
        # Spark grants a task one core by default, even when the whole machine is the job's.
        if self._cluster.settings.is_local:
            return int(self.layout.cores or self._cluster.driver_cores()) // tasks
        return self._resources.threads

    @contextmanager
    def _start(
        self, listener: SlotListener, spec: SlotSpec, program: bytes, recovering: bool
    ) -> Iterator[StartedSlots]:
        cluster = self._cluster
        packages = self._job.footprint.packages
        cluster.prepare_executors(packages, spec.network.timeout_s)
        rows = None
        if self._job.rows:
            doing = "share out the records"
            with explained(doing), announced(cluster.session, doing):
                rows = self._job.rows(spec.tasks)
        with ExitStack() as stack:
            with explained("send the job to the executors"):
                read_program = stack.enter_context(cluster.sending(program, listener))
            # It has been copied to disk.
            del program
            task = SlotTask(spec, read_program, packages)
            run = partial(cluster.run_tasks, task, rows, self._resources.profile)
            stage = Stage(cluster.session, "training", run)
            limits = StartLimits(
                tasks=spec.tasks,
                timeout_s=spec.network.timeout_s,
                profile_s=self._resources.patience_s if self._resources.profile else None,
                recovering=recovering,
            )
            tasks = self._tasks = GangTasks(cluster, stage, limits, self._on_gathered, self._clock)
            with closing(stage):
                try:
                    yield tasks
                finally:
                    self._tasks = None
                    self._leaving = tasks.leaving
                    if not tasks.has_gathered:
                        # Tasks that still wait would take the slots of those that end.
                        stage.jobs.cancel()

    def _on_gathered(self) -> None:
        self._resources.keep_threads()
        self._turn.close()


def _wait_until(condition: Callable[[], bool], most_s: float, give_up: Callable[[], bool]) -> None:
    deadline = time.monotonic() + most_s
    while not (condition() or give_up()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
