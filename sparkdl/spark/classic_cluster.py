"""A cluster that is reached through a SparkContext."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkdl.gang.addresses import Network
from sparkdl.gang.channel import SlotListener, listen_for_slots
from sparkdl.gang.cores import usable_cores
from sparkdl.gang.packages import Packages
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.compat import IS_SPARK_3
from sparkdl.spark.executors import check_executors
from sparkdl.spark.resources import TaskResources
from sparkdl.spark.session import context_of, prepare_workers, scala_context, task_slots
from sparkdl.spark.task import SlotTask


class ClassicCluster(Cluster):
    def __init__(self, session: SparkSession) -> None:
        super().__init__(session)
        self._context = context_of(session)

    @property
    def allows_barrier(self) -> bool:
        return not self.settings.is_dynamic

    def is_running(self) -> bool:
        return self._context._jsc is not None and not scala_context(self._context).isStopped()

    def task_slots(self) -> int | None:
        # This also raises if the context has been stopped.
        slots = task_slots(self._context)
        return None if self.settings.is_dynamic else slots

    def driver_cores(self) -> int:
        return usable_cores()

    def executors(self) -> list[int] | None:
        if self.settings.is_dynamic:
            return None
        scala = scala_context(self._context)
        if cores := self.settings.executor_cores:
            return [cores] * int(scala.getExecutorIds().size())
        active_only = True
        found = scala.statusStore().executorList(active_only)
        # The list includes the driver, which has no cores.
        return list(filter(None, (found.apply(each).totalCores() for each in range(found.size()))))

    def age_s(self) -> float:
        return time.time() - self._context.startTime / 1000

    def decommissioned(self, executor_ids: Iterable[str]) -> list[str]:
        scheduler = scala_context(self._context).taskScheduler()
        state_of = scheduler.getExecutorDecommissionState
        return [each for each in sorted(executor_ids) if state_of(each).isDefined()]

    def prepare_executors(self, packages: Packages, timeout_s: float) -> None:
        prepare_workers(self._context)
        # Under dynamic allocation, the executors that will train have yet to start.
        if not self.settings.is_dynamic:
            check_executors(self._context, packages, timeout_s)

    def listen(self, network: Network) -> SlotListener:
        return listen_for_slots(network, *self._addresses())

    @contextmanager
    def sending(self, program: bytes, listener: SlotListener) -> Iterator[Callable[[], bytes]]:
        broadcast = self._context.broadcast(program)
        del program
        try:
            yield partial(getattr, broadcast, "value")
        finally:
            # If the JVM has gone, an earlier error matters more.
            with suppress(Exception):
                broadcast.destroy()

    def run_tasks(
        self, task: SlotTask, rows: DataFrame | None, resources: TaskResources | None
    ) -> None:
        profile: Any = self._profile(resources) if resources else None
        # In local mode a single task reads its rows without a shuffle, which a barrier forbids.
        is_alone = self.settings.is_local and task.spec.tasks == 1
        barrier = self.allows_barrier and not is_alone
        if rows is None:
            partitions = self._context.parallelize(range(task.spec.tasks), task.spec.tasks)
            stage = partitions.barrier() if self.allows_barrier else partitions
            tasks = stage.mapPartitions(lambda _: task(None))
            (tasks.withResources(profile) if profile else tasks).collect()
        elif profile and IS_SPARK_3:
            # Spark 3.5 takes a profile only for an RDD.
            query = self._map_rows(task, rows, None, barrier)._jdf.queryExecution()
            query.toRdd().withResources(profile._java_resource_profile).count()
        else:
            self._map_rows(task, rows, profile, barrier).collect()
