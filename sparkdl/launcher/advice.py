"""Warnings about launches that would succeed, and yet not do what was meant."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkdl.launcher.checkpoint_files import Listing
from sparkdl.launcher.script import Script
from sparkdl.launcher.spec import MPI, TENSORFLOW
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

_SIGNS = {
    MPI: re.compile(rb"^\s*(from|import) mpi4py\b", re.MULTILINE),
    TENSORFLOW: re.compile(rb"\b(MultiWorkerMirroredStrategy|TF_CONFIG)\b"),
}


def warn_of_another_distribution(script: Script) -> None:
    """Call it if the user has named no distribution."""
    if not (script.path and script.is_python_file):
        return
    source = Storage().read(str(script.path))
    for distribution, sign in _SIGNS.items():
        if sign.search(source):
            log.warning(
                "%s seems to need the distribution %s. Under the default, PyTorch, each of its "
                "ranks may run alone. Set distribution.",
                script.title,
                distribution,
            )


def warn_of_drivers_path(script: Script, place: str, name: str) -> None:
    """`place` is the driver's checkpointDir, which the executors know as `name`."""
    values = [*script.arguments, *(each.partition("=")[2] for each in script.arguments)]
    for value in values:
        is_outside = os.path.isabs(value) or Path(value).parts[:1] == (os.pardir,)
        if is_outside and Path(os.path.abspath(value)).is_relative_to(place):
            log.warning(
                "an argument of %s names %s, which is checkpointDir only on the driver. What the "
                "script writes there stays on the executors' own disks. Give it the relative path "
                "%s.",
                script.title,
                place,
                name,
            )
            return


@contextmanager
def warning_of_namesake(script: Script, place: str, name: str) -> Iterator[None]:
    """For local mode, where the folder `name` is not the checkpointDir `place`."""
    before = Listing.of(name).files
    try:
        yield
    finally:
        if Listing.of(name).files != before:
            log.warning(
                "%s wrote in %s, and those files are not copied to %s. In local mode, only "
                "context().checkpointDir and $SPARKDL_CHECKPOINT_DIR lead there.",
                script.title,
                name,
                display(place),
            )
