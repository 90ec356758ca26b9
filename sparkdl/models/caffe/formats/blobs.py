"""Converts BlobProto to NumPy and back, without a Python object for each value."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array, Shape
from sparkdl.errors import SparkdlError, format_shape, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.storage.impostors import refuse_impostor

#: Caffe counts a blob's values in a signed 32-bit integer, and allows it this many axes.
MAX_VALUES = 2**31 - 1
MAX_AXES = 32
#: Protobuf's wire type for a packed field.
_LENGTH_DELIMITED = 2
_RAW_TYPES = {pb.BlobProto.DOUBLE: "<f8", pb.BlobProto.FLOAT: "<f4", pb.BlobProto.FLOAT16: "<f2"}


def check_shape(shape: Shape, what: str) -> None:
    """Refuse a shape that is past Caffe's limits, before anything is allocated for it."""
    if len(shape) > MAX_AXES:
        raise SparkdlError(f"{what} would have {len(shape)} axes, and the limit is {MAX_AXES}.")
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_VALUES:
        raise SparkdlError(
            f"{what} would be {format_shape(shape)}, but no size may be negative and a blob holds "
            f"at most {MAX_VALUES:,} values. Check the sizes."
        )


def blob_to_array(blob: pb.BlobProto) -> Array:
    """Returns the blob's data as float32. An old blob comes back with its four axes."""
    legacy = any(blob.HasField(name) for name in ("num", "channels", "height", "width"))
    shape = (blob.num, blob.channels, blob.height, blob.width) if legacy else tuple(blob.shape.dim)
    check_shape(shape, "a stored blob")
    values = _stored_values(blob)
    if len(values) != math.prod(shape):
        raise SparkdlError(
            f"a blob of {format_shape(shape)} holds {len(values):,} values. The file is damaged."
        )
    return values.astype(np.float32).reshape(shape)


def _stored_values(blob: pb.BlobProto) -> Array:
    """Returns the values as a vector of the type that they are stored in."""
    if blob.HasField("raw_data_type") and not (blob.data or blob.double_data):
        raw = blob.raw_data
        raw_type = np.dtype(_RAW_TYPES[blob.raw_data_type])
        return np.frombuffer(raw, raw_type, count=len(raw) // raw_type.itemsize)
    field = "double_data" if blob.double_data else "data"
    dtype = "<f8" if blob.double_data else "<f4"
    count = len(getattr(blob, field))
    # Serialized alone, a packed field ends with its values as one little-endian array.
    values_only = pb.BlobProto()
    getattr(values_only, field).MergeFrom(getattr(blob, field))
    wire = values_only.SerializeToString()
    return np.frombuffer(wire, dtype, offset=len(wire) - count * np.dtype(dtype).itemsize)


def array_to_blob(blob: pb.BlobProto, data: Array, diff: Array | None = None) -> None:
    blob.shape.SetInParent()
    blob.shape.dim.extend(data.shape)
    blob.MergeFromString(_packed(pb.BlobProto.DATA_FIELD_NUMBER, data))
    if diff is not None:
        blob.MergeFromString(_packed(pb.BlobProto.DIFF_FIELD_NUMBER, diff))


def fits(stored: Shape, needed: Shape) -> bool:
    """Whether a stored shape is the needed one. Old files pad to four axes with leading ones."""
    return stored in (needed, (1,) * (4 - len(needed)) + needed)


def parse_blob_file(data: bytes, name: str) -> Array:
    """Parses a .binaryproto file, such as a mean image."""
    refuse_impostor(data, name)
    try:
        blob = pb.BlobProto.FromString(data)
    except DecodeError:
        blob = pb.BlobProto()
    if not (blob.data or blob.double_data):
        raise SparkdlError(f"{name} is not a whole .binaryproto file. Write or copy it again.")
    with located(name):
        return blob_to_array(blob)


def serialize_image_blob(image: Array) -> bytes:
    """Serializes num x channels x height x width as a .binaryproto file.

    It has the four old size fields, as compute_image_mean writes them, because other tools expect
    those.
    """
    num, channels, height, width = image.shape
    head = pb.BlobProto(num=num, channels=channels, height=height, width=width)
    return head.SerializeToString() + _packed(pb.BlobProto.DATA_FIELD_NUMBER, image)


def _packed(field_number: int, values: Array) -> bytes:
    """Serializes a packed float field: its tag, its length as a varint, and its values."""
    payload = values.astype("<f4", copy=False).tobytes()
    header = bytearray([field_number << 3 | _LENGTH_DELIMITED])
    length = len(payload)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    header.append(length)
    return bytes(header) + payload
