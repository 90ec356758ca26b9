"""Lets the processes of one host, whatever their jobs, see which GPUs or TPU chips are in use."""

import errno
import itertools
import socket
from collections.abc import Sequence


class Seat:
    """A process's hold on a device, which ends with `close` or with the process.

    Each device has numbered seats. Taking the lowest free number of any spreads processes evenly.
    """

    def __init__(self, devices: Sequence[str]) -> None:
        """`devices` are names such as GPUs' UUIDs, in the order of preference."""
        #: It is None if there are none.
        self.device: str | None = None
        #: Each of the devices had at least this many processes already.
        self.number = 0
        self._holder: socket.socket | None = None
        self._take(devices)

    def move_to(self, device: str | None) -> None:
        if device != self.device:
            self.close()
            self._take([device] if device else [])

    def close(self) -> None:
        if self._holder:
            self._holder.close()
        self._holder = None
        self.device = None

    def _take(self, devices: Sequence[str]) -> None:
        for number in itertools.count() if devices else ():
            for device in devices:
                if self._bind(f"sparkdl-device-{device}-{number}"):
                    self.device = device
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
