"""The kinds of failure that end an attempt, and how one travels from a trainer to the driver."""

import errno
import os
import signal
import sys
import traceback

from sparkdl.errors import BadRecord, DiskFull, SettingError, SparkdlError, first_line
from sparkdl.gang.address_space import describe_limit
from sparkdl.gang.protocol import Failed

#: What follows the news of a SIGKILL.
KILLED_ADVICE = (
    "That is most often a lack of memory: lower the batch size or, on a cluster, raise "
    "spark.executor.memoryOverhead."
)


class RetryableError(SparkdlError):
    """A failure of a machine, a process or a link, which another attempt might not meet."""


class PeerError(RetryableError):
    """A collective failed. The cause is nearly always that another trainer has died."""


class NoSlots(RetryableError):
    """The cluster seemed to have the slots, but did not start them all."""


class PartialGang(NoSlots):
    """Some slots have started, and are held while the others do not come."""

    def __init__(self, message: str, started: int = 0) -> None:
        super().__init__(message)
        self.started = started


class StartPostponed(Exception):
    """An attempt has given its slots back before any trainer ran. That costs no restart."""


#: The types that reach the driver as they were raised. A subclass comes before its base.
_KINDS: dict[str, type[SparkdlError]] = {
    kind.__name__: kind
    for kind in (PeerError, RetryableError, BadRecord, DiskFull, SettingError, SparkdlError)
}


def error_report(error: BaseException, rank: int) -> Failed:
    """Describes an error that was raised in a trainer or in its slot."""
    kind = _kind_of(error)
    if kind is PeerError:
        cause = f"it lost touch with another trainer ({first_line(error)[:300]})."
    elif isinstance(error, SparkdlError):
        cause = str(error)
    elif isinstance(error, ImportError):
        cause = (
            f"{sys.executable} cannot import {error.name or 'what it needs'} ({error}). Install "
            "it there or, on a cluster, send an environment with --archives."
        )
    else:
        cause = "".join(traceback.format_exception(error)).strip()
    return Failed(rank, os.uname().nodename, cause, kind.__name__)


def exit_report(status: int, rank: int) -> Failed:
    """Describes the end of a trainer's process. `status` is negative for a signal."""
    if status >= 0:
        cause = f"its process exited with status {status}. On a cluster, see the executor's log."
    else:
        cause = f"its process was killed by {signal_name(-status)}."
    if status == -signal.SIGKILL:
        cause += f" {KILLED_ADVICE}"
    elif limit := describe_limit():
        cause += f" {limit}"
    return Failed(rank, os.uname().nodename, cause, RetryableError.__name__)


def signal_name(number: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return names.get(number, f"signal {number}")


def as_error(report: Failed, trainers: int) -> SparkdlError:
    """The error that the driver raises for a report."""
    kind = _KINDS.get(report.kind, SparkdlError)
    who = f"rank {report.rank} of {trainers}, on {report.host}"
    return kind(f"training failed ({who}): {report.cause}")


def _kind_of(error: BaseException) -> type[SparkdlError]:
    """A SparkdlError that only rewords a retryable error is retryable too."""
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return RetryableError
    kind = next((each for each in _KINDS.values() if isinstance(error, each)), SparkdlError)
    if isinstance(error, SparkdlError) and error.__cause__ and not issubclass(kind, RetryableError):
        kind_of_cause = _kind_of(error.__cause__)
        if issubclass(kind_of_cause, RetryableError):
            return kind_of_cause
    return kind
