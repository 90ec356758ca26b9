"""Whether the cluster has, or can get, the task slots that a job needs."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sparkdl.errors import SparkdlError, format_count
from sparkdl.gang.gang import warn_of_fewer
from sparkdl.logs import log
from sparkdl.spark.resources import TaskResources
from sparkdl.spark.settings import SparkSettings

if TYPE_CHECKING:
    from sparkdl.spark.cluster import Cluster

#: Executors that start together register within this of each other.
SETTLING_S = 10


def wait_for_slots(
    cluster: "Cluster",
    needed: int,
    least: int,
    timeout_s: float,
    recovering: bool,
    give_up: Callable[[], bool],
) -> int:
    """Returns how many tasks to run. Spark itself would wait ten minutes, in silence.

    Where the slots cannot be counted beforehand, it only refuses what the settings rule out.
    """
    settings = cluster.settings
    most = most_slots(settings)
    if cluster.task_slots() is None:
        tasks = needed if most is None else _make_do(settings, most, needed, least, waited="")
        _check_allocation_ratio(settings, tasks)
        return tasks
    began = changed = time.monotonic()
    last_count = None
    while (slots := cluster.task_slots() or 0) < needed and not give_up():
        now = time.monotonic()
        if slots != last_count:
            changed = now
        settled = slots > 0 and now - changed > min(SETTLING_S, timeout_s)
        # A standalone master hands out all that it has at once, but replaces a lost executor later.
        complete = (
            settings.is_local
            or (most is not None and slots >= most)
            or (settled and settings.is_standalone and not recovering)
        )
        if complete or (settled and slots >= least):
            return _make_do(settings, slots, needed, least, waited="")
        if now - began > timeout_s:
            return _make_do(settings, slots, needed, least, waited=f" after {timeout_s:g} s")
        if slots != last_count:
            log.info(
                "Waiting up to %g s for executors: %s of %d.",
                timeout_s,
                format_count(slots, "task slot"),
                needed,
            )
            last_count = slots
        time.sleep(0.2)
    return needed


def most_slots(settings: SparkSettings) -> int | None:
    """What there will be once all executors have registered, where the settings tell."""
    count = settings.most_executors
    cores = settings.executor_cores
    if count and cores:
        return count * TaskResources.default(settings).slots(settings, [cores])
    if settings.is_standalone:
        return int(settings.number("spark.cores.max")) // settings.task_cpus or None
    return None


def _make_do(settings: SparkSettings, slots: int, needed: int, least: int, waited: str) -> int:
    """Returns how many tasks to run on `slots`, or raises if those are too few."""
    if slots >= needed:
        return needed
    if slots < least:
        raise SparkdlError(
            f"too few task slots for clusterSize {needed}{waited}: need {needed}, have {slots}. "
            f"Lower clusterSize, set minClusterSize for a fit, or start Spark with "
            f"{settings.advice_for(needed)}."
        )
    warn_of_fewer(slots, "executor", needed)
    return slots


def _check_allocation_ratio(settings: SparkSettings, tasks: int) -> None:
    if not (settings.is_dynamic and settings.executor_cores):
        return
    per_executor = TaskResources.default(settings).slots(settings, [settings.executor_cores])
    slots = settings.executors_started_for(tasks, per_executor) * per_executor
    if slots < tasks:
        raise SparkdlError(
            f"training needs {tasks} task slots at once, but with an executorAllocationRatio of "
            f"{settings.allocation_ratio:g}, Spark would ask for only {slots}. Start Spark with "
            "--conf spark.dynamicAllocation.executorAllocationRatio=1."
        )
