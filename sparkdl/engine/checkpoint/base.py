"""The two ends of a checkpoint's way: the trainers take it, and the driver keeps it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from sparkdl.engine.background import Background
from sparkdl.gang.protocol import Emit, Event, Saving


class Checkpointer(ABC):
    """Training waits only for the tensors to be copied. A thread sends them."""

    def __init__(self, emit: Emit, recovery_interval_s: float, rank: int = 0) -> None:
        self.emit = emit
        self.rank = rank
        self._interval_s = recovery_interval_s
        self._background = Background("save", depth=2)
        self._last_saved = time.monotonic()

    @abstractmethod
    def capture(self, iteration: int, optimizer_state: Any, temporary: bool) -> Callable[[], Event]:
        """Copy what training would change. Returns a function that gives the closing event."""

    @property
    def is_overdue(self) -> bool:
        waited_s = time.monotonic() - self._last_saved
        return self._background.is_idle and waited_s > self._interval_s

    def save(self, iteration: int, optimizer_state: Any, temporary: bool) -> None:
        self.emit(Saving(iteration, self.rank))
        self.send_later(self.capture(iteration, optimizer_state, temporary))
        self._last_saved = time.monotonic()

    def send_later(self, make_event: Callable[[], Event]) -> None:
        self._background.submit(lambda: self.emit(make_event()))

    def wait(self) -> None:
        self._background.wait()


class CheckpointStore(Protocol):
    def publish(self, saved: Any) -> None:
        """Write a checkpoint or the final model, whole or not at all."""

    def how_to_go_on(self) -> str:
        """A sentence for a user who has stopped the run."""
