"""Opens and writes LMDB databases."""

import os
import shutil
import threading
import weakref
from collections.abc import Iterable
from itertools import islice

import lmdb

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import disk_full, display

#: A disk with less free space than this is taken to be full.
_FULL_DISK_BYTES = 1 << 20


class Database:
    """A read-only LMDB that stays open while anything refers to it."""

    def __init__(self, env: lmdb.Environment) -> None:
        self.env = env


# lmdb refuses to open one file twice in a process, and two data layers often share one.
_open: dict[tuple[int, int], tuple[weakref.ref[Database], lmdb.Environment]] = {}
# The garbage collector may close a database in the thread that is opening another.
_opening = threading.RLock()


def _shared(identity: tuple[int, int], data_file: str) -> Database:
    with _opening:
        if entry := _open.get(identity):
            if database := entry[0]():
                return database
            # Another thread has let go of it, and has yet to close it.
            _close(identity, entry[1])
        database = Database(lmdb.open(data_file, subdir=False, readonly=True, lock=False))
        _open[identity] = weakref.ref(database), database.env
        weakref.finalize(database, _close, identity, database.env)
        return database


def _close(identity: tuple[int, int], env: lmdb.Environment) -> None:
    with _opening:
        if (entry := _open.get(identity)) and entry[1] is env:
            del _open[identity]
            env.close()


def open_database(path: str) -> Database:
    """Open the LMDB whose folder, or data file, is `path`. It has at least one record."""
    name, data_file = display(path), data_file_of(path)
    try:
        status = os.stat(data_file)
        if not status.st_size:
            raise SparkdlError(f"the LMDB {name} is empty: its data file has no bytes.")
        database = _shared((status.st_dev, status.st_ino), data_file)
    except OSError as error:
        raise SparkdlError(f"cannot read the LMDB {name}: {error.strerror}.") from None
    except lmdb.Error as error:
        if "already open" in str(error):
            raise SparkdlError(
                f"the LMDB {name} is open elsewhere in this Python process, and lmdb allows only "
                "one handle. Call close() on yours first."
            ) from None
        cause = str(error).rpartition(": ")[2]
        raise SparkdlError(f"{name} is not a readable LMDB ({cause}). Check the path.") from None
    # Reading a page past the end of a mapped file would kill the process with SIGBUS.
    stat = database.env.stat()
    if (database.env.info()["last_pgno"] + 1) * stat["psize"] > status.st_size:
        raise SparkdlError(f"the LMDB {name} is truncated. Copy it again.")
    if not stat["entries"]:
        raise SparkdlError(f"the LMDB {name} is empty. Write records to it, or correct the path.")
    return database


def write_database(path: str, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Write (key, value) pairs to a new LMDB in the folder `path`."""
    os.makedirs(path)
    remaining = iter(records)
    try:
        with lmdb.open(path, map_size=1 << 40, lock=False, sync=False, mode=0o666) as env:
            while chunk := list(islice(remaining, 256)):
                with env.begin(write=True) as transaction:
                    transaction.cursor().putmulti(chunk)
            env.sync(True)
    except lmdb.Error as error:
        # LMDB reports a write that the disk took only in part as an input/output error.
        if isinstance(error, lmdb.DiskError) or shutil.disk_usage(path).free < _FULL_DISK_BYTES:
            raise disk_full(path) from None
        raise SparkdlError(f"cannot write the LMDB {display(path)} ({error}).") from None


def data_file_of(path: str) -> str:
    if not os.path.exists(path):
        raise SparkdlError(
            f"the LMDB {path} does not exist on {os.uname().nodename}. Put it at that path on "
            "every executor, or on none, so that the driver sends it."
        )
    if not os.path.isdir(path):
        return path
    if os.path.exists(os.path.join(path, "data.mdb")):
        return os.path.join(path, "data.mdb")
    if os.path.exists(os.path.join(path, "CURRENT")):
        raise SparkdlError(
            f"{display(path)} is a LevelDB. Put its images in an LMDB, with `sparkdl convert`."
        )
    raise SparkdlError(
        f"{display(path)} is not an LMDB, or an empty one: the folder has no data.mdb. "
        "Name the folder that holds that file."
    )
