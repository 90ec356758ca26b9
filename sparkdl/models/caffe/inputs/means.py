"""Reads the mean that a data layer subtracts."""

import io

import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.blobs import parse_blob_file
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display


def read_mean(path: str, storage: Storage, named_in: str | None = None) -> Array:
    """channels x height x width, from a .binaryproto or the .npy that pycaffe's examples use."""
    found = storage.find(path, "mean_file", named_in)
    name = display(found)
    data = storage.read(found)
    if data.startswith(b"\x93NUMPY"):
        try:
            mean: Array = np.load(io.BytesIO(data), allow_pickle=False).astype(np.float32)
        except (ValueError, EOFError, MemoryError):
            raise SparkdlError(f"{name} is not a whole array of numbers.") from None
    else:
        mean = _first_image(parse_blob_file(data, name), name)
    if mean.ndim not in (3, 4) or mean.size != np.prod(mean.shape[-3:]):
        raise SparkdlError(f"{name} is {format_shape(mean.shape)}, not one image.")
    return mean.reshape(mean.shape[-3:])


def _first_image(blob: Array, name: str) -> Array:
    """Caffe takes the first axis for the images, and gives missing axes a size of 1."""
    if blob.ndim < 3 and blob.shape[:1] == (1,):
        return blob.reshape(-1, 1, 1)
    if blob.ndim != 4:
        return blob
    if len(blob) > 1:
        warn_once(
            f"{name} is {format_shape(blob.shape)}, and only the first of its {len(blob)} images "
            "is the mean, here as in Caffe."
        )
    return blob[:1]
