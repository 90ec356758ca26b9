"""Gives a node a folder whose path is the same in every attempt, and on every host.

Scripts keep absolute paths in their checkpoints. Lightning, for one, forgets its best model if the
folder has moved, and goes on writing `last.ckpt` under another name. It also tells rank 0's path
to all ranks. Spark's own folders differ from executor to executor, so they do not serve.
"""

import fcntl
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sparkdl.gang.scratch import removed_afterwards
from sparkdl.storage.files import Storage, explained_errors

_POLL_S = 0.1


def preferred_path(key: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"sparkdl-launch-{key}")


@contextmanager
def claimed_folder(key: str, wait_s: float) -> Iterator[str]:
    """Yields an empty folder, which is locked until it has been deleted.

    If the preferred path is still taken after `wait_s`, the folder's name ends in a number.
    """
    deadline = time.monotonic() + wait_s
    path = preferred_path(key)
    numbers = itertools.count(2)
    with explained_errors("write", path):
        while (lock := _lock(path)) is None:
            if time.monotonic() < deadline:
                time.sleep(_POLL_S)
            else:
                path = f"{preferred_path(key)}-{next(numbers)}"
    try:
        with removed_afterwards(path, holding=[lock]):
            # A machine that has crashed may have left files here.
            for name in os.listdir(path):
                Storage().delete(os.path.join(path, name))
            yield path
    finally:
        os.close(lock)


def _lock(path: str) -> int | None:
    """Returns a descriptor that holds the folder's lock, or None if the folder is another's."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        # Its last owner may have deleted it just before giving up the lock.
        if status.st_uid == os.geteuid() and os.path.samestat(status, os.lstat(path)):
            return descriptor
    os.close(descriptor)
    return None
