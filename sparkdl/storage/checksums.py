"""Checksums of files, and of a file that holds its own.

Such a file is written with `BLANK` in some field that its format stores as plain bytes. `seal` then
fills that in. So every byte is covered, and is checked before any parser has seen it.
"""

import hashlib
import re

from sparkdl.storage.large_files import Contents, LargeFile

_LABEL = "sparkdl-sha256:"
_ZEROS = "0" * 64
BLANK = _LABEL + _ZEROS
_FIELD = re.compile(rf"{_LABEL}([0-9a-f]{{64}})".encode())


def sha256(data: Contents) -> str:
    if isinstance(data, LargeFile):
        return data.sha256
    return hashlib.sha256(data).hexdigest()


def seal(data: bytes) -> bytes:
    """Returns `data` with its own checksum in place of the zeros of `BLANK`."""
    return data.replace(BLANK.encode(), f"{_LABEL}{sha256(data)}".encode(), 1)


def is_sealed(data: bytes) -> bool:
    return _FIELD.search(data) is not None


def is_intact(data: bytes) -> bool:
    """Returns whether `data` was sealed, and has not changed since."""
    field = _FIELD.search(data)
    if not field:
        return False
    view = memoryview(data)
    digest = hashlib.sha256(view[: field.start(1)])
    digest.update(_ZEROS.encode())
    digest.update(view[field.end(1) :])
    return digest.hexdigest().encode() == field[1]
