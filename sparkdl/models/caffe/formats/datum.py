"""Reads the Datum records of a database."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array, Shape
from sparkdl.errors import BadRecord, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb

# float_data is not packed: on the wire, each value follows a one-byte tag.
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])
# The most bytes that can follow the pixels: a negative label and `encoded`, each with its tag.
_LONGEST_TAIL = 13


def record_id(key: bytes | memoryview) -> str:
    return str(key, "utf-8", "backslashreplace")


def parse_datum(value: bytes | memoryview) -> pb.Datum:
    try:
        datum = pb.Datum.FromString(bytes(value))
    except DecodeError:
        datum = _parse_padded(bytes(value))
    if not (datum.channels or datum.encoded or datum.HasField("data")):
        raise BadRecord("it is not a Caffe Datum. Each value in the LMDB must be one.")
    return datum


def _parse_padded(value: bytes) -> pb.Datum:
    """Parses a value that is padded with zeros, as Caffe does: a zero ends the fields."""
    end = len(value.rstrip(b"\0"))
    # The Datum's own last bytes may be zeros too: a label of 0, or a float.
    for size in range(end, min(end + 5, len(value))):
        with suppress(DecodeError):
            return pb.Datum.FromString(value[:size])
    return pb.Datum()


def is_encoded(datum: pb.Datum, by_default: bool) -> bool:
    """Whether the Datum holds an image file, and not raw pixels.

    `by_default` decides for a record that has neither the `encoded` field nor a size.
    """
    return datum.encoded or (by_default and not datum.HasField("encoded") and not datum.height)


def raw_pixels(datum: pb.Datum) -> Array:
    """Returns channels x height x width, as uint8 from `data` or float32 from `float_data`."""
    shape = (datum.channels, datum.height, datum.width)
    values: Array = np.frombuffer(datum.data, np.uint8)
    if not values.size:
        # Serializing the floats and viewing the bytes avoids a Python object for each value.
        floats_only = pb.Datum()
        floats_only.float_data.MergeFrom(datum.float_data)
        values = np.frombuffer(floats_only.SerializeToString(), _TAGGED_FLOAT)["value"]
    if min(shape) < 1 or values.size < math.prod(shape):
        raise BadRecord(
            f"it declares {format_shape(shape)} but holds {values.size:,} values. Correct its "
            "channels, height and width, or set `encoded` if it holds an image file."
        )
    if values.size > math.prod(shape):
        warn_once(
            f"a Datum declares {format_shape(shape)} but holds more values. Only the first ones "
            "are read, here as in Caffe. Check its channels, height and width."
        )
    return values[: math.prod(shape)].reshape(shape)


class RawRecords(NamedTuple):
    """Raw Datums of one shape."""

    shape: Shape
    #: A view of each record's pixels, and each record's label.
    pixels: list[memoryview]
    labels: list[int]

    def joined(self) -> tuple[Array, Array]:
        """The pixels as N x channels x height x width uint8, and the labels as N int64."""
        pixels = np.frombuffer(bytearray().join(self.pixels), np.uint8)
        return pixels.reshape(-1, *self.shape), np.array(self.labels, np.int64)


def find_raw(values: Sequence[bytes | memoryview]) -> RawRecords | None:
    """Finds the records' pixels and labels without parsing each, or returns None if it cannot.

    Raw Datums of one shape all begin with the same bytes, and end with one of a few labels.
    """
    try:
        first = pb.Datum.FromString(bytes(values[0]))
    except DecodeError:
        return None
    shape = (first.channels, first.height, first.width)
    size = math.prod(shape)
    if min(shape) < 1 or first.encoded or size > len(values[0]):
        return None
    head = _raw_head(shape)
    start = len(head)
    end = start + size
    raw = RawRecords(shape, [], [])
    for value in [memoryview(each) for each in values]:
        if len(value) < end or value[:start].tobytes() != head:
            return None
        label = _label_of_tail(value[end:].tobytes())
        if label is None:
            return None
        raw.pixels.append(value[start:end])
        raw.labels.append(label)
    return raw


@lru_cache(maxsize=16)
def _raw_head(shape: Shape) -> bytes:
    """The bytes that come before the pixels in every raw Datum of this shape."""
    size = math.prod(shape)
    datum = pb.Datum(channels=shape[0], height=shape[1], width=shape[2], data=bytes(size))
    return datum.SerializeToString()[:-size]


def _label_of_tail(tail: bytes) -> int | None:
    """The label in the bytes after the pixels, or None if those bytes hold anything else."""
    return _parse_label(tail) if len(tail) <= _LONGEST_TAIL else None


@lru_cache(maxsize=1 << 16)
def _parse_label(tail: bytes) -> int | None:
    try:
        datum = pb.Datum.FromString(tail)
    except DecodeError:
        return None
    has_only_label = all(field.name in ("label", "encoded") for field, _ in datum.ListFields())
    return datum.label if has_only_label and not datum.encoded else None


def image_records(images: Array, labels: Array) -> Iterator[tuple[bytes, bytes]]:
    """Yields numbered keys and raw Datums, from N x channels x height x width uint8 images."""
    _, channels, height, width = images.shape
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        datum = pb.Datum(channels=channels, height=height, width=width, label=label)
        datum.data = image.tobytes()
        yield b"%08d" % index, datum.SerializeToString()
