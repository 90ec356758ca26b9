"""A gang of processes on this machine, with no JVM."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing

from sparkdl.errors import SparkdlError
from sparkdl.gang.channel import Listener, SlotListener
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.gang import Gang, Layout, StartedSlots, warn_of_fewer
from sparkdl.gang.slot import Slot, SlotSpec


class LocalGang(Gang):
    """All ranks get the folder `shards`, which stays the caller's to remove."""

    def __init__(
        self,
        layout: Layout,
        shards: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(layout, clock)
        self._shards = shards
        #: The slots that the next attempt finds. Lowering it imitates the loss of a machine.
        self.slots = layout.tasks

    def _wait_for_slots(self, most: int, recovering: bool, give_up: Callable[[], bool]) -> int:
        if self.slots < self.layout.least_tasks:
            raise SparkdlError(
                f"too few slots: need {self.layout.least_tasks}, have {self.slots}. Lower "
                "minClusterSize."
            )
        if self.slots < most:
            warn_of_fewer(self.slots, "slot", most)
        return min(most, self.slots)

    def _listen(self) -> Listener:
        return Listener("127.0.0.1", "127.0.0.1", self.layout.network)

    def _start(
        self, listener: SlotListener, spec: SlotSpec, program: bytes, recovering: bool
    ) -> "closing[_SlotThreads]":
        return closing(_SlotThreads(spec, program, self._shards))


class _SlotThreads(StartedSlots):
    """Each slot is a thread of the driver's process."""

    def __init__(self, spec: SlotSpec, program: bytes, shards: str | None) -> None:
        self.ended, self._running = socket.socketpair()
        self._errors: list[Exception] = []
        self._threads = [
            threading.Thread(
                target=self._run,
                args=(spec, index, program, shards),
                name="sparkdl-slot",
                daemon=True,
            )
            for index in range(spec.tasks)
        ]
        for thread in self._threads:
            thread.start()

    def failure(self) -> Exception:
        if self._errors:
            return self._errors[0]
        return RetryableError("the connection to the trainers was lost.")

    def check_start(self, joined: int, names: str) -> None:
        """A thread never waits for its turn, so none can be overdue."""

    def close(self) -> None:
        for thread in self._threads:
            thread.join()
        self._running.close()
        self.ended.close()

    def _run(self, spec: SlotSpec, index: int, program: bytes, shards: str | None) -> None:
        try:
            with closing(Slot(spec, index)) as slot:
                if slot.wait_for_gang():
                    slot.start(program, shards)
                    slot.relay()
        except Exception as error:
            self._errors.append(error)
        finally:
            self._running.send(b"\0")
