"""Asks the executors what they have. This side runs there, and needs only the standard library."""

import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sparkdl.gang.packages import Packages


class Report(NamedTuple):
    host: str
    python: str
    missing: Packages
    torch: str | None
    #: Those of the driver's files that are not here, or are different.
    unseen: list[str]


def report(packages: Packages, sizes: Mapping[str, int], _: object) -> Report:
    # Long enough that Spark hands the other tasks to the other executors.
    time.sleep(0.2)
    unseen = [
        path
        for path, size in sizes.items()
        if not os.path.isfile(path) or os.path.getsize(path) != size
    ]
    missing = packages.missing()
    return Report(socket.gethostname(), sys.executable, missing, _torch_version(), unseen)


def _torch_version() -> str | None:
    """Reads it from a file. An import would cost every worker seconds and hundreds of megabytes."""
    spec = find_spec("torch")
    for name in ("version.py", "__init__.py") if spec and spec.origin else ():
        with suppress(OSError):
            text = Path(str(spec and spec.origin)).with_name(name).read_text()
            if match := re.search(r"^__version__ = ['\"](.+)['\"]", text, re.MULTILINE):
                return match[1]
    return None
