"""Finds the first cause among the processes that have failed, and words it."""

import re
import signal
from collections.abc import Sequence

from sparkdl.errors import ProgramFailed, SparkdlError
from sparkdl.gang.failures import KILLED_ADVICE, RetryableError, signal_name
from sparkdl.gang.script_events import EndedOnRequest, Exited

#: These come from outside. Other signals, such as SIGSEGV, are the program's own crash.
_KILLING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
#: How gloo, NCCL and TensorFlow say that another process has gone. A program tells of that
#: only in its output. It decides which failure is shown first, and never whether to restart.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|DistNetworkError|ncclRemoteError|"
    r"UnavailableError|pair\.cc.*Broken pipe"
)
#: The last line of a Python traceback, before which torch may put the rank.
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b")
_MISSING_FILE = re.compile(r"\b(ModuleNotFoundError|FileNotFoundError)\b")
_MOST_OTHERS = 3
#: A traceback is on stderr, so fewer lines are shown of stdout.
_STDOUT_LINES = 5


def ending_signal(status: int) -> int | None:
    """The signal that has ended a process. A shell passes one on as 128 more than its number."""
    if status < 0:
        return -status
    return status - 128 if status - 128 in _KILLING_SIGNALS else None


def lost_a_peer(failure: Exited) -> bool:
    """Whether it seems to have failed only because another process did."""
    return not _was_killed(failure) and any(map(_LOST_PEER.search, failure.last_stderr))


def failure_error(
    title: str,
    failures: Sequence[Exited],
    ended: Sequence[EndedOnRequest] = (),
    is_sent: bool = False,
) -> SparkdlError:
    """`failures` are in the order of their arrival. The error is retryable if one was killed.

    With `is_sent`, the script has run among copies of only some of the user's files.
    """
    first, *others = _by_cause(failures)
    lines = [f"{title} failed: {_describe(first)}."]
    if ending_signal(first.status) == signal.SIGKILL:
        lines[0] += f" {KILLED_ADVICE}"
    lines += _quote("stdout", first.last_stdout[-_STDOUT_LINES:])
    lines += _quote("stderr", first.last_stderr)
    if is_sent and any(map(_MISSING_FILE.search, first.last_stderr[-1:])):
        lines.append("If that is a file or a module of your own, name it or its folder in `files`.")
    for other in others[:_MOST_OTHERS]:
        last_line = "".join(f": {line}" for line in other.last_stderr[-1:])
        lines.append(f"Also, {_describe(other)}{last_line[:200]}")
    if len(others) > _MOST_OTHERS:
        lines.append(f"{len(others) - _MOST_OTHERS} more have failed.")
    raising = [each for each in ended if _EXCEPTION.match(each.last_line)]
    for each in raising[:_MOST_OTHERS]:
        lines.append(f"Also, {each.name} had not yet exited after this: {each.last_line[:200]}")
    if _was_killed(first):
        return RetryableError("\n".join(lines))
    error = ProgramFailed("\n".join(lines))
    error.exitStatus = exit_status(failures)
    return error


def exit_status(failures: Sequence[Exited]) -> int:
    """That of the first cause, as a shell would give it."""
    status = _by_cause(failures)[0].status
    return status if status > 0 else 128 - status


def _by_cause(failures: Sequence[Exited]) -> list[Exited]:
    """A process that is slow to exit may be overtaken by those that miss it."""
    return sorted(failures, key=lambda each: (not _was_killed(each), lost_a_peer(each)))


def _was_killed(failure: Exited) -> bool:
    return ending_signal(failure.status) in _KILLING_SIGNALS


def _describe(failure: Exited) -> str:
    who = f"{failure.name} on {failure.host}"
    if failure.status < 0:
        return f"{who} was killed by {signal_name(-failure.status)}"
    return f"{who} exited with status {failure.status}"


def _quote(stream: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return [f"Its last lines on {stream}:", *(f"  {line}" for line in lines)]
