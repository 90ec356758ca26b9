"""Starts a command under a guard, so that none of its processes can outlive this one."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe


class GuardedProcess:
    """Making one starts the command. Its `stdout` and `stderr` are pipes."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: str,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._connection, guards_end = Pipe()
        with guards_end:
            self._guard = subprocess.Popen(
                [sys.executable, "-m", "sparkdl.launcher.guard", str(guards_end.fileno())],
                pass_fds=[guards_end.fileno(), *pass_fds],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._guard.stdout
        assert self._guard.stderr
        self.guard_pid = self._guard.pid
        self.stdout = self._guard.stdout
        self.stderr = self._guard.stderr
        #: It is set once the command has ended. `status` is then negative for a signal.
        self.exited = threading.Event()
        self.status = 0
        #: It is set once all that the command has started has ended too.
        self.gone = threading.Event()
        self._sending = threading.Lock()
        self._connection.send(
            {"args": command, "env": dict(environment), "cwd": folder, "pass_fds": pass_fds}
        )
        threading.Thread(target=self._wait, daemon=True).start()

    def send_signal(self, number: int) -> None:
        """The command's whole process group gets it. After the end, this does nothing."""
        with self._sending, suppress(OSError):
            self._connection.send(int(number))

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.gone.wait()

    def _wait(self) -> None:
        pid = None
        try:
            pid = self._connection.recv()
            self.status = self._connection.recv()
        except (EOFError, OSError):
            # The guard itself has been killed, and the command with it.
            self.status = -signal.SIGKILL
            if pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
        self.exited.set()
        self._guard.wait()
        self.gone.set()
