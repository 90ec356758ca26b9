"""Splits a trainer's time between the phases of its work."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from sparkdl.report.timing import PHASES

#: A step has three or four laps, so the host gets at most about three steps ahead of the device.
_MOST_OPEN_LAPS = 10


class Clock:
    """For a device that has done its work when the host's call returns."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()

    def end_setup(self, began: float) -> None:
        """`began` is the `time.monotonic()` at which the trainer's set-up began."""
        self.seconds["setup"] = time.monotonic() - began

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now

    def settle(self) -> None:
        """Bring `seconds` up to date with all laps so far."""


class DeviceClock(Clock):
    """For a device that works behind the host. A lap ends when the device gets to its event.

    So "data" is only the time for which the device has stood idle for want of a batch. The clock
    also keeps the host from running far ahead, and so from filling the device with batches.
    """

    def __init__(self, new_event: Callable[[], Any], current_stream: Callable[[], Any]) -> None:
        """The events have the methods of CUDA's."""
        super().__init__()
        self._new_event = new_event
        self._current_stream = current_stream
        self._spare: list[Any] = []
        #: The laps that have not been counted, and the event at which the first of them began.
        self._open: deque[tuple[str, Any]] = deque()
        self._begin()

    def restart(self) -> None:
        self.settle()
        self._begin()

    def lap(self, phase: str) -> None:
        self._open.append((phase, self._recorded_event()))
        if len(self._open) > _MOST_OPEN_LAPS:
            self._count_oldest()

    def settle(self) -> None:
        while self._open:
            self._count_oldest()

    def _begin(self) -> None:
        self._stream = self._current_stream()
        self._start = self._recorded_event()
        self._start.synchronize()

    def _recorded_event(self) -> Any:
        event = self._spare.pop() if self._spare else self._new_event()
        event.record(self._stream)
        return event

    def _count_oldest(self) -> None:
        phase, end = self._open[0]
        end.synchronize()
        self._open.popleft()
        self.seconds[phase] += self._start.elapsed_time(end) / 1000
        self._spare.append(self._start)
        self._start = end
