"""Chooses what the tasks of each attempt ask for, and warns of what Spark cannot be asked for."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sparkdl.errors import format_count
from sparkdl.gang.gang import Layout
from sparkdl.logs import log
from sparkdl.spark.capacity import SETTLING_S
from sparkdl.spark.memory import check_memory
from sparkdl.spark.resources import (
    TaskResources,
    Wish,
    best_resources,
    leaving_a_core,
    warn_of_few_cores,
)

if TYPE_CHECKING:
    from sparkdl.spark.cluster import Cluster
    from sparkdl.spark.gang import GangJob

#: An executor that has been asked for may take this long to register.
_EXECUTOR_START_S = 60


class GangResources:
    """A profile is only a wish. A job that Spark could run without it never fails for it."""

    def __init__(self, cluster: "Cluster", layout: Layout, job: "GangJob") -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._layout = layout
        self._job = job
        self._default = TaskResources.default(self._settings)
        #: The resources of the next attempt's tasks, if they are not Spark's default.
        self.profile: TaskResources | None = None
        #: The threads of each task's trainers together.
        self.threads = self._default.cores
        self._has_trained = False

    @property
    def patience_s(self) -> float:
        """How long Spark may take to find room for tasks with a profile."""
        # Dynamic allocation starts new executors for a profile, perhaps once old ones have gone.
        idle_s = self._settings.idle_timeout_s if self._settings.is_dynamic else 0
        return min(self._layout.network.timeout_s, idle_s + _EXECUTOR_START_S)

    def choose(self, tasks: int, recovering: bool, give_up: Callable[[], bool]) -> None:
        if self._settings.is_local:
            return
        executors = self._executors(tasks, recovering, give_up)
        chosen = self._default
        if executors and self._cluster.allows_profiles:
            chosen = best_resources(self._settings, executors, self._wish(tasks))
        if not self._has_trained:
            self.threads = chosen.cores
            self._warn(chosen, executors, tasks)
        # Dynamic allocation runs other jobs on other executors than those of a profile.
        if executors and self._job.has_callbacks and not self._settings.is_dynamic:
            chosen = leaving_a_core(chosen, self._settings, executors, tasks)
        self.profile = None if chosen == self._default else chosen

    def keep_threads(self) -> None:
        """Sums depend on the number of threads, so a restart has as many, whatever its cores."""
        self._has_trained = True

    def give_up_profile(self) -> None:
        assert self.profile
        log.warning(
            "Spark found no room within %g s for tasks with %s each. Going on with its default. "
            "Set spark.task.cpus to choose the cores yourself, without this wait.",
            self.patience_s,
            format_count(self.profile.cores, "core"),
        )
        self._cluster.forgo_profiles()

    def _wish(self, tasks: int) -> Wish:
        devices = self._layout.devices
        # A job that has been given a share of the cores, such as a trial, runs beside others.
        shares = self._layout.cores is not None
        return Wish(
            tasks=tasks,
            gpus=devices if self._job.uses_gpus else 0,
            most_cores=self._job.footprint.cores * devices if shares else None,
        )

    def _executors(self, tasks: int, recovering: bool, give_up: Callable[[], bool]) -> list[int]:
        """The cores of each executor that the tasks can count on. Empty if that is not known."""
        settings = self._settings
        count = settings.most_executors or (tasks if settings.is_dynamic else 0)
        planned = [settings.executor_cores] * count if settings.executor_cores else []
        present = self._cluster.executors()
        if present is None:
            return planned
        if max(present, default=0) <= settings.task_cpus:
            return present
        # The executors that have registered first would get all the tasks, with few cores each.
        wished = best_resources(settings, planned, self._wish(tasks))
        if recovering:
            wished = self.profile or self._default
        limit_s = self.patience_s if planned or recovering else SETTLING_S
        deadline = time.monotonic() + limit_s - (0 if recovering else self._cluster.age_s())
        while time.monotonic() < deadline and not give_up():
            if (planned or recovering) and wished.slots(settings, present) >= tasks:
                break
            time.sleep(0.2)
            present = self._cluster.executors() or []
        return present

    def _warn(self, chosen: TaskResources, executors: list[int], tasks: int) -> None:
        devices = self._layout.devices
        footprint = self._job.footprint
        largest = max(executors, default=self._settings.executor_cores or chosen.cores)
        tasks_per_executor = max(1, min(tasks, chosen.slots(self._settings, [largest])))
        settings = {**self._settings.values, "spark.task.cpus": str(chosen.cores)}
        check_memory(settings.get, footprint, devices * tasks_per_executor)
        if executors and self._layout.cores is None:
            warn_of_few_cores(chosen.cores, footprint.cores * devices, devices, executors, tasks)
