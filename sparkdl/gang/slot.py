"""One slot of a gang: it starts a process for each device, and relays for them."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait

from sparkdl.errors import SparkdlError
from sparkdl.gang.addresses import Network, reachable_address
from sparkdl.gang.allocator import huge_pages_environment
from sparkdl.gang.channel import Invitation, hang_up
from sparkdl.gang.failures import error_report, exit_report
from sparkdl.gang.program import WorkerSpec
from sparkdl.gang.protocol import (
    Begin,
    Frames,
    Gathered,
    Joined,
    addressee,
    encode,
    forward,
    receive,
    receive_frames,
)


@dataclass(frozen=True)
class SlotSpec:
    """What all the slots of one attempt have in common."""

    invitation: Invitation
    tasks: int
    devices: int
    virtual_world_size: int
    network: Network
    message_limit: int
    #: Variables for the trainers' processes.
    environment: dict[str, str]


class Slot:
    """Making one joins the gang, and closing it ends its trainers.

    The thread that calls `start` must live until `close`, since Linux ends the trainers with it.
    """

    def __init__(self, spec: SlotSpec, index: int) -> None:
        self._spec = spec
        self._ranks = list(range(index * spec.devices, (index + 1) * spec.devices))
        self._trainers: list[_Trainer] = []
        self._sending = threading.Lock()
        self._driver, self._address_towards_driver = spec.invitation.connect()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self._driver)
        self._peers: list[str] = []
        joined = Joined(self._ranks, os.uname().nodename, self._address_towards_driver)
        self._send_to_driver(encode(joined))

    def wait_for_gang(self) -> bool:
        """Returns True once all slots have joined, and False if the driver hangs up first.

        A second copy of a slot only ever sees the driver hang up, at the end of the attempt.
        """
        wait([self._driver])
        try:
            gathered = receive(self._driver)
        except (EOFError, OSError):
            return False
        assert isinstance(gathered, Gathered)
        self._peers = gathered.addresses
        return True

    def start(
        self,
        program: bytes,
        shards: str | None,
        staged: str = "",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """The trainers load the pickled `program`, but run it only once `relay` is called.

        Call `wait_for_gang` first. `environment` has this slot's own variables.
        """
        spec = self._spec
        address = spec.network.chosen_address()
        worker_spec = WorkerSpec(
            size=spec.tasks * spec.devices,
            virtual_world_size=spec.virtual_world_size,
            address=address or reachable_address(self._address_towards_driver, self._peers),
            network=spec.network,
            shards=shards,
            staged=staged,
            message_limit=spec.message_limit,
        )
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            **spec.environment,
            **(environment or {}),
            **huge_pages_environment(),
        }
        for rank in self._ranks:
            trainer = _Trainer(rank, variables, self._send_to_driver)
            self._cleanup.enter_context(closing(trainer))
            self._trainers.append(trainer)
            trainer.send([pickle.dumps(worker_spec), program])

    def relay(self, release_shards: Callable[[], object] = lambda: None) -> None:
        """Lets the program run, and returns when the driver hangs up.

        The driver first speaks to all trainers when they have met, and so have opened their shards.
        Then `release_shards` is called.
        """
        self._send_to_trainers(encode(Begin()))
        frames = self._receive_for_all()
        release_shards()
        while frames:
            self._send_to_trainers(frames)
            frames = self._receive_for_all()

    def fail(self, error: SparkdlError) -> None:
        """Reports an error of the slot's own, and returns when the driver hangs up."""
        self._send_to_driver(encode(error_report(error, self._ranks[0])))
        while self._receive_from_driver():
            pass

    def close(self) -> None:
        # The driver must not take the ending of the trainers for the cause of a failure.
        hang_up(self._driver)
        self._cleanup.close()

    def _receive_for_all(self) -> Frames | None:
        """Meanwhile it passes on the messages that are for one trainer."""
        while frames := self._receive_from_driver():
            rank = addressee(frames)
            if rank is None:
                break
            self._trainers[self._ranks.index(rank)].send(frames)
        return frames

    def _receive_from_driver(self) -> Frames | None:
        # A read has a time limit, but the driver may be silent for as long as training takes.
        wait([self._driver])
        try:
            return receive_frames(self._driver)
        except (EOFError, OSError):
            return None

    def _send_to_driver(self, frames: Frames) -> None:
        with self._sending:
            try:
                forward(self._driver, frames)
            except OSError:
                hang_up(self._driver)

    def _send_to_trainers(self, frames: Frames) -> None:
        for trainer in self._trainers:
            trainer.send(frames)


class _Trainer:
    """A trainer's process. Threads talk to it, so that a frozen one cannot hold up its slot."""

    def __init__(
        self, rank: int, environment: Mapping[str, str], on_message: Callable[[Frames], None]
    ) -> None:
        self._rank = rank
        self._on_message = on_message
        self._ours, self._theirs = Pipe()
        descriptor = self._theirs.fileno()
        self._process = subprocess.Popen(
            # Without -u, what the trainer has printed would be lost when it is killed.
            [sys.executable, "-u", "-m", "sparkdl.gang.worker", str(descriptor), str(rank)],
            env=environment,
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            stdout=2,
            # Ctrl-C on a terminal is for the driver to act on.
            start_new_session=True,
        )
        self._sender = ThreadPoolExecutor(1, "sparkdl-relay")
        self._threads = [
            threading.Thread(target=work, name="sparkdl-relay", daemon=True)
            for work in (self._wait_for_exit, self._relay)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, frames: Frames) -> None:
        """If the process has died, this does nothing, and its exit is reported."""
        self._sender.submit(forward, self._ours, frames)

    def close(self) -> None:
        self._process.kill()
        for thread in self._threads:
            thread.join()
        self._sender.shutdown()
        self._ours.close()
        self._theirs.close()

    def _wait_for_exit(self) -> None:
        self._process.wait()
        # It may have started processes of its own, such as a DataLoader's workers.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # One that has left its group may still hold the socket.
        hang_up(self._theirs)

    def _relay(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._on_message(receive_frames(self._ours))
        self._on_message(encode(exit_report(self._process.wait(), self._rank)))
