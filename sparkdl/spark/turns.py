"""Lets the fits of one session take turns on its task slots."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from pyspark.sql import SparkSession

from sparkdl.report.waiting import Reminder
from sparkdl.spark.session import context_of, is_connect

ANOTHER_FIT = "another fit of this session has the task slots"
_POLL_S = 0.25


class Turns:
    """It knows which threads' fits are using the cluster. No time limit runs against the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        #: The threads whose fits train or store rows now, once for each such use.
        self._busy: list[int] = []
        #: The threads whose gangs want to gather their slots. The first one may.
        self._queue: list[int] = []

    @staticmethod
    def of(session: SparkSession) -> "Turns":
        # The classic sessions of an application share its executors.
        key = session if is_connect(session) else context_of(session)
        return _turns.setdefault(key, Turns())

    @contextmanager
    def busy(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._busy.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._busy.remove(thread)
                self._changed.notify_all()

    def busy_others(self) -> set[int]:
        """A fit inside a callback must not wait for the fit that has called it."""
        with self._changed:
            return set(self._busy) - {threading.get_ident()}

    def wait_until_one_ends(self, give_up: Callable[[], bool]) -> None:
        """Returns once one of the other fits has stopped using the cluster, or if there is none."""
        others = self.busy_others()
        self._wait(lambda: not others or not others <= self.busy_others(), give_up)

    @contextmanager
    def gathering(self, give_up: Callable[[], bool]) -> Iterator[None]:
        """One gang at a time gathers tasks that start one by one, or each might get half."""
        thread = threading.get_ident()
        with self._changed:
            self._queue.append(thread)
        try:
            self._wait(lambda: self._queue[0] == thread, give_up)
            yield
        finally:
            with self._changed:
                self._queue.remove(thread)
                self._changed.notify_all()

    def _wait(self, is_over: Callable[[], bool], give_up: Callable[[], bool]) -> None:
        reminder = Reminder()
        while not give_up():
            with self._changed:
                if self._changed.wait_for(is_over, _POLL_S):
                    return
            reminder.tell(lambda: f"Waiting to train: {ANOTHER_FIT}.")


_turns: WeakKeyDictionary[object, Turns] = WeakKeyDictionary()
