"""Reads and writes HDF5 files in memory, so that they are sent and stored like any other bytes."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.blobs import check_shape

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: A few bytes can declare gigabytes that were never written, so only small datasets may do so.
_MAX_UNWRITTEN_VALUES = 1 << 16


def is_hdf5(data: bytes) -> bool:
    """The signature may follow a header of 512 bytes, or 1,024, and so on. MATLAB writes one."""
    offsets = [0, *(1 << power for power in range(9, len(data).bit_length()))]
    return any(data.startswith(_SIGNATURE, offset) for offset in offsets)


@contextmanager
def open_bytes(data: bytes, name: str) -> Iterator[Any]:
    """Opens the bytes as an h5py.File. Errors inside the block report the file as damaged."""
    import h5py

    try:
        with h5py.File(io.BytesIO(data), "r") as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise SparkdlError(
            f"{name} is a truncated or damaged HDF5 file ({error}). Copy or download it again."
        ) from None


def build_file(fill: Callable[[Any], None]) -> bytes:
    """The bytes of a new file, after `fill` has written to it."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        fill(file)
    return buffer.getvalue()


def read_array(dataset: Any, name: str, dtype: Any = np.float32) -> Array:
    check_shape(dataset.shape, f"{name}: {dataset.name}")
    if dataset.size and not dataset.id.get_storage_size():
        if dataset.size > _MAX_UNWRITTEN_VALUES:
            raise SparkdlError(f"{name}: {dataset.name} holds no values. The file is damaged.")
        warn_once(
            f"{name}: {dataset.name} was never written, so all its values are "
            f"{dataset.fillvalue}, here as in Caffe."
        )
    return np.asarray(dataset[()], dtype=dtype)
