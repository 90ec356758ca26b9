"""A temporary folder that does not outlive its process, even one that is killed."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

#: The shell waits for the end of its input, which comes when the owner closes it or dies.
_REMOVE_AT_END_OF_INPUT = 'read -r line; rm -rf -- "$0"'


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    """Makes a folder in `parent`, or in the system's place for temporary files."""
    folder = tempfile.mkdtemp(prefix="sparkdl-", dir=parent)
    try:
        # In a session of its own, the shell survives the killing of this process's group.
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            # A line ends the wait even if a forked child still holds the pipe.
            cleaner.communicate(b"\n")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
