"""Writes the files of HDF5Output layers."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import local_path


class RowFiles:
    """Writes rows to HDF5 files. A file's first rows replace it, and later ones are appended."""

    def __init__(self, storage: Storage | None = None) -> None:
        self._storage = storage or Storage()
        #: The local file for each path. For a remote path it is temporary, and `close` uploads it.
        self._local: dict[str, str] = {}

    def append(self, path: str, rows: Mapping[str, Array]) -> None:
        import h5py

        mode = "a" if path in self._local else "w"
        if mode == "w":
            self._storage.check_writable(path)
            self._local[path] = os.path.abspath(local_path(path) or _temporary_file())
        try:
            with h5py.File(self._local[path], mode) as file:
                for name, values in rows.items():
                    _append_rows(file, name, values, path)
        except OSError as error:
            raise SparkdlError(f"cannot write {path}: {error}.") from None

    def close(self) -> None:
        for path, temporary in self._local.items():
            if local_path(path) is None:
                try:
                    self._storage.publish(path, Path(temporary).read_bytes())
                finally:
                    os.unlink(temporary)
        self._local.clear()


def _append_rows(file: Any, name: str, values: Array, path: str) -> None:
    """Appends to the dataset `name` of an open h5py.File, which errors call `path`."""
    row_shape = values.shape[1:]
    if name not in file:
        file.create_dataset(name, (0, *row_shape), "f4", maxshape=(None, *row_shape))
    dataset = file[name]
    if dataset.shape[1:] != row_shape:
        raise SparkdlError(
            f'"{name}" in {path} has rows of {format_shape(dataset.shape[1:])}, so it cannot take '
            f"{format_shape(row_shape)}. Give each HDF5Output layer a file_name of its own."
        )
    start = len(dataset)
    dataset.resize(start + len(values), axis=0)
    dataset[start:] = values


def _temporary_file() -> str:
    descriptor, path = tempfile.mkstemp(".h5", "sparkdl-")
    os.close(descriptor)
    return path
