"""Reads a file that was listed earlier: it repeats a read that fails, and notices a change."""

import errno
import io
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.errors import SparkdlError, first_line
from sparkdl.logs import log
from sparkdl.storage.paths import local_path

T = TypeVar("T")
Item = TypeVar("Item")

#: The pauses between the attempts at one read.
RETRY_DELAYS_S = (0.1, 0.4, 1.5, 4.0, 10.0, 20.0)
#: The files that the driver asks about at once. The time goes into waiting for a server.
_PARALLEL_FILES = 32


class Cancelled(Exception):
    """Nobody waits for this read any more."""


@dataclass(frozen=True)
class StoredFile:
    """A file as the driver has listed it."""

    #: An absolute path, or a URI.
    uri: str
    #: Its path below the folder that the user has named.
    name: str
    size: int
    #: From `modification_time`.
    modified: int
    access: FileAccess


def modification_time(info: fs.FileInfo, uri: str) -> int:
    """S3 lists milliseconds, but gives whole seconds when it is asked about one file."""
    nanoseconds = int(info.mtime_ns or 0)
    return nanoseconds if local_path(uri) else nanoseconds // 10**9


def retried(action: Callable[[], T], uri: str, stop: threading.Event | None = None) -> T:
    """Repeats `action` after an OSError that may pass. Setting `stop` ends the waiting."""
    stop = stop or threading.Event()
    delays = list(RETRY_DELAYS_S)
    while not stop.is_set():
        try:
            return action()
        except OSError as error:
            cause = first_line(error).rstrip(".")
            if isinstance(error, PermissionError | FileNotFoundError):
                raise SparkdlError(
                    f"cannot read {uri}: {cause}. Check the path, and who may read it."
                ) from None
            if not delays:
                # With this cause, a gang is started again, perhaps on another machine.
                raise SparkdlError(
                    f"cannot read {uri}, in {len(RETRY_DELAYS_S) + 1} attempts: {cause}. Check "
                    "its disk or server, the network and the credentials."
                ) from OSError(errno.EIO, cause)
            if delays[0] >= 1:
                log.warning("cannot read %s: %s. Trying again.", uri, cause)
        stop.wait(delays.pop(0))
    raise Cancelled


def in_parallel(action: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """The results in the items' order. After an error, the items that are left are not begun."""
    threads = ThreadPoolExecutor(_PARALLEL_FILES, "sparkdl-index")
    try:
        yield from threads.map(action, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


@contextmanager
def opened(
    file: StoredFile, kind: str, stop: threading.Event | None = None
) -> Iterator["RetryingFile"]:
    """Any error inside that did not come from reading bytes says that the file is no `kind`."""
    with RetryingFile(file, stop) as source:
        try:
            yield source
        except (SparkdlError, Cancelled, MemoryError):
            raise
        except Exception as error:
            if source.failure:
                raise source.failure from source.failure.__cause__
            source.require_unchanged()
            raise SparkdlError(
                f"{file.uri} is damaged, or is no {kind}: {first_line(error).rstrip('.')}. Write "
                "it again, or move it away."
            ) from None
        source.require_unchanged()


class RetryingFile(io.RawIOBase):
    """A parser that reads it sees no passing error, so it never has to start again."""

    def __init__(self, file: StoredFile, stop: threading.Event | None) -> None:
        self._file = file
        self._stop = stop
        self._handle: pa.NativeFile | None = None
        self._position = 0
        #: Why a read has failed for good. A parser may hide that in an error of its own.
        self.failure: Exception | None = None

    @property
    def uri(self) -> str:
        return self._file.uri

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        count = left if size < 0 else min(size, left)
        if not count:
            return b""
        try:
            data = retried(lambda: self._read_once(count), self._file.uri, self._stop)
        except (SparkdlError, Cancelled) as error:
            self.failure = error
            raise
        self._position += count
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._drop_handle()
        super().close()

    def require_unchanged(self) -> None:
        retried(self._compare_with_listing, self._file.uri, self._stop)

    def _read_once(self, count: int) -> bytes:
        try:
            if self._handle is None:
                self._compare_with_listing()
                system, path = self._file.access.resolve(self._file.uri)
                self._handle = system.open_input_file(path)
            data: bytes = self._handle.read_at(count, self._position)
            if len(data) < count:
                raise OSError(f"it gave {len(data):,} bytes in place of {count:,}")
        except OSError:
            self._drop_handle()
            raise
        return data

    def _drop_handle(self) -> None:
        handle = self._handle
        self._handle = None
        if handle is not None:
            with suppress(OSError):
                handle.close()

    def _compare_with_listing(self) -> None:
        file = self._file
        system, path = file.access.resolve(file.uri)
        info = system.get_file_info(path)
        is_local = local_path(file.uri) is not None
        if info.type == fs.FileType.NotFound and is_local:
            raise SparkdlError(
                f"{file.uri} was there when the fit began, but {socket.gethostname()} does not "
                "have it. Trainers read the files themselves, so every executor must see a local "
                "path. Put the files on a shared mount, S3 or HDFS, and leave them there until "
                "the fit has ended."
            )
        if info.type == fs.FileType.NotFound:
            change = "it is gone"
        elif info.size != file.size:
            change = f"it had {file.size:,} bytes, and now has {info.size:,}"
        elif modification_time(info, file.uri) != file.modified:
            change = "it has another modification time"
        else:
            return
        copies = " A copy on another host must keep the time, as with rsync -a." if is_local else ""
        raise SparkdlError(
            f"{file.uri} has changed since the fit began: {change}. Leave the files as they are "
            f"until the fit has ended, and start it again.{copies}"
        )
