"""Contents that are too large to keep in memory, such as a model's weights."""

import errno
import hashlib
import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, TypeAlias

from sparkdl.errors import DiskFull, SparkdlError

#: Contents of this size or more are kept on the disk.
LARGE_BYTES = 32 << 20
#: The most bytes that are read, written or sent at a time.
PIECE_BYTES = 4 << 20
#: Linux's flag, which Python names only from 3.13 on.
_MAP_NORESERVE = 0x4000


class LargeFile:
    """Bytes on the local disk, which never change. `len`, slices and `bytes` work as on bytes.

    Its file has no name, so the disk is freed with the object, even if the process is killed.
    """

    def __init__(self, file: IO[bytes], key: str | None = None) -> None:
        """It takes the file over."""
        self._file = file
        weakref.finalize(self, file.close)
        #: It stands for these contents in other processes.
        self.key = key or uuid.uuid4().hex

    def __len__(self) -> int:
        return os.fstat(self.fileno()).st_size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        offsets = range(start, stop, PIECE_BYTES)
        return b"".join(self._read(each, min(PIECE_BYTES, stop - each)) for each in offsets)

    def __bytes__(self) -> bytes:
        return self[:]

    def __deepcopy__(self, memo: object) -> "LargeFile":
        return self

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        """An ordinary pickle must work in any process, so it gets the bytes themselves."""
        return bytes, (bytes(self),)

    def _fingerprint_parts(self) -> str:
        return self.sha256

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def path(self) -> str:
        """Where this user's processes on this host can open it, for as long as it lives."""
        return path_of(self.fileno())

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for piece in pieces(self):
            digest.update(piece)
        return digest.hexdigest()

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self.fileno(), size, offset)


Contents: TypeAlias = bytes | LargeFile


class ContentsWriter:
    """Collects bytes in memory, and moves them to the disk once they are large."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.write_at(self.size, data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        end = offset + memoryview(data).nbytes
        self.size = max(self.size, end)
        if self.size < LARGE_BYTES:
            self._memory.extend(bytes(self.size - len(self._memory)))
            self._memory[offset:end] = data
            return
        with writing_scratch():
            if self._file is None:
                self._file = scratch_file()
                self._file.write(self._memory)
                self._memory = bytearray()
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()

    def finish(self) -> Contents:
        file = self._file
        self._file = None
        return LargeFile(file) if file else bytes(self._memory)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


def joined(parts: Iterable[bytes | memoryview]) -> Contents:
    writer = ContentsWriter()
    for part in parts:
        writer.write(part)
    return writer.finish()


def pieces(contents: Contents) -> Iterator[bytes]:
    for start in range(0, len(contents), PIECE_BYTES):
        yield contents[start : start + PIECE_BYTES]


def mapped(contents: Contents) -> mmap.mmap | bytearray:
    """A buffer that may be written to. Until it is, a large file's pages are shared on the host."""
    if isinstance(contents, LargeFile):
        # The kernel would otherwise refuse to map a file that is larger than the memory.
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        return mmap.mmap(contents.fileno(), 0, flags, mmap.PROT_READ | mmap.PROT_WRITE)
    return bytearray(contents)


def path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def scratch_space() -> str | None:
    """In a Spark task and its children, the executor's folder for temporary files."""
    return os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None


def scratch_file() -> IO[bytes]:
    """A new file with no name."""
    return tempfile.TemporaryFile(dir=scratch_space())


def scratch_folder_name() -> str:
    return scratch_space() or tempfile.gettempdir()


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Explains the errors of writing a scratch file."""
    try:
        yield
    except OSError as error:
        kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else SparkdlError
        raise kind(
            f"cannot keep a model's weights in {scratch_folder_name()}: {error.strerror}. Make "
            "room there, or name another disk in TMPDIR (on executors, in spark.local.dir)."
        ) from None
