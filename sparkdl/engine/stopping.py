"""The ways to ask a run to stop: a signal, or a file."""

import signal
import threading
import time
from typing import Any

from sparkdl.errors import Stopped
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

_FILE_POLL_S = 1


class StopRequests:
    """Inside its `with` block, the first interrupt or SIGTERM only makes `made` true."""

    def __init__(
        self, storage: Storage, stop_file: str | None, notice: str = "Stopping, with a snapshot."
    ) -> None:
        """Creating the file at `stop_file` asks too. `notice` is the answer to a request."""
        self._notice = notice
        self._storage = storage
        self._file = stop_file
        #: The exit status that the request calls for, once there is one.
        self._status: int | None = None
        self._announced = False
        self._last_looked = time.monotonic()
        self._former_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if self._file and self._storage.exists(self._file):
            log.info("Removing %s, which is from before this run.", display(self._file))
            self._storage.delete(self._file)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._former_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former_handlers.items():
            signal.signal(number, handler)

    def made(self) -> bool:
        if self._status is None and time.monotonic() - self._last_looked > _FILE_POLL_S:
            self._last_looked = time.monotonic()
            if self._file and self._storage.exists(self._file):
                self._storage.delete(self._file)
                self._status = 0
        if self._status is not None and not self._announced:
            self._announced = True
            log.info("%s Interrupt again to stop at once.", self._notice)
        return self._status is not None

    def outcome(self, advice: str) -> Stopped:
        """What to raise once the run has stopped. `advice` says how to go on."""
        stopped = Stopped(f"Training has stopped. {advice}")
        stopped.status = self._status or 0
        return stopped

    def _on_signal(self, number: int, _: object) -> None:
        if self._status is not None:
            raise KeyboardInterrupt
        self._status = 128 + number
