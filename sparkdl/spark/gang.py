"""A gang whose slots are the tasks of a barrier stage."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from pyspark import Broadcast, SparkContext
from pyspark.sql import DataFrame

from sparkdl.errors import SparkdlError, format_count
from sparkdl.launch.channel import Listener
from sparkdl.launch.failures import NoSlots
from sparkdl.launch.follower import CAUSE_WAIT_S
from sparkdl.launch.footprint import Footprint
from sparkdl.launch.gang import Gang, Layout, StartedSlots
from sparkdl.launch.slot import SlotSpec
from sparkdl.logs import log, warn_once
from sparkdl.spark.capacity import check_resources, wait_for_slots
from sparkdl.spark.executors import check_executors
from sparkdl.spark.failures import explain_gang_failure, explained
from sparkdl.spark.session import is_local, prepare_workers, task_cpus
from sparkdl.spark.stages import FETCH_PERIODS, Stage
from sparkdl.spark.task import SlotTask

#: While tasks are missing: how often Spark is asked about them, and how often the user is told.
_ASK_EVERY_S = 1
_TELL_EVERY_S = 15


class SparkGang(Gang):
    def __init__(
        self,
        context: SparkContext,
        layout: Layout,
        footprint: Footprint,
        rows: Callable[[int], DataFrame] | None,
    ) -> None:
        super().__init__(layout)
        self._context = context
        self._footprint = footprint
        self._rows = rows

    def _wait_for_slots(self, most: int, recovering: bool, give_up: Callable[[], bool]) -> int:
        return wait_for_slots(
            self._context,
            needed=most,
            least=self.layout.least_tasks,
            timeout_s=self.layout.network.timeout_s,
            recovering=recovering,
            give_up=give_up,
        )

    def _listen(self) -> Listener:
        network = self.layout.network
        if is_local(self._context):
            address = network.chosen_address() or "127.0.0.1"
            return Listener(address, address, network)
        conf = self._context.getConf()
        host = conf.get("spark.driver.host", "")
        try:
            if chosen := network.chosen_address():
                return Listener(chosen, chosen, network)
        except SparkdlError as error:
            warn_once(f"{error} The driver is reached at {host} instead.")
        return Listener(conf.get("spark.driver.bindAddress", host), host, network)

    def _cores_per_slot(self, tasks: int) -> int:
        # Spark grants a task one core by default, even when the whole machine is the job's.
        if is_local(self._context):
            return super()._cores_per_slot(tasks)
        return task_cpus(self._context)

    @contextmanager
    def _start(self, spec: SlotSpec, program: bytes, recovering: bool) -> Iterator[StartedSlots]:
        context = self._context
        prepare_workers(context)
        check_executors(context, spec.network.timeout_s)
        check_resources(context, self._footprint, spec.tasks, spec.devices)
        with explained("share out the records"):
            rows = self._rows(spec.tasks) if self._rows else None
        with explained("send the job to the executors"):
            broadcast = context.broadcast(program)
        # The broadcast keeps its copy on disk.
        del program
        try:
            task = SlotTask(spec, broadcast, spans_hosts=not is_local(context))
            with closing(Stage(context, "training", lambda: _run(context, task, rows))) as stage:
                yield _BarrierTasks(stage, spec, recovering, self._clock)
        finally:
            _destroy(broadcast)


def _run(context: SparkContext, task: SlotTask, rows: DataFrame | None) -> object:
    if rows is None:
        partitions = context.parallelize(range(task.spec.tasks), task.spec.tasks)
        return partitions.barrier().mapPartitions(lambda _: task(None)).collect()
    return rows.mapInArrow(lambda batches: task(batches), "none int", barrier=True).collect()


def _destroy(broadcast: "Broadcast[bytes]") -> None:
    # If the JVM has gone, an earlier error matters more.
    with suppress(Exception):
        broadcast.destroy()


class _BarrierTasks:
    def __init__(
        self, stage: Stage[object], spec: SlotSpec, recovering: bool, clock: Callable[[], float]
    ) -> None:
        self.ended = stage.ended
        self._stage = stage
        self._spec = spec
        self._recovering = recovering
        self._clock = clock
        self._waiting_since = self._last_asked = self._last_told = clock()

    def failure(self) -> Exception:
        return explain_gang_failure(self._stage.error)

    def check_start(self, joined: int, names: str) -> None:
        now = self._clock()
        if now - self._last_asked < _ASK_EVERY_S:
            return
        self._last_asked = now
        # Spark may take as long as it needs to prepare the rows.
        if not joined and self._stage.has_running_tasks():
            self._waiting_since = now
        limit_s = self._spec.network.timeout_s
        if self._may_be_fetching_files():
            limit_s *= FETCH_PERIODS
        missing = format_count(self._spec.tasks - joined, "task")
        if now - self._waiting_since > limit_s + CAUSE_WAIT_S:
            raise NoSlots(
                f"{missing} of {self._spec.tasks} did not start within {limit_s:g} s (started: "
                f"{names}). Training needs all its task slots free at once."
            )
        if now - max(self._waiting_since, self._last_told) > _TELL_EVERY_S:
            self._last_told = now
            log.info("Waiting for Spark to start %s.", missing)

    def _may_be_fetching_files(self) -> bool:
        # After a failure, an executor that gets no task is more likely lost than still starting.
        if self._recovering:
            return self._stage.has_running_tasks()
        return not self._stage.is_crowded_out()
