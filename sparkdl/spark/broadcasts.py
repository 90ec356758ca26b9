"""Broadcasts that last exactly as long as something can use them."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkContext

_SWEEP_INTERVAL_S = 1.0


def broadcast_bytes(context: SparkContext, data: bytes) -> Callable[[], bytes]:
    """Returns what reads the data in a task.

    Spark frees a broadcast's blocks once no plan refers to it, but leaves its file on the driver
    until the application ends. That file is removed here. `destroy` would not do, since a
    DataFrame may outlive every Python object that it was made from.
    """
    broadcast: Any = context.broadcast(data)
    _watch(context, broadcast, broadcast._path)
    return partial(getattr, broadcast, "value")


def removed_when_unused(context: SparkContext, path: str) -> Callable[[], str]:
    """Returns what gives the path in a task. The file lasts as long as something can call that."""
    broadcast: Any = context.broadcast(path)
    _watch(context, broadcast, broadcast._path)
    _watch(context, broadcast, path)
    return partial(getattr, broadcast, "value")


def _watch(context: SparkContext, broadcast: Any, path: str) -> None:
    jvm: Any = context._jvm
    file = _BroadcastFile(
        context=context,
        path=path,
        in_python=weakref.ref(broadcast),
        in_jvm=jvm.java.lang.ref.WeakReference(broadcast._jbroadcast),
    )
    _SWEEPER.watch(file)


@dataclass(frozen=True, eq=False)
class _BroadcastFile:
    context: SparkContext
    path: str
    #: Weak references to the broadcast.
    in_python: Callable[[], object]
    in_jvm: Any

    def is_needed(self) -> bool:
        if self.context._jsc is None:
            return False
        if self.in_python() is not None:
            return True
        try:
            return self.in_jvm.get() is not None
        except (Py4JError, OSError):
            # The JVM has gone.
            return False


class _Sweeper:
    """Removes files that are no longer needed, in a thread that runs while there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: set[_BroadcastFile] = set()

    def watch(self, file: _BroadcastFile) -> None:
        with self._lock:
            if not self._files:
                threading.Thread(target=self._run, name="broadcast-sweeper", daemon=True).start()
            self._files.add(file)

    def _run(self) -> None:
        while True:
            time.sleep(_SWEEP_INTERVAL_S)
            with self._lock:
                for file in [each for each in self._files if not each.is_needed()]:
                    self._files.remove(file)
                    with suppress(FileNotFoundError):
                        os.unlink(file.path)
                if not self._files:
                    return


_SWEEPER = _Sweeper()
