"""The Java-serialized keys of CaffeOnSpark's SequenceFiles.

They are parsed, never given to a JVM: that would refuse the classes of an older Scala, and would
run the code of whatever class a key named.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkdl.errors import BadRecord

_MAGIC = b"\xac\xed\x00\x05"
_NULL, _REFERENCE, _CLASS, _OBJECT, _STRING = b"pqrst"
_END, _LONG_STRING, _FIRST_HANDLE = b"x"[0], b"|"[0], 0x7E0000
_PRIMITIVES = dict(zip(b"BCDFIJSZ", "bHdfiqh?", strict=True))
_MAX_DEPTH = 8
#: The serialVersionUID of each class that we write, with the Scala of Spark 4.
_VERSIONS = {
    "scala.Tuple6": -8509888996511846352,
    "java.lang.Integer": 1360826667806852920,
    "java.lang.Number": -8742448824652078965,
    "java.lang.Boolean": -3665804199014368530,
}


class Key(NamedTuple):
    id: str
    label: str
    channels: int = 0
    height: int = 0
    width: int = 0
    encoded: bool = True


def parse_key(data: bytes) -> Key:
    try:
        if not data.startswith(_MAGIC):
            raise ValueError
        fields = _Stream(data).value(0)
        if "first" in fields:
            fields = {"_1": fields["first"], "_2": fields["second"]}
        name, label, *rest = (fields[f"_{index + 1}"] for index in range(len(fields)))
        if not all(isinstance(each, str | int | float) for each in (name, label)):
            raise ValueError
        if not rest:
            return Key(str(name), str(label))
        *sizes, encoded = rest
        channels, height, width = (min(max(int(size), -1), 2**31 - 1) for size in sizes)
        return Key(str(name), str(label), channels, height, width, bool(encoded))
    except (ValueError, TypeError, LookupError, OverflowError, struct.error):
        raise BadRecord(
            "its key is not one of CaffeOnSpark's: a Java-serialized (id, label) or (id, label, "
            "channels, height, width, encoded). Write the file with `sparkdl convert`."
        ) from None


def serialize_key(key: Key) -> bytes:
    """A scala.Tuple6."""
    slots = b"".join(b"L" + _utf(f"_{n}") + b"t" + _utf("Ljava/lang/Object;") for n in range(1, 7))
    integer = _class("java.lang.Integer", 1, b"I" + _utf("value"), _class("java.lang.Number"))
    return b"".join(
        [
            _MAGIC + b"s" + _class("scala.Tuple6", 6, slots),
            *(_string(text) for text in key[:2]),
            *(b"s" + integer + struct.pack(">i", size) for size in key[2:5]),
            b"s" + _class("java.lang.Boolean", 1, b"Z" + _utf("value")) + bytes([key.encoded]),
        ]
    )


@dataclass
class _Class:
    name: str
    #: The type code and the name of each field, those of its superclasses first.
    fields: list[tuple[int, str]]


class _Stream:
    """As much of Java's object stream as strings, boxed numbers and plain objects need."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, len(_MAGIC)
        self._handles: list[Any] = []

    def value(self, depth: int) -> Any:
        tag = self._number("B")
        if depth > _MAX_DEPTH:
            raise ValueError
        if tag == _NULL:
            return None
        if tag == _REFERENCE:
            return self._handles[self._number("I") - _FIRST_HANDLE]
        handle = len(self._handles)
        if tag in (_STRING, _LONG_STRING):
            self._handles.append(self._text("H" if tag == _STRING else "Q"))
        elif tag == _CLASS:
            self._handles.append(None)
            self._handles[handle] = self._class(depth)
        elif tag == _OBJECT and isinstance(kind := self.value(depth + 1), _Class):
            handle = len(self._handles)
            self._handles.append(None)
            fields = {
                name: self._number(_PRIMITIVES[code])
                if code in _PRIMITIVES
                else self.value(depth + 1)
                for code, name in kind.fields
            }
            self._handles[handle] = (
                fields["value"] if kind.name.startswith("java.lang.") else fields
            )
        else:
            raise ValueError
        return self._handles[handle]

    def _class(self, depth: int) -> _Class:
        name, fields = self._text("H"), []
        self._at += 9  # Its version and its flags.
        for _ in range(self._number("H")):
            fields.append((self._number("B"), self._text("H")))
            if fields[-1][0] not in _PRIMITIVES:
                self.value(depth + 1)
        if self._number("B") != _END:
            raise ValueError
        parent = self.value(depth + 1)
        return _Class(name, parent.fields + fields if isinstance(parent, _Class) else fields)

    def _number(self, code: str) -> Any:
        (number,) = struct.unpack_from(f">{code}", self._data, self._at)
        self._at += struct.calcsize(f">{code}")
        return number

    def _text(self, length_code: str) -> str:
        size = self._number(length_code)
        raw, self._at = self._data[self._at : self._at + size], self._at + size
        if len(raw) < size:
            raise ValueError
        # Java's UTF-8 has two bytes for a zero, and encodes each half of a surrogate pair.
        halves = raw.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _java_utf8(text: str) -> bytes:
    if not text.isascii():
        text = "".join(map(chr, memoryview(text.encode("utf-16")[2:]).cast("H")))
    return text.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")


def _utf(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


def _string(text: str) -> bytes:
    raw = _java_utf8(text)
    short = len(raw) <= 0xFFFF
    return (
        b"t" + struct.pack(">H", len(raw)) if short else b"|" + struct.pack(">Q", len(raw))
    ) + raw


def _class(name: str, count: int = 0, fields: bytes = b"", parent: bytes = b"p") -> bytes:
    return (
        b"r" + _utf(name) + struct.pack(">qBH", _VERSIONS[name], 2, count) + fields + b"x" + parent
    )
