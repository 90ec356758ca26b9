"""The parent of one command: `python -m sparkdl.launcher.guard FD`.

When the command ends, or whoever holds the other end of the socket FD hangs up or dies, the guard
kills all that the command has started. It is in a session of its own, so that it outlives its
owner for long enough.

After a SIGTERM from the owner, it first waits for the command's whole process group: a shell ends
at once, while the script that it has started may be saving its state.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from sparkdl.gang.lifetime import die_with_parent

_PR_SET_CHILD_SUBREAPER = 36
#: A shell gives this status too.
_CANNOT_EXECUTE = 126


def main(owner: Connection) -> None:
    """The owner sends Popen's options, and then any signals. It gets a pid, and then a status."""
    if sys.platform == "linux":
        # A process whose parent has ended then becomes our child, even if it is a daemon.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    options: dict[str, Any] = owner.recv()
    try:
        command = subprocess.Popen(**options, start_new_session=True, preexec_fn=die_with_parent)
    except OSError as error:
        print(f"{options['args'][0]} cannot be run: {error.strerror}.", file=sys.stderr)
        owner.send(None)
        owner.send(_CANNOT_EXECUTE)
        return
    for descriptor in options["pass_fds"]:
        os.close(descriptor)
    has_grace = threading.Event()
    arguments = (owner, command.pid, has_grace)
    threading.Thread(target=_pass_on_signals, args=arguments, daemon=True).start()
    with suppress(OSError):
        owner.send(command.pid)
        owner.send(_wait_for(command.pid))
    while has_grace.is_set() and _signal_group(command.pid, 0):
        _reap()
    _signal_group(command.pid, signal.SIGKILL)
    _kill_descendants()


def _pass_on_signals(owner: Connection, pid: int, has_grace: threading.Event) -> None:
    with suppress(EOFError, OSError):
        while (number := owner.recv()) != signal.SIGKILL:
            has_grace.set()
            _signal_group(pid, number)
    has_grace.clear()
    _signal_group(pid, signal.SIGKILL)


def _signal_group(pid: int, number: int) -> bool:
    """Returns whether the group has any process."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
        return True
    return False


def _wait_for(pid: int) -> int:
    """Also reaps the orphans that end in the meantime."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for each in descendants:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        _reap()


def _reap() -> None:
    """Waits a moment, and collects the children that have ended."""
    time.sleep(0.01)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
