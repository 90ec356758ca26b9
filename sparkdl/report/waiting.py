"""Tells the user about long waits."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparkdl.logs import log

#: A shorter wait is not announced.
_SILENT_S = 2.0
#: The time before the first reminder, and the longest between two.
FIRST_REMINDER_S = 10.0
_LONGEST_SILENCE_S = 60.0


class Reminder:
    """Says now and then what a loop is waiting for, less often as the wait goes on."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._silence_s = FIRST_REMINDER_S
        self._due = clock() + self._silence_s

    def tell(self, describe: Callable[[], str]) -> None:
        """`describe` is called only when a reminder is due."""
        if self._clock() >= self._due:
            log.info("%s", describe())
            self._silence_s = min(2 * self._silence_s, _LONGEST_SILENCE_S)
            self._due = self._clock() + self._silence_s


@contextmanager
def skippable_wait(what: str) -> Iterator[None]:
    """For a step after training. An interrupt ends only the block, so the model is not lost."""
    notice = threading.Timer(_SILENT_S, log.info, ["Waiting for %s. Interrupt to skip it.", what])
    try:
        # No other thread gets interrupts.
        if threading.current_thread() is threading.main_thread():
            notice.start()
        yield
    except KeyboardInterrupt:
        log.warning("the fit was interrupted while it waited for %s, and ends without that.", what)
    finally:
        notice.cancel()
