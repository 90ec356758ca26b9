"""A temporary folder that does not outlive its process, even one that is killed."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparkdl.storage.large_files import scratch_space

__all__ = ["removed_afterwards", "scratch_space", "temporary_folder"]

#: The shell waits for the end of its input, which comes when the owner closes it or dies.
_REMOVE_AT_END_OF_INPUT = 'read -r line; rm -rf -- "$0"'


@contextmanager
def temporary_folder(parent: str | None = None, prefix: str = "sparkdl-") -> Iterator[str]:
    """Makes a folder in `parent`, or in the system's place for temporary files."""
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    try:
        with removed_afterwards(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def removed_afterwards(folder: str, holding: Sequence[int] = ()) -> Iterator[None]:
    """The descriptors in `holding` stay open until the folder has gone."""
    # In a session of its own, the shell survives the killing of this process's group.
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=holding,
        start_new_session=True,
    )
    try:
        yield
    finally:
        # A line ends the wait even if a forked child still holds the pipe.
        cleaner.communicate(b"\n")
