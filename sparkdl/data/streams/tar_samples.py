"""Reads a tar as WebDataset's samples: runs of members whose names differ only in their ending."""

import io
import re
import tarfile
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import pyarrow as pa

from sparkdl.data.streams.stored_files import RetryingFile
from sparkdl.logs import warn_once

KEY = "__key__"
_BUFFER_BYTES = 1 << 20
#: A tar ends with two blocks of zeros, and with more that fill its last record.
_USUAL_END_BYTES = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE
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
        yield from _samples(buffered, source.uri, endings)
    finally:
        # Otherwise it would close the file, which is the caller's.
        buffered.detach()


def _samples(file: BinaryIO, uri: str, endings: Collection[str]) -> Iterator[StoredSample]:
    sample = None
    for member in _members(file, uri):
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
        sample.members[ending] = _value(file, uri, member, ending) if ending in endings else None
    if sample:
        yield sample


def _members(file: BinaryIO, uri: str) -> Iterator[tarfile.TarInfo]:
    archive = tarfile.TarFile(fileobj=file, encoding="utf-8", errors="replace")
    # The offset is still 0 if there is no member, and Python 3.10 would then seek to -1.
    while archive.offset and (member := archive.next()):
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
    if (zeros := file.tell() - archive.offset) > _USUAL_END_BYTES:
        warn_once(
            f"{uri} ends with {zeros:,} bytes of zeros, which is more than a tar usually has. If a "
            "download or a copy was cut short, samples are missing. Then repeat it."
        )


def _value(file: BinaryIO, uri: str, member: tarfile.TarInfo, ending: str) -> Value | None:
    """It is None if the bytes are no value of the column's type, which makes a bad row."""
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
        warn_once(
            f'{uri} has a member with the ending "{ending}" that is not {wanted}. Each such member '
            "is read as null. Correct them, or give them another ending."
        )
        return None
