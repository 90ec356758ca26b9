"""Lets the fits of one session take turns on its task slots."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from pyspark.sql import SparkSession

from sparkdl.report.waiting import Reminder
from sparkdl.spark.session import context_of, is_connect

ANOTHER_FIT = "another fit of this session has the task slots"
_POLL_S = 0.05


class Turns:
    """It knows which threads' fits are using the cluster. No time limit runs against the others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The thread and the condition of each `busy` block, in the order of their starts.
        self._blocks: dict[object, tuple[int, Callable[[], bool]]] = {}
        #: The threads whose gangs want to gather their slots. The first one may.
        self._queue: list[int] = []

    @staticmethod
    def of(session: SparkSession) -> "Turns":
        # The classic sessions of an application share its executors.
        key = session if is_connect(session) else context_of(session)
        return _turns.setdefault(key, Turns())

    @contextmanager
    def busy(self, when: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """This thread's fit is busy `when` that says so. An inner block overrides an outer one.

        A fit that waits for slots must not count as busy, or two could wait for each other.
        """
        block = object()
        with self._lock:
            self._blocks[block] = (threading.get_ident(), when)
        try:
            yield
        finally:
            with self._lock:
                del self._blocks[block]

    def busy_others(self) -> set[int]:
        """A fit inside a callback must not wait for the fit that has called it."""
        with self._lock:
            innermost = dict(self._blocks.values())
        innermost.pop(threading.get_ident(), None)
        return {thread for thread, is_busy in innermost.items() if is_busy()}

    def wait_until_one_ends(self, give_up: Callable[[], bool]) -> None:
        """Returns once one of the other fits has stopped using the cluster, or if there is none."""
        others = self.busy_others()
        _wait(lambda: not others or not others <= self.busy_others(), give_up)

    @contextmanager
    def gathering(self, give_up: Callable[[], bool]) -> Iterator[None]:
        """One gang at a time gathers tasks that start one by one, or each might get half."""
        thread = threading.get_ident()
        self._queue.append(thread)
        try:
            _wait(lambda: self._queue[0] == thread, give_up)
            yield
        finally:
            self._queue.remove(thread)


def _wait(is_over: Callable[[], bool], give_up: Callable[[], bool]) -> None:
    reminder = Reminder()
    while not (is_over() or give_up()):
        time.sleep(_POLL_S)
        reminder.tell(lambda: f"Waiting to train: {ANOTHER_FIT}.")


_turns: WeakKeyDictionary[object, Turns] = WeakKeyDictionary()
