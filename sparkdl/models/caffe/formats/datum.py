"""Reads the Datum records of a database."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array, Shape
from sparkdl.errors import BadRecord, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb

# float_data is not packed: on the wire, each value follows a one-byte tag.
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])
# A negative label and `encoded`, each with its tag.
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
    """Caffe stops at a zero where a field should begin, as in a value padded with zeros."""
    end = len(value.rstrip(b"\0"))
    # The Datum's own last bytes may be zeros too: a label of 0, or a float.
    for size in range(end, min(end + 5, len(value))):
        with suppress(DecodeError):
            return pb.Datum.FromString(value[:size])
    return pb.Datum()


def is_encoded(datum: pb.Datum, by_default: bool) -> bool:
    """`by_default` decides for a record that has neither the `encoded` field nor a size."""
    return datum.encoded or (by_default and not datum.HasField("encoded") and not datum.height)


def raw_pixels(datum: pb.Datum) -> Array:
    """channels x height x width, as uint8 from `data` or float32 from `float_data`."""
    shape = (datum.channels, datum.height, datum.width)
    values: Array = np.frombuffer(datum.data, np.uint8)
    if not values.size:
        alone = pb.Datum()
        alone.float_data.MergeFrom(datum.float_data)
        values = np.frombuffer(alone.SerializeToString(), _TAGGED_FLOAT)["value"]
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


def join_raw(values: Sequence[bytes]) -> tuple[Array, Array] | None:
    """The pixels and labels of a batch, without parsing each record. None if one needs parsing.

    Raw Datums of one shape all begin with the same bytes, and end with one of a few labels.
    """
    try:
        first = pb.Datum.FromString(values[0])
    except DecodeError:
        return None
    shape = (first.channels, first.height, first.width)
    if min(shape) < 1 or first.encoded or (size := math.prod(shape)) > len(values[0]):
        return None
    head = _raw_head(shape)
    if not all(value.startswith(head) and len(value) >= len(head) + size for value in values):
        return None
    labels = [_label_alone(value[len(head) + size :]) for value in values]
    if None in labels:
        return None
    pixels = bytearray().join([memoryview(value)[len(head) : len(head) + size] for value in values])
    return np.frombuffer(pixels, np.uint8).reshape(-1, *shape), np.array(labels, np.int64)


@lru_cache(maxsize=16)
def _raw_head(shape: Shape) -> bytes:
    size = math.prod(shape)
    datum = pb.Datum(channels=shape[0], height=shape[1], width=shape[2], data=bytes(size))
    return datum.SerializeToString()[:-size]


def _label_alone(tail: bytes) -> int | None:
    return _parse_label(tail) if len(tail) <= _LONGEST_TAIL else None


@lru_cache(maxsize=1 << 16)
def _parse_label(tail: bytes) -> int | None:
    try:
        datum = pb.Datum.FromString(tail)
    except DecodeError:
        return None
    plain = all(field.name in ("label", "encoded") for field, _ in datum.ListFields())
    return datum.label if plain and not datum.encoded else None


def image_records(images: Array, labels: Array) -> Iterator[tuple[bytes, bytes]]:
    """Numbered keys and raw Datums, from N x channels x height x width bytes."""
    _, channels, height, width = images.shape
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        datum = pb.Datum(channels=channels, height=height, width=width, label=label)
        datum.data = image.tobytes()
        yield b"%08d" % index, datum.SerializeToString()
