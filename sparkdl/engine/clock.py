"""Splits a trainer's time between the phases of its work."""

import time

from sparkdl.report.timing import PHASES


class Clock:
    """On a GPU these are the host's times, which show where it waits."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.restart()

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
