"""A limit on a process's address space, such as `spark.executor.pyspark.memory` sets.

Spark makes it a hard limit, so neither its workers nor the trainers that they start can raise it.
"""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkdl.errors import SparkdlError, first_line

#: How the loader, Python, torch, Arrow and OpenCV say that they were refused memory.
_REFUSED = re.compile(
    r"MemoryError|failed to map segment|cannot map zero-fill|can(no|')t allocate memory|"
    r"can't start new thread|bad_alloc|Failed to allocate|Failed to launch worker thread",
    re.IGNORECASE,
)
#: What a trainer goes on to map once it has loaded torch, for its threads and for Arrow.
_LEAST_ROOM_MB = 2048


def address_limit_mb() -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit >> 20


def describe_limit() -> str:
    """Sentences for an error that the limit may have caused. Empty if there is no limit."""
    limit_mb = address_limit_mb()
    if limit_mb is None:
        return ""
    return (
        f"Its address space is limited to {limit_mb:,} MB, and torch maps several gigabytes more "
        "than it uses. Unset spark.executor.pyspark.memory, which sets such a limit, and add its "
        "amount to spark.executor.memoryOverhead. Outside Spark, see ulimit -v."
    )


def require_room() -> None:
    """Call it after importing torch. With less room, training hangs or aborts with no cause."""
    limit_mb = address_limit_mb()
    if limit_mb is None or sys.platform != "linux":
        return
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    mapped_mb = pages * resource.getpagesize() >> 20
    if limit_mb - mapped_mb < _LEAST_ROOM_MB:
        raise SparkdlError(
            f"the process has mapped {mapped_mb:,} MB, and training needs at least "
            f"{_LEAST_ROOM_MB:,} MB more. {describe_limit()}"
        )


@contextmanager
def explaining_limit() -> Iterator[None]:
    """Under a limit, a refusal of memory becomes an error that names the limit."""
    try:
        yield
    except Exception as error:
        advice = describe_limit()
        if not (advice and _REFUSED.search(f"{type(error).__name__}: {error}")):
            raise
        cause = first_line(error).removesuffix(".") or type(error).__name__
        raise SparkdlError(f"the process was refused memory ({cause}). {advice}") from None
