"""Whether the cluster has the slots, the cores and the memory that a job needs."""

import re
import time
from collections.abc import Callable
from typing import Any

from pyspark import SparkContext

from sparkdl.errors import SparkdlError, format_count
from sparkdl.launch.footprint import Footprint
from sparkdl.logs import log, warn_once
from sparkdl.spark.memory import check_memory
from sparkdl.spark.session import is_local, task_cpus, task_slots

#: Executors that start together register within this of each other.
_SETTLING_S = 10


def wait_for_slots(
    context: SparkContext,
    needed: int,
    least: int,
    timeout_s: float,
    recovering: bool,
    give_up: Callable[[], bool],
) -> int:
    """Returns how many tasks to run. Spark itself would wait ten minutes, in silence."""
    if (
        not is_local(context)
        and context.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true"
    ):
        raise SparkdlError(
            "training is a barrier stage, which Spark does not run under dynamic allocation. Start "
            "the application with --conf spark.dynamicAllocation.enabled=false "
            f"{_settings_for(context, needed)}."
        )
    began = changed = time.monotonic()
    most = _most_slots(context)
    last_count = None
    while (slots := task_slots(context)) < needed and not give_up():
        now = time.monotonic()
        if slots != last_count:
            changed = now
        settled = slots > 0 and now - changed > min(_SETTLING_S, timeout_s)
        # A standalone master hands out all that it has at once, but replaces a lost executor later.
        complete = (most is not None and slots >= most) or (
            settled and _is_standalone(context) and not recovering
        )
        if slots >= least and (complete or settled):
            log.warning(
                "going on with %s in place of %d, at the same global batch.",
                format_count(slots, "executor"),
                needed,
            )
            return slots
        if complete or now - began > timeout_s:
            waited = "" if complete else f" after {timeout_s:g} s"
            more = (
                f"--master 'local[{needed * task_cpus(context)}]'"
                if is_local(context)
                else _settings_for(context, needed)
            )
            raise SparkdlError(
                f"too few task slots for clusterSize {needed}{waited}: need {needed}, have "
                f"{slots}. Lower clusterSize, set minClusterSize, or start Spark with {more}."
            )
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


def check_resources(context: SparkContext, footprint: Footprint, tasks: int, devices: int) -> None:
    """Warns if the executors have less memory or fewer cores than the trainers need."""
    if is_local(context):
        return
    cpus = task_cpus(context)
    all_cores = cpus * task_slots(context)
    executor_cores = int(context.getConf().get("spark.executor.cores", "0"))
    executor_cores = executor_cores or all_cores // _executors(context)
    tasks_per_executor = max(1, min(tasks, executor_cores // cpus))
    check_memory(context.getConf().get, footprint, devices * tasks_per_executor)
    useful_cores = max(footprint.cores * devices, min(executor_cores, all_cores // tasks))
    if cpus < useful_cores:
        settings = f"--conf spark.task.cpus={useful_cores}"
        if executor_cores < useful_cores:
            settings += f" --conf spark.executor.cores={useful_cores}"
        warn_once(
            f"each task has {format_count(cpus, 'core')} for {format_count(devices, 'trainer')}, "
            f"which could use {useful_cores}. Add {settings}."
        )


def _is_standalone(context: SparkContext) -> bool:
    return str(context.master).startswith(("spark://", "local"))


def _most_slots(context: SparkContext) -> int | None:
    """What there will be once all executors have registered, where the settings tell."""
    conf = context.getConf()
    cpus = task_cpus(context)
    if is_local(context):
        return 0
    if match := re.fullmatch(r"local-cluster\[\s*(\d+),\s*(\d+),.*", str(context.master)):
        return int(match[1]) * (int(match[2]) // cpus)
    if _is_standalone(context):
        return int(conf.get("spark.cores.max", "0")) // cpus or None
    if _executors(context) < int(conf.get("spark.executor.instances", "2")):
        return None
    return task_slots(context) or None


def _settings_for(context: SparkContext, tasks: int) -> str:
    cpus = task_cpus(context)
    count = (
        f"spark.cores.max={tasks * cpus}"
        if _is_standalone(context)
        else f"spark.executor.instances={tasks}"
    )
    return f"--conf {count} --conf spark.executor.cores={cpus}"


def _executors(context: Any) -> int:
    return max(1, int(context._jsc.sc().getExecutorIds().size()))
