"""One attempt at a training job: a barrier stage, followed from the driver."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Protocol

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

from sparkdl.config import CONNECTION_SOCKET
from sparkdl.engine.devices import usable_cores
from sparkdl.errors import SparkdlError, format_count
from sparkdl.launch.addresses import Network
from sparkdl.launch.channel import Listener
from sparkdl.launch.protocol import (
    Done,
    Event,
    Failed,
    Heartbeat,
    Hello,
    Joined,
    Message,
    Start,
    Stop,
    receive,
    send,
)
from sparkdl.launch.watchdog import Watchdog
from sparkdl.logs import log, warn_once
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.report.events import Progress
from sparkdl.spark.failures import RetryableError, explain, explained
from sparkdl.spark.session import is_local, task_cpus
from sparkdl.spark.sharding import ShardPlan, distribute
from sparkdl.spark.stages import FETCH_PERIODS, Stage
from sparkdl.spark.staging import ship
from sparkdl.spark.task import TrainingTask

#: How long a failure that only reports a lost peer waits for word of the real cause.
_CAUSE_WAIT_S = 5
_POLL_S = 0.25


@dataclass(frozen=True)
class Layout:
    tasks: int
    devices: int
    #: The trainers that the job asked for, which may be more than it has.
    virtual_world_size: int
    connection: int
    network: Network
    #: The largest file that a trainer may send.
    message_limit: int
    #: In local mode: the cores that this job has, if not all.
    cores: int | None = None
    #: Then an executor that gets no task is more likely lost than still starting.
    recovering: bool = False

    @property
    def trainers(self) -> int:
        return self.tasks * self.devices


class Client(Protocol):
    def start(self, trainers: list[Hello]) -> Start: ...
    def take(self, event: Event) -> None: ...
    def wants_to_stop(self) -> bool: ...


class NoSlots(RetryableError):
    """Spark has the executors, but did not start the tasks."""


def attempt(
    session: SparkSession,
    job: TrainingJob,
    deals: Sequence[ShardPlan],
    layout: Layout,
    client: Client,
) -> bool:
    """Returns True when every trainer is done, and False if the client has stopped them."""
    context = session.sparkContext
    with ExitStack() as stack:
        shipment = stack.enter_context(closing(ship(context, job, layout.network.timeout_s)))
        with explained("share out the records"):
            rows = (
                distribute(session, deals, layout.tasks, layout.devices, layout.virtual_world_size)
                if deals
                else None
            )
        listener = stack.enter_context(closing(_listen(context, layout.network)))
        task = TrainingTask(
            invitation=listener.invitation,
            job=shipment.packed,
            tasks=layout.tasks,
            devices=layout.devices,
            virtual_world_size=layout.virtual_world_size,
            network=layout.network,
            spans_hosts=not is_local(context),
            environment=_trainer_environment(context, layout),
        )
        stage = stack.enter_context(
            closing(Stage(context, "training", lambda: _run(context, task, rows)))
        )
        # Entered last, so closed first: hanging up is what ends the tasks.
        return stack.enter_context(closing(_Follower(listener, stage, layout, client))).follow()


def _run(context: SparkContext, task: TrainingTask, rows: DataFrame | None) -> object:
    if rows is None:
        return (
            context.parallelize(range(task.tasks), task.tasks)
            .barrier()
            .mapPartitions(lambda _: task(None))
            .collect()
        )
    return rows.mapInArrow(lambda batches: task(batches), "none int", barrier=True).collect()


class _Follower:
    def __init__(
        self, listener: Listener, stage: Stage[object], layout: Layout, client: Client
    ) -> None:
        self._listener, self._stage, self._layout, self._client = listener, stage, layout, client
        #: The ranks of each task that is connected.
        self._tasks: dict[Connection, list[int]] = {}
        self._joined = 0
        self._ready: dict[int, Hello] = {}
        self._done: set[int] = set()
        self._watchdog = Watchdog(layout.network.timeout_s)
        self._stopping = self._stopped = False
        self._suspected: tuple[RetryableError, float] | None = None
        self._busy = self._told = self._asked = time.monotonic()

    def follow(self) -> bool:
        while len(self._done) < self._layout.trainers and not self._stopped:
            doors = [self._listener.socket] if self._joined < self._layout.tasks else []
            ready = wait([*self._tasks, *doors, self._stage.ended], _POLL_S)
            speaking = [task for task in self._tasks if task in ready]
            for task in speaking:
                self._hear(task)
            if self._listener.socket in ready:
                self._admit()
            elif self._stage.ended in ready and not speaking:
                raise explain(self._stage.error or RuntimeError("its job ended early"), "train")
            if not self._stopping and self._client.wants_to_stop():
                self._stopping, self._stopped = True, len(self._ready) < self._layout.trainers
                self._tell(Stop())
            self._check_clocks()
        return not self._stopped

    def close(self) -> None:
        self._listener.close()
        for task in self._tasks:
            task.close()

    def _hear(self, task: Connection) -> None:
        try:
            message = receive(task, self._layout.message_limit)
        except (EOFError, OSError):
            who = self._watchdog.name(self._tasks.pop(task))
            task.close()
            self._suspect(
                RetryableError(f"the task of {who} was lost. See that executor's log."), over=True
            )
            return
        began = time.monotonic()
        if isinstance(message, Joined):
            self._tasks[task] = message.ranks
        self._handle(message)
        # While a large message came in, or was dealt with, no other could.
        if time.monotonic() - began > 1 or getattr(message, "model", None):
            self._watchdog.excuse()

    def _handle(self, message: Message) -> None:
        if isinstance(message, Joined | Heartbeat):
            self._watchdog.note(message)
        elif isinstance(message, Hello):
            self._ready[message.rank] = message
            if len(self._ready) == self._layout.trainers:
                self._tell(self._client.start([self._ready[rank] for rank in sorted(self._ready)]))
        elif isinstance(message, Done):
            self._done.add(message.rank)
            self._watchdog.dismiss(message.rank)
        elif isinstance(message, Stop):
            self._stopped = True
        elif isinstance(message, Failed):
            who = f"rank {message.rank} of {self._layout.trainers}, on {message.host}"
            text = f"training failed ({who}): {message.cause}"
            if not message.secondary:
                raise RetryableError(text) if message.transient else SparkdlError(text)
            self._suspect(RetryableError(text))
        elif not isinstance(message, Start):
            self._watchdog.under_way |= isinstance(message, Progress)
            self._client.take(message)

    def _tell(self, message: Message) -> None:
        for task in self._tasks:
            with suppress(OSError):
                send(task, message)

    def _admit(self) -> None:
        if task := self._listener.accept():
            self._tasks[task] = []
            self._joined += 1
            if self._joined == self._layout.tasks:
                self._listener.close()

    def _suspect(self, error: RetryableError, over: bool = False) -> None:
        """`over` says that it is nearer to the cause than another trainer's complaint."""
        if not self._suspected or (over and str(self._suspected[0]).startswith("training failed")):
            self._suspected = error, time.monotonic() + _CAUSE_WAIT_S

    def _check_clocks(self) -> None:
        now, layout = time.monotonic(), self._layout
        if self._suspected:
            if now > self._suspected[1]:
                raise self._suspected[0]
        elif self._joined == layout.tasks:
            if complaint := self._watchdog.complaint():
                raise RetryableError(complaint)
        elif now - self._asked > 1:
            self._asked = now
            # Spark may take as long as it needs to prepare a DataFrame.
            if not self._joined and self._stage.has_running_tasks():
                self._busy = now
            running = (
                self._stage.has_running_tasks()
                if self._layout.recovering
                else not self._stage.is_crowded_out()
            )
            limit = layout.network.timeout_s * (FETCH_PERIODS if running else 1)
            missing = format_count(layout.tasks - self._joined, "task")
            if now - self._busy > limit + _CAUSE_WAIT_S:
                here = self._watchdog.name(rank for ranks in self._tasks.values() for rank in ranks)
                raise NoSlots(
                    f"{missing} of {layout.tasks} did not start within "
                    f"{limit:g} s (started: {here}). Training needs all its "
                    "task slots free at once."
                )
            if now - max(self._busy, self._told) > 15:
                self._told = now
                log.info("Waiting for Spark to start %s.", missing)


def _listen(context: SparkContext, network: Network) -> Listener:
    conf = context.getConf()
    host = "127.0.0.1" if is_local(context) else conf.get("spark.driver.host", "")
    try:
        if chosen := network.chosen_address():
            return Listener(chosen, chosen, network)
    except SparkdlError as error:
        if is_local(context):
            raise
        warn_once(f"{error} The driver is reached at {host} instead.")
    return Listener(
        host if is_local(context) else conf.get("spark.driver.bindAddress", host), host, network
    )


def _trainer_environment(context: SparkContext, layout: Layout) -> dict[str, str]:
    # Spark grants a task one core by default, even when the whole machine is the job's.
    cores = (
        (layout.cores or usable_cores()) // layout.tasks
        if is_local(context)
        else task_cpus(context)
    )
    threads = str(max(1, cores // layout.devices))
    environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    if layout.connection == CONNECTION_SOCKET:
        environment["NCCL_IB_DISABLE"] = "1"
    return environment
