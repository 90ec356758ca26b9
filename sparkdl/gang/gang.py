"""A gang runs a program on several slots at once, and starts it again after a failure."""

import pickle
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sparkdl.config import CONNECTION_SOCKET, Config
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.gang.addresses import Network
from sparkdl.gang.channel import Invitation, SlotListener
from sparkdl.gang.cores import usable_cores
from sparkdl.gang.failures import NoSlots, PartialGang, RetryableError, StartPostponed
from sparkdl.gang.follower import Follower
from sparkdl.gang.program import Program
from sparkdl.gang.protocol import Event, Fetched
from sparkdl.gang.slot import SlotSpec
from sparkdl.logs import log


class Client(Protocol):
    """The driver's side of a program. The thread that runs the gang makes all these calls."""

    def program(self) -> Program:
        """The program for the next attempt."""

    def meet(self, facts: list[dict[str, Any]]) -> dict[str, Any]:
        """Answers `Worker.meet`. The facts are in rank order, and the answer goes to all ranks."""

    def take(self, event: Event) -> Fetched | None:
        """Takes what a rank has sent, and answers a Fetch. Each rank's events come in order."""

    def wants_to_stop(self) -> bool:
        """Before an attempt's first meeting, True ends it at once. Later, the ranks are asked."""

    def rewind(self) -> str:
        """Prepares for a restart, and says from where, in words such as "iteration 30"."""


@dataclass(frozen=True)
class Layout:
    """The size of a gang, and how it deals with failures."""

    #: The slots, and the trainers in each.
    tasks: int
    devices: int
    #: The trainers that the job asked for, which may be more than it has.
    virtual_world_size: int
    connection: int
    network: Network
    #: The fewest slots that the job goes on with.
    least_tasks: int
    max_restarts: int
    #: The most bytes that a trainer may send in one field of an event.
    message_limit: int
    #: The cores of a gang that runs on this machine, if it may not use them all.
    cores: int | None = None

    @staticmethod
    def of(conf: Config, message_limit: int, cores: int | None = None) -> "Layout":
        least_tasks = conf.minClusterSize or conf.clusterSize
        if least_tasks > conf.clusterSize:
            raise SettingError(
                f"minClusterSize is {least_tasks}, above clusterSize, {conf.clusterSize}. Lower it."
            )
        return Layout(
            tasks=conf.clusterSize,
            devices=conf.devices,
            virtual_world_size=conf.clusterSize * conf.devices,
            connection=conf.connection,
            network=Network(conf.networkInterface, conf.portRange, conf.timeout),
            least_tasks=least_tasks,
            max_restarts=conf.maxRestarts,
            message_limit=message_limit,
            cores=cores,
        )

    @property
    def trainers(self) -> int:
        return self.tasks * self.devices


class StartedSlots(ABC):
    """The slots of one attempt, as whatever runs them sees them."""

    #: It becomes readable if they end before the driver has hung up.
    ended: socket.socket
    #: A second copy of a slot may be started at any time, and must be kept idle.
    may_be_copied = False

    @abstractmethod
    def failure(self) -> Exception:
        """Why they have ended."""

    @abstractmethod
    def check_start(self, joined: int, names: str) -> None:
        """Raises if the rest are overdue. `names` lists the ranks of the `joined` slots."""

    def gathered(self) -> None:  # noqa: B027
        """Hears that all slots have joined."""

    def reason_to_move(self) -> str | None:
        """A sentence, if a slot's machine is about to be taken away."""
        return None


class Gang(ABC):
    """A subclass says how many slots there are, and starts them."""

    def __init__(self, layout: Layout, clock: Callable[[], float] = time.monotonic) -> None:
        self.layout = layout
        self._clock = clock

    def run(self, client: Client) -> bool:
        """Returns True when the program has finished on every rank, and False if it was stopped."""
        failures: list[RetryableError] = []
        most_tasks = self.layout.tasks
        while True:
            try:
                return self._attempt(client, most_tasks, failures)
            except StartPostponed:
                continue
            except PartialGang as failure:
                if failure.started >= self.layout.least_tasks:
                    warn_of_fewer(failure.started, "executor", most_tasks)
                    most_tasks = failure.started
                    continue
                failures.append(failure)
            except RetryableError as failure:
                failures.append(failure)
            # Its frames would keep the attempt's plans, and so their shuffle files, alive.
            failures[-1].__traceback__ = None
            # Another job may hold the rest of the slots, and wait for ours.
            yields = isinstance(failures[-1], PartialGang)
            # A cluster may go on counting a machine for minutes after it is out of reach.
            is_miscounted = isinstance(failures[-1], NoSlots) and not yields
            shrinks = is_miscounted and most_tasks > self.layout.least_tasks
            if shrinks:
                most_tasks -= 1
            never_started = all(isinstance(each, NoSlots) for each in failures)
            is_hopeless = never_started and not (shrinks or yields)
            if len(failures) > self.layout.max_restarts or is_hopeless:
                raise _giving_up(failures)
            log.warning(
                "%s\nRestarting from %s (restart %d of %d).",
                failures[-1],
                client.rewind(),
                len(failures),
                self.layout.max_restarts,
            )
            if yields:
                self._yield_slots(client.wants_to_stop)

    def _yield_slots(self, give_up: Callable[[], bool]) -> None:  # noqa: B027
        """Leaves the cluster to other jobs for a while."""

    @abstractmethod
    def _wait_for_slots(self, most: int, recovering: bool, give_up: Callable[[], bool]) -> int:
        """Returns how many slots to start, from `layout.least_tasks` to `most`."""

    @abstractmethod
    def _listen(self) -> SlotListener:
        """Listens where the slots can reach the driver."""

    @abstractmethod
    def _start(
        self, listener: SlotListener, spec: SlotSpec, program: bytes, recovering: bool
    ) -> AbstractContextManager[StartedSlots]:
        """Runs a `Slot` for each of `spec.tasks`. Leaving the context waits for them to end."""

    def _cores_per_slot(self, tasks: int) -> int:
        """By default, the slots share this machine."""
        return (self.layout.cores or usable_cores()) // tasks

    def _attempt(self, client: Client, most_tasks: int, failures: Sequence[RetryableError]) -> bool:
        recovering = bool(failures)
        with ExitStack() as stack:
            with _restarting_after(failures):
                tasks = self._wait_for_slots(most_tasks, recovering, client.wants_to_stop)
                if client.wants_to_stop():
                    return False
                layout = replace(self.layout, tasks=tasks)
                listener = stack.enter_context(closing(self._listen()))
                spec = self._slot_spec(layout, listener.invitation)
                program = pickle.dumps(client.program(), protocol=5)
                started = stack.enter_context(self._start(listener, spec, program, recovering))
                # It may be hundreds of megabytes, which need not be held while the job runs.
                del program
            may_restart = len(failures) < layout.max_restarts
            with closing(Follower(listener, started, layout, client, self._clock)) as follower:
                return follower.follow(may_restart)

    def _slot_spec(self, layout: Layout, invitation: Invitation) -> SlotSpec:
        threads = str(max(1, self._cores_per_slot(layout.tasks) // layout.devices))
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        if layout.connection == CONNECTION_SOCKET:
            environment["NCCL_IB_DISABLE"] = "1"
        return SlotSpec(
            invitation=invitation,
            tasks=layout.tasks,
            devices=layout.devices,
            virtual_world_size=layout.virtual_world_size,
            network=layout.network,
            message_limit=layout.message_limit,
            environment=environment,
        )


def warn_of_fewer(count: int, noun: str, wanted: int) -> None:
    log.warning(
        "going on with %s in place of %d, at the same global batch.",
        format_count(count, noun),
        wanted,
    )


@contextmanager
def _restarting_after(failures: Sequence[RetryableError]) -> Iterator[None]:
    """An error that prevents a restart must not hide why there had to be one."""
    try:
        yield
    except SparkdlError as error:
        if not failures or isinstance(error, RetryableError):
            raise
        raise type(error)(f"{failures[0]}\nIt could not be restarted: {error}") from None


def _giving_up(failures: Sequence[RetryableError]) -> SparkdlError:
    if len(failures) == 1:
        return SparkdlError(str(failures[0]))
    return SparkdlError(
        f"{failures[0]}\nIt gave up after {format_count(len(failures) - 1, 'restart')} "
        f"(maxRestarts). The last failure was: {failures[-1]}"
    )
