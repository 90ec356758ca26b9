"""What runs in each of a gang's processes, and what it is given there."""

import os
import queue
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from sparkdl.errors import SparkdlError
from sparkdl.gang.addresses import Network
from sparkdl.gang.failures import RetryableError, error_report
from sparkdl.gang.protocol import (
    Answer,
    Arrived,
    Begin,
    Event,
    Fetch,
    Fetched,
    Heartbeat,
    Message,
    Stop,
    encode,
    forward,
    receive,
)


class Program(Protocol):
    """It is sent with plain pickle, and only the trainers load it.

    They load it while their shards are being written, so its module should import what is slow to
    import at the top.
    """

    def run(self, worker: "Worker") -> bool:
        """Returns False if it stopped because it was asked to.

        Once rank 0 has returned False, the other ranks are ended wherever they are.
        """


@dataclass(frozen=True)
class WorkerSpec:
    """What a slot tells a process that it has started. `Worker` describes the fields."""

    size: int
    virtual_world_size: int
    address: str
    network: Network
    shards: str | None
    staged: str
    #: The most bytes that the driver takes in one field of an event.
    message_limit: int


class Link:
    """A trainer's connection to its slot, and through that to the driver."""

    def __init__(self, slot: Connection, rank: int, spec: WorkerSpec) -> None:
        self.heartbeat = Heartbeat(rank)
        self.stop_asked = threading.Event()
        self.answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._fetched: queue.SimpleQueue[Fetched] = queue.SimpleQueue()
        self._fetching = threading.Lock()
        self._slot = slot
        self._interval_s = min(2, spec.network.timeout_s / 5)
        self._message_limit = spec.message_limit
        self._may_begin = threading.Event()
        # A thread does the sending, so that a step's report never waits behind a checkpoint.
        self._sender = ThreadPoolExecutor(1, "sparkdl-send")
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, message: Message) -> None:
        frames = encode(message)
        largest = max(map(len, frames[1:]), default=0)
        if largest > self._message_limit:
            # The driver would hang up, which looks like the loss of a machine.
            raise SparkdlError(
                f"it has {largest:,} bytes to send, but the driver takes at most "
                f"{self._message_limit:,} at once."
            )
        sent = self._sender.submit(forward, self._slot, frames)
        if len(frames) > 1:
            # Waiting for a message that has bytes bounds the memory that such messages hold.
            sent.result()
            self.heartbeat.tick()

    def fetch(self, request: Fetch) -> Fetched:
        with self._fetching:
            self.send(request)
            return self._fetched.get()

    def send_heartbeat(self) -> None:
        self._sender.submit(forward, self._slot, encode(self.heartbeat)).result()

    def listen(self) -> None:
        """From now on a thread takes what the slot sends, and ends the process with the slot."""
        threading.Thread(target=self._receive, daemon=True).start()

    def wait_for_shards(self) -> None:
        """Writing them may take any time, so this counts as progress."""
        while not self._may_begin.wait(self._interval_s):
            self.heartbeat.tick()
        self.heartbeat.tick()

    def _send_heartbeats(self) -> None:
        with suppress(OSError):
            while True:
                self.send_heartbeat()
                time.sleep(self._interval_s)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = receive(self._slot)
                if isinstance(message, Begin):
                    self._may_begin.set()
                elif isinstance(message, Answer):
                    self.answers.put(message.facts)
                elif isinstance(message, Fetched):
                    self._fetched.put(message)
                elif isinstance(message, Stop):
                    self.stop_asked.set()
        os._exit(0)


class Worker:
    """One process's place in the gang, and its way to the client on the driver."""

    def __init__(self, link: Link, spec: WorkerSpec, began: float) -> None:
        self._link = link
        self.rank = link.heartbeat.rank
        self.size = spec.size
        #: The trainers that the job asked for, which may be more than `size`.
        self.virtual_world_size = spec.virtual_world_size
        #: The address at which the other trainers can reach this one.
        self.address = spec.address
        self.network = spec.network
        #: A program ticks it after each piece of work, or the watchdog takes it to be stuck.
        self.heartbeat = link.heartbeat
        #: `time.monotonic()` at the start of the process.
        self.began = began
        #: The folder of this slot's shards. It may be removed after the first meeting.
        self.shards = spec.shards
        #: The folder of the files that Spark has sent.
        self.staged = spec.staged

    def send(self, event: Event) -> None:
        """Any thread may call it. It waits until an event that has bytes has been sent."""
        self._link.send(event)

    def meet(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Waits for all ranks, and returns the client's answer to their facts. Both are JSON.

        The client has taken all that any rank sent before the meeting.
        """
        self._link.send(Arrived(self.rank, facts))
        self.heartbeat.waiting = True
        try:
            return self._link.answers.get()
        finally:
            self.heartbeat.tick()
            self.heartbeat.waiting = False

    def fetch(self, key: str, offset: int, size: int) -> bytes:
        """Returns some bytes of a large file that the client has."""
        fetched = self._link.fetch(Fetch(self.rank, key, offset, size))
        if zlib.crc32(fetched.data) != fetched.crc32:
            raise RetryableError("a piece of the weights was damaged on its way from the driver.")
        self.heartbeat.tick()
        return fetched.data

    def start_thread(self, work: Callable[[], object]) -> threading.Thread:
        """An error in the thread fails the attempt, as one in the program's own thread does."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._link.send(error_report(error, self.rank))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def stop_asked(self) -> bool:
        """Ranks hear of a request at different moments. Before the first meeting, none does."""
        return self._link.stop_asked.is_set()
