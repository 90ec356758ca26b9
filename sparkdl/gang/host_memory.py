"""How much memory there is to share."""

import os
from contextlib import suppress
from pathlib import Path

#: Where a container sees its own limit, under version 2 and version 1 of cgroups.
LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_memory() -> int:
    """The host's bytes without swap, within the limit of this process's container."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in LIMIT_FILES:
        with suppress(OSError, ValueError):
            size = min(size, int(Path(path).read_text()))
    return size
