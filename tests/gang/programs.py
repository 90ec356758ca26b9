"""A program and a client for tests of gangs. Trainers import this, so it needs no torch."""

import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import psutil

from sparkdl.report.events import Note


@dataclass
class Call:
    """Calls a pickled `function(worker, attempt)`. Unless that returns False, it has finished."""

    function: bytes
    attempt: int

    def run(self, worker):
        return pickle.loads(self.function)(worker, self.attempt) is not False


class Recorder:
    """A client that runs `function` on each rank, and keeps all that it is told."""

    def __init__(self, function):
        self._function = cloudpickle.dumps(function)
        self.attempts = 0
        self.rewinds = 0
        #: The events, and the list of facts of each meeting, in their order.
        self.log = []
        self.stopping = False

    @property
    def notes(self):
        return [each.text for each in self.log if isinstance(each, Note)]

    @property
    def meetings(self):
        return [each for each in self.log if isinstance(each, list)]

    def program(self):
        self.attempts += 1
        return Call(self._function, self.attempts)

    def meet(self, facts):
        self.log.append(facts)
        return {"all": facts}

    def take(self, event):
        self.log.append(event)

    def wants_to_stop(self):
        return self.stopping

    def rewind(self):
        self.rewinds += 1
        return "the last mark"


class Clock:
    """It moves only when a test moves it."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hang():
    time.sleep(3600)


def fork_idle_child(own_session=False):
    """The child holds all of this process's descriptors. Returns its id."""
    if child := os.fork():
        wait_until(Path(f"{child}.ready").exists)
        return child
    if own_session:
        os.setsid()
    Path(f"{os.getpid()}.ready").touch()
    time.sleep(120)
    os._exit(0)
