"""Stores masks, which have a class number for each pixel, as grey PNG files of 8 or 16 bits."""

from contextlib import suppress

import cv2
import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.images.decoding import read_header
from sparkdl.errors import BadRecord


def encode_mask(labels: Array) -> bytes:
    """`labels` is height x width, as uint8 or uint16."""
    return cv2.imencode(".png", labels)[1].tobytes()


def decode_mask(data: bytes) -> Array:
    labels = None
    if read_header(data).format == "PNG":
        with suppress(cv2.error):
            labels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if labels is None or labels.ndim != 2:
        raise BadRecord("it is not a grey PNG file.")
    return labels
