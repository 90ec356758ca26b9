"""Lets the processes of one host, whatever their jobs, see which of its GPUs are in use."""

import errno
import itertools
import socket
from collections.abc import Sequence


class Seat:
    """A process's hold on a GPU, which ends with `close` or with the process.

    Each GPU has numbered seats. Taking the lowest free number of any spreads processes evenly.
    """

    def __init__(self, gpus: Sequence[str]) -> None:
        """`gpus` are UUIDs, in the order of preference."""
        #: It is None if there are none.
        self.gpu: str | None = None
        #: Each of the GPUs had at least this many processes already.
        self.number = 0
        self._holder: socket.socket | None = None
        self._take(gpus)

    def move_to(self, gpu: str | None) -> None:
        if gpu != self.gpu:
            self.close()
            self._take([gpu] if gpu else [])

    def close(self) -> None:
        if self._holder:
            self._holder.close()
        self._holder = None
        self.gpu = None

    def _take(self, gpus: Sequence[str]) -> None:
        for number in itertools.count() if gpus else ():
            for gpu in gpus:
                if self._bind(f"sparkdl-gpu-{gpu}-{number}"):
                    self.gpu = gpu
                    self.number = number
                    return

    def _bind(self, name: str) -> bool:
        """Returns False if another process has that seat."""
        holder = socket.socket(socket.AF_UNIX)
        try:
            # An abstract address leaves no file, and is free again when its process ends.
            holder.bind(f"\0{name}")
        except OSError as error:
            holder.close()
            # Where the system has no such addresses, every seat counts as free.
            return error.errno != errno.EADDRINUSE
        self._holder = holder
        return True
