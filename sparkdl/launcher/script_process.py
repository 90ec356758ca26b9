"""One process of the user's script, as the trainer that has started it sees it."""

import json
import os
import signal
import time
from collections.abc import Callable

from sparkdl.gang.program import Worker
from sparkdl.gang.script_events import EndedOnRequest, Exited, Output, Reported, Started
from sparkdl.launcher.backlog import STDERR, STDOUT, Backlog
from sparkdl.launcher.capture import Capture
from sparkdl.launcher.context import reports_path
from sparkdl.launcher.exits import ending_signal
from sparkdl.launcher.guarded import GuardedProcess

#: A script that has been asked to end has this long to save its state.
GRACE_S = 15
_POLL_S = 0.1
_MESSAGE_BYTES = 256 << 10


class ScriptProcess:
    """Sends the driver the process's output and its reports, and how it has ended."""

    def __init__(
        self,
        worker: Worker,
        name: str,
        process: GuardedProcess,
        folder: str,
        is_python: bool,
        on_killed: Callable[[int], None],
    ) -> None:
        """`folder` is that of its Context. `on_killed` gets the guard's id after a kill.

        Without `is_python`, the process may be a shell, whose status tells of its child's kill.
        """
        self._worker = worker
        self._name = name
        self._process = process
        self._is_python = is_python
        self._on_killed = on_killed
        self._reports_path = reports_path(folder)
        self._backlog = Backlog(folder)
        self._capture = Capture(process, self._backlog.put)
        self._abort_status: int | None = None
        self._end_by: float | None = None
        self.exited = process.exited
        worker.send(Started(name))
        self._reading = worker.start_thread(self._read_output)
        senders = (self._send_output, self._send_reports, self._send_exit)
        self._sending = [worker.start_thread(each) for each in senders]

    @property
    def was_asked_to_end(self) -> bool:
        return self._end_by is not None

    @property
    def has_succeeded(self) -> bool:
        """Whether it has exited with status 0, of its own accord."""
        return self.exited.is_set() and self._process.status == 0 and not self.was_asked_to_end

    def abort(self, status: int) -> None:
        """The process itself has asked to be ended with this status, as MPI_Abort does."""
        self._abort_status = status
        self._process.send_signal(signal.SIGKILL)

    def ask_to_end(self) -> None:
        if not (self.exited.is_set() or self.was_asked_to_end):
            self._end_by = time.monotonic() + GRACE_S
            last_line = "".join(self._capture.last_lines(STDERR)[-1:])
            self._worker.send(EndedOnRequest(self._name, last_line))
            self._process.send_signal(signal.SIGTERM)

    def end(self) -> None:
        """Ends the process if it still runs, and waits until all that it has left has been sent."""
        self.ask_to_end()
        is_overdue = False
        if self._end_by is not None:
            is_overdue = not self._process.gone.wait(max(0, self._end_by - time.monotonic()))
        self._process.close()
        if is_overdue:
            self._on_killed(self._process.guard_pid)
        for thread in self._sending:
            thread.join()

    def _read_output(self) -> None:
        self._capture.run()
        self._backlog.close()

    def _send_output(self) -> None:
        while output := self._backlog.take():
            self._worker.send(Output(self._name, *output))

    def _send_reports(self) -> None:
        with open(self._reports_path, "a+b") as file:
            file.seek(0)
            while True:
                has_gone = self._process.gone.is_set()
                lines = file.readlines(_MESSAGE_BYTES)
                if lines and not lines[-1].endswith(b"\n"):
                    # It is still being written.
                    file.seek(-len(lines.pop()), os.SEEK_CUR)
                if lines:
                    self._worker.send(Reported(self._name, [json.loads(line) for line in lines]))
                elif has_gone:
                    return
                self._process.gone.wait(_POLL_S)

    def _send_exit(self) -> None:
        self.exited.wait()
        status = self._process.status
        if status < 0 or (ending_signal(status) and not self._is_python):
            self._on_killed(self._process.guard_pid)
        self._reading.join()
        if self.was_asked_to_end:
            return
        self._worker.send(
            Exited(
                name=self._name,
                host=os.uname().nodename,
                status=status if self._abort_status is None else self._abort_status,
                last_stdout=self._capture.last_lines(STDOUT),
                last_stderr=self._capture.last_lines(STDERR),
            )
        )
