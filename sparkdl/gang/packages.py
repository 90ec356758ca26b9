"""Whether this host's Python has a job's packages. It needs only the standard library."""

import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from sparkdl.errors import SparkdlError

INSTALL_ADVICE = (
    "Install the same there, or send an environment with --archives (see docs/clusters.md)."
)


@dataclass(frozen=True)
class Packages:
    """The packages of a job, by the names under which they are imported."""

    #: It cannot run without these.
    needed: frozenset[str] = frozenset()
    #: Its records decide whether it imports these, as encoded images do for OpenCV.
    possible: frozenset[str] = frozenset()

    def missing(self) -> "Packages":
        """Those that this Python lacks. It imports none of them."""
        return Packages(_absent(self.needed), _absent(self.possible))

    def require(self) -> None:
        """Raises if this Python lacks one that is needed."""
        missing = self.missing()
        if missing.needed:
            python = f"{sys.executable} on {socket.gethostname()}"
            raise SparkdlError(f"{missing.describe(python)} {INSTALL_ADVICE}")

    def describe(self, python: str) -> str:
        """Says that `python` lacks these."""
        parts = []
        if self.needed:
            parts.append(f"{', '.join(sorted(self.needed))}, which this job needs")
        if self.possible:
            parts.append(f"{', '.join(sorted(self.possible))}, which its records may need")
        return f"{python} lacks {', and '.join(parts)}."


NO_PACKAGES = Packages()


def _absent(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in names if not _can_import(name))


def _can_import(name: str) -> bool:
    if sys.modules.get(name):
        return True
    # For a name such as google.protobuf, the outer package may be missing too.
    with suppress(ImportError):
        return find_spec(name) is not None
    return False
