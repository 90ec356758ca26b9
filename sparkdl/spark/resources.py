"""The cores and GPUs that each task of a gang asks Spark for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.resource import (
    ExecutorResourceRequests,
    ResourceProfile,
    ResourceProfileBuilder,
    TaskResourceRequests,
)

from sparkdl.errors import format_count
from sparkdl.logs import warn_once
from sparkdl.spark.settings import SparkSettings


@dataclass(frozen=True)
class TaskResources:
    """Any other than Spark's default are asked for with a resource profile."""

    cores: int
    gpus: float

    @staticmethod
    def default(settings: SparkSettings) -> "TaskResources":
        return TaskResources(settings.task_cpus, settings.amounts_for("task").get("gpu", 0))

    def slots(self, settings: SparkSettings, executors: Sequence[int]) -> int:
        """How many such tasks can run at once. `executors` has the cores of each."""
        counts = [cores // self.cores for cores in executors]
        if self.gpus and settings.executor_gpus:
            counts = [min(count, int(settings.executor_gpus / self.gpus)) for count in counts]
        return sum(counts)


@dataclass(frozen=True)
class Wish:
    """What the tasks of a gang could use."""

    tasks: int
    #: For each task.
    gpus: int
    #: For each task. None means as many as there are.
    most_cores: int | None


def best_resources(settings: SparkSettings, executors: Sequence[int], wish: Wish) -> TaskResources:
    """The most that each task can have while all run at once on executors with these cores."""

    def fits(resources: TaskResources) -> bool:
        return resources.slots(settings, executors) >= wish.tasks

    best = TaskResources.default(settings)
    with_gpus = replace(best, gpus=wish.gpus)
    if best.gpus < wish.gpus <= settings.executor_gpus and fits(with_gpus):
        best = with_gpus
    if settings.get("spark.task.cpus") is not None:
        return best
    most_cores = wish.most_cores or max(executors, default=1)
    with_cores = (replace(best, cores=cores) for cores in range(most_cores, 1, -1))
    return next(filter(fits, with_cores), best)


def build_profile(settings: SparkSettings, resources: TaskResources) -> ResourceProfile:
    """A profile does not inherit GPUs or other custom resources, so it repeats their settings."""
    for_tasks = TaskResourceRequests().cpus(resources.cores)
    for name, amount in (settings.amounts_for("task") | {"gpu": resources.gpus}).items():
        if amount:
            for_tasks.resource(name, float(amount))
    builder = ResourceProfileBuilder().require(for_tasks)
    # Only dynamic allocation starts executors for a profile.
    amounts = settings.amounts_for("executor") if settings.is_dynamic else {}
    if amounts:
        for_executors = ExecutorResourceRequests().cores(settings.executor_cores or resources.cores)
        for name, amount in amounts.items():
            script = settings.get(f"spark.executor.resource.{name}.discoveryScript") or ""
            vendor = settings.get(f"spark.executor.resource.{name}.vendor") or ""
            for_executors.resource(name, int(amount), script, vendor)
        builder.require(for_executors)
    return builder.build


def leaving_a_core(
    resources: TaskResources, settings: SparkSettings, executors: Sequence[int], tasks: int
) -> TaskResources:
    """One core less for each task, if the gang would leave none for any other Spark job."""
    takes_all = resources.cores * tasks >= sum(executors)
    if takes_all and resources.cores > settings.task_cpus:
        return replace(resources, cores=resources.cores - 1)
    return resources


def warn_of_few_cores(
    cores: int, needed_cores: int, devices: int, executors: Sequence[int], tasks: int
) -> None:
    """A task has `cores`, and needs `needed_cores` to keep its `devices` trainers supplied."""
    executor_cores = max(executors)
    useful_cores = max(needed_cores, min(executor_cores, sum(executors) // tasks))
    # An even share that the executors cannot be cut into is of no use.
    while useful_cores > needed_cores and sum(each // useful_cores for each in executors) < tasks:
        useful_cores -= 1
    if cores >= useful_cores:
        return
    flags = f"--conf spark.task.cpus={useful_cores}"
    if executor_cores < useful_cores:
        flags += f" --conf spark.executor.cores={useful_cores}"
    warn_once(
        f"each task has {format_count(cores, 'core')} for {format_count(devices, 'trainer')}, "
        f"which could use {useful_cores}. Add {flags}."
    )
