"""Reads and writes the Java-serialized keys of CaffeOnSpark's SequenceFiles.

They are parsed here and never given to a JVM, which would refuse the classes of an older Scala, and
would run the code of whatever class a key named.
"""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sparkdl.errors import BadRecord

_MAGIC = b"\xac\xed\x00\x05"
# The tags of Java's object stream.
_NULL = ord("p")
_REFERENCE = ord("q")
_CLASS = ord("r")
_OBJECT = ord("s")
_STRING = ord("t")
_END = ord("x")
_LONG_STRING = ord("|")
#: References number the stream's strings, classes and objects from here.
_FIRST_HANDLE = 0x7E0000
#: The `struct` format for the type code of each of Java's primitive types.
_PRIMITIVES = dict(zip(b"BCDFIJSZ", "bHdfiqh?", strict=True))
_SERIALIZABLE_FLAG = 2
_MAX_DEPTH = 8
#: These bytes end the description of a class that has no superclass.
_BEFORE_FIELDS = bytes([_END, _NULL])
#: A usual key has far fewer bytes than this beside its id and its label.
_MOST_FRAME_BYTES = 2048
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
    return _parse_by_frame(data) or _parse_whole(data)


def _parse_by_frame(data: bytes) -> Key | None:
    """Parses a key of a usual kind about twenty times as fast, or returns None.

    The id and the label follow the description of the key's class, as two strings. The bytes
    around them repeat from key to key, and so are parsed only once.
    """
    start = data.find(_BEFORE_FIELDS) + len(_BEFORE_FIELDS)
    end = start
    texts = []
    for _ in range(2):
        header = data[end : end + 3]
        if len(header) < 3 or header[0] != _STRING:
            return None
        text_start = end + len(header)
        end = text_start + int.from_bytes(header[1:], "big")
        texts.append(data[text_start:end])
    if end > len(data) or len(data) - end + start > _MOST_FRAME_BYTES:
        return None
    sizes = _fields_of_frame(data[:start], data[end:])
    if sizes is None:
        return None
    try:
        return Key(_from_java_utf8(texts[0]), _from_java_utf8(texts[1]), *sizes)
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def _fields_of_frame(before: bytes, after: bytes) -> tuple[int, int, int, bool] | None:
    """The fields after the label, if two strings between those bytes are the id and the label."""
    found = []
    # A field that refers to one of the strings is refused, or differs between the two trials.
    for texts in (("the id", "the label"), ("", "")):
        try:
            key = _parse_whole(b"".join([before, *map(_string, texts), after]))
        except BadRecord:
            return None
        if (key.id, key.label) != texts:
            return None
        found.append((key.channels, key.height, key.width, key.encoded))
    return found[0] if found[0] == found[1] else None


def _parse_whole(data: bytes) -> Key:
    try:
        if not data.startswith(_MAGIC):
            raise ValueError
        fields = _Stream(data).value(0)
        # The key is a Scala tuple, with the fields _1, _2 and so on, or a pair.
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
    """Serializes the key as a scala.Tuple6 of two strings, three Integers and a Boolean."""
    object_type = _string("Ljava/lang/Object;")
    tuple_fields = [b"L" + _name(f"_{number}") + object_type for number in range(1, 7)]
    tuple_class = _class_description("scala.Tuple6", tuple_fields)
    number_class = _class_description("java.lang.Number", [])
    integer_class = _class_description("java.lang.Integer", [b"I" + _name("value")], number_class)
    boolean_class = _class_description("java.lang.Boolean", [b"Z" + _name("value")])
    new_object = bytes([_OBJECT])

    parts = [_MAGIC, new_object, tuple_class, _string(key.id), _string(key.label)]
    for size in (key.channels, key.height, key.width):
        parts += [new_object, integer_class, struct.pack(">i", size)]
    parts += [new_object, boolean_class, bytes([key.encoded])]
    return b"".join(parts)


@dataclass
class _Class:
    name: str
    #: The type code and the name of each field, those of its superclasses first.
    fields: list[tuple[int, str]]


class _Stream:
    """Reads the part of Java's object stream that strings, boxed numbers and plain objects need."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = len(_MAGIC)
        #: Each string, class and object so far. A reference is an index into this list.
        self._handles: list[Any] = []

    def value(self, depth: int) -> Any:
        tag = self._number("B")
        if depth > _MAX_DEPTH:
            raise ValueError
        if tag == _NULL:
            return None
        if tag == _REFERENCE:
            return self._handles[self._number("I") - _FIRST_HANDLE]
        if tag in (_STRING, _LONG_STRING):
            text = self._text("H" if tag == _STRING else "Q")
            self._handles.append(text)
            return text
        if tag == _CLASS:
            handle = self._reserve_handle()
            self._handles[handle] = self._class(depth)
            return self._handles[handle]
        if tag == _OBJECT:
            return self._object(depth)
        raise ValueError

    def _reserve_handle(self) -> int:
        """Java numbers a class or an object before it numbers the values inside."""
        self._handles.append(None)
        return len(self._handles) - 1

    def _object(self, depth: int) -> Any:
        """Returns the value of a boxed number, or any other object's fields by name."""
        kind = self.value(depth + 1)
        if not isinstance(kind, _Class):
            raise ValueError
        handle = self._reserve_handle()
        fields = {}
        for code, name in kind.fields:
            if code in _PRIMITIVES:
                fields[name] = self._number(_PRIMITIVES[code])
            else:
                fields[name] = self.value(depth + 1)
        is_boxed = kind.name.startswith("java.lang.")
        self._handles[handle] = fields["value"] if is_boxed else fields
        return self._handles[handle]

    def _class(self, depth: int) -> _Class:
        name = self._text("H")
        self._offset += 9  # This skips its version and its flags.
        fields = []
        for _ in range(self._number("H")):
            code = self._number("B")
            fields.append((code, self._text("H")))
            if code not in _PRIMITIVES:
                self.value(depth + 1)  # This skips the name of the field's class.
        if self._number("B") != _END:
            raise ValueError
        parent = self.value(depth + 1)
        if isinstance(parent, _Class):
            fields = parent.fields + fields
        return _Class(name, fields)

    def _number(self, code: str) -> Any:
        (number,) = struct.unpack_from(f">{code}", self._data, self._offset)
        self._offset += struct.calcsize(f">{code}")
        return number

    def _text(self, length_code: str) -> str:
        size = self._number(length_code)
        raw = self._data[self._offset : self._offset + size]
        self._offset += size
        if len(raw) < size:
            raise ValueError
        return _from_java_utf8(raw)


def _from_java_utf8(raw: bytes) -> str:
    if raw.isascii():
        return raw.decode()
    # Java's UTF-8 has two bytes for a zero, and encodes each half of a surrogate pair.
    halves = raw.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _java_utf8(text: str) -> bytes:
    """Encodes as Java does: each UTF-16 unit on its own, and a zero as two bytes."""
    if not text.isascii():
        text = "".join(map(chr, memoryview(text.encode("utf-16")[2:]).cast("H")))
    return text.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")


def _name(text: str) -> bytes:
    """Serializes the name of a class or a field: its length, and then its text."""
    return struct.pack(">H", len(text)) + text.encode()


def _string(text: str) -> bytes:
    raw = _java_utf8(text)
    if len(raw) <= 0xFFFF:
        return struct.pack(">BH", _STRING, len(raw)) + raw
    return struct.pack(">BQ", _LONG_STRING, len(raw)) + raw


def _class_description(name: str, fields: list[bytes], parent: bytes = bytes([_NULL])) -> bytes:
    """`fields` and `parent`, the superclass, are serialized already."""
    header = struct.pack(">qBH", _VERSIONS[name], _SERIALIZABLE_FLAG, len(fields))
    return b"".join([bytes([_CLASS]), _name(name), header, *fields, bytes([_END]), parent])
