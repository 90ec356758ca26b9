"""Reads a tar as WebDataset's samples: runs of members whose names differ only in their ending."""

import io
import re
import tarfile
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import pyarrow as pa

from sparkdl.data.streams.stored_files import RetryingFile

KEY = "__key__"
_BUFFER_BYTES = 1 << 20
#: The ending begins at the first dot after the last slash.
_MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
#: WebDataset keeps such names for facts about the whole tar.
_METADATA_NAME = re.compile(r"__[^/]*__($|/)")

Value = bytes | str | int


@dataclass
class StoredSample:
    key: str
    #: Where its first header is in the tar.
    offset: int
    #: By ending. A member that was not asked for is None.
    members: dict[str, Value | None] = field(default_factory=dict)


def column_type(ending: str) -> pa.DataType:
    """JSON stays text, since its values may have another shape in each sample."""
    last = ending.rpartition(".")[2]
    if last == "cls":
        return pa.int64()
    return pa.string() if last in (KEY, "txt", "json") else pa.binary()


def read_samples(
    source: RetryingFile, offset: int, endings: Collection[str]
) -> Generator[StoredSample, None, None]:
    """The samples from `offset` on, with the values of those endings. Damage is a ValueError."""
    buffered = io.BufferedReader(source, _BUFFER_BYTES)
    try:
        buffered.seek(offset)
        yield from _samples(buffered, endings)
    finally:
        # Otherwise it would close the file, which is the caller's.
        buffered.detach()


def _samples(file: BinaryIO, endings: Collection[str]) -> Iterator[StoredSample]:
    sample = None
    for member in _members(file):
        match = _MEMBER_NAME.fullmatch(member.name)
        if not match or member.isdir() or _METADATA_NAME.match(member.name):
            continue
        key = match[1]
        ending = match[2].lower()
        if sample is None or key != sample.key:
            if sample:
                yield sample
            sample = StoredSample(key, member.offset)
        if ending in sample.members:
            raise ValueError(f'it has the member "{member.name}" twice')
        sample.members[ending] = _value(file, member, ending) if ending in endings else None
    if sample:
        yield sample


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    archive = tarfile.TarFile(fileobj=file, encoding="utf-8", errors="replace")
    while member := archive.next():
        # It would keep every header that it has read.
        archive.members.clear()  # type: ignore[attr-defined]
        yield member
    # tarfile takes a damaged header, or a missing one, for the end.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise ValueError(f"it has neither a header nor a proper end at byte {archive.offset:,}")
    while block := file.read(_BUFFER_BYTES):
        if block.strip(b"\0"):
            raise ValueError(f"it goes on after its end at byte {archive.offset:,}")


def _value(file: BinaryIO, member: tarfile.TarInfo, ending: str) -> Value:
    if not member.isfile() or member.issparse():
        raise ValueError(
            f'its member "{member.name}" is a link or a sparse file, and not a plain one (use '
            "tar --dereference --hard-dereference)"
        )
    file.seek(member.offset_data)
    data = file.read(member.size)
    if len(data) < member.size:
        raise ValueError(f'it ends inside its member "{member.name}"')
    kind = column_type(ending)
    try:
        if kind == pa.int64():
            return int(data.decode("utf-8-sig"))
        return data.decode("utf-8-sig") if kind == pa.string() else data
    except ValueError:
        wanted = "a whole number" if kind == pa.int64() else "UTF-8"
        raise ValueError(f'its member "{member.name}" is not {wanted}') from None
