"""The ways to ask a run to stop: a signal, or a file."""

import signal
import threading
import time
from typing import Any

from sparkdl.errors import Stopped
from sparkdl.logs import log
from sparkdl.models.caffe.jobs import OutputPaths
from sparkdl.storage.files import Storage, display

_FILE_POLL_S = 1


class StopRequests:
    """Inside its `with` block, the first interrupt or SIGTERM only sets `made`."""

    def __init__(self, outputs: OutputPaths, storage: Storage) -> None:
        self._file, self._storage = f"{outputs.model_path or outputs.snapshot_prefix}.stop", storage
        self._status: int | None = None
        self._told, self._looked = False, time.monotonic()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if self._storage.exists(self._file):
            log.info("Removing %s, which is from before this run.", display(self._file))
            self._storage.delete(self._file)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def made(self) -> bool:
        if self._status is None and time.monotonic() - self._looked > _FILE_POLL_S:
            self._looked = time.monotonic()
            if self._storage.exists(self._file):
                self._storage.delete(self._file)
                self._status = 0
        if self._status is not None and not self._told:
            self._told = True
            log.info("Stopping, with a snapshot. Interrupt again to stop at once.")
        return self._status is not None

    def outcome(self, state_path: str | None) -> Stopped:
        kept = (
            f"To go on from {display(state_path)}, add -snapshot latest."
            if state_path
            else "There is no snapshot."
        )
        stopped = Stopped(f"Training has stopped. {kept}")
        stopped.status = self._status or 0
        return stopped

    def _on_signal(self, number: int, _: object) -> None:
        if self._status is not None:
            raise KeyboardInterrupt
        self._status = 128 + number
