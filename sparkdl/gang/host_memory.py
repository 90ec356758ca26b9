"""How much memory there is to share."""

import os
from contextlib import suppress
from pathlib import Path

#: Where a container sees its own limit, under version 2 and version 1 of cgroups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_memory() -> int:
    """The host's bytes without swap, within the limit of this process's container."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *container_limits().values()])


def container_limits() -> dict[str, int]:
    """The bytes that this process's container may use without swap, if it has a limit.

    The key is a number that tells the container from others on its host.
    """
    limits = {}
    for path in map(Path, _LIMIT_FILES):
        with suppress(OSError, ValueError):
            limits[str(path.stat().st_ino)] = int(path.read_text())
    return limits
