"""Opens and writes LMDB databases."""

import os
import shutil
import threading
import weakref
from collections.abc import Iterable
from itertools import islice

import lmdb

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import disk_full
from sparkdl.storage.paths import display

#: A disk with less free space than this is taken to be full.
_FULL_DISK_BYTES = 1 << 20


class Database:
    """A read-only LMDB that stays open while anything refers to it."""

    def __init__(self, env: lmdb.Environment) -> None:
        self.env = env


# lmdb refuses to open one file twice in a process, and two data layers often share one.
# The key is the data file's device and inode.
_open_databases: dict[tuple[int, int], tuple[weakref.ref[Database], lmdb.Environment]] = {}
# The lock is reentrant because the garbage collector may close a database in the thread that is
# opening another.
_lock = threading.RLock()


def _open_shared(identity: tuple[int, int], data_file: str) -> Database:
    """Returns the Database that this process has open for the file, or opens one."""
    with _lock:
        entry = _open_databases.get(identity)
        if entry is not None:
            reference, old_env = entry
            database = reference()
            if database is not None:
                return database
            # Another thread has dropped the last reference, and has yet to close it.
            _close(identity, old_env)
        database = Database(lmdb.open(data_file, subdir=False, readonly=True, lock=False))
        _open_databases[identity] = (weakref.ref(database), database.env)
        weakref.finalize(database, _close, identity, database.env)
        return database


def _close(identity: tuple[int, int], env: lmdb.Environment) -> None:
    with _lock:
        entry = _open_databases.get(identity)
        if entry is not None and entry[1] is env:
            del _open_databases[identity]
            env.close()


def open_database(path: str) -> Database:
    """Open the LMDB whose folder, or data file, is `path`. It has at least one record."""
    name = display(path)
    data_file = data_file_of(path)
    try:
        # It is opened here first because lmdb has no type of error for a lack of permission.
        with open(data_file, "rb") as file:
            status = os.fstat(file.fileno())
        if not status.st_size:
            raise SparkdlError(f"the LMDB {name} is empty: its data file has no bytes.")
        database = _open_shared((status.st_dev, status.st_ino), data_file)
    except OSError as error:
        raise SparkdlError(f"cannot read the LMDB {name}: {error.strerror}.") from error
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
        raise SparkdlError(f"{name} is not a readable LMDB ({error}). Check the path.") from None
    except lmdb.Error as error:
        # A file that is open already raises lmdb's base class, as some rarer failures do.
        raise SparkdlError(
            f"cannot open the LMDB {name} ({error}). Is it open elsewhere in this Python process? "
            "lmdb allows only one handle. Call close() on yours first."
        ) from None
    # Reading a page past the end of a mapped file would kill the process with SIGBUS.
    stat = database.env.stat()
    page_count = database.env.info()["last_pgno"] + 1
    if page_count * stat["psize"] > status.st_size:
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
    """Returns the data file of the LMDB whose folder, or data file, is `path`."""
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
