"""The files of HDF5Output layers."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.storage.files import Storage, local_path


class RowFiles:
    """A file's first rows replace it, and later ones are appended."""

    def __init__(self, storage: Storage | None = None) -> None:
        self._storage = storage or Storage()
        #: Where each file grows. One on another file system is published on `close`.
        self._local: dict[str, str] = {}

    def append(self, path: str, rows: Mapping[str, Array]) -> None:
        import h5py

        mode = "a" if path in self._local else "w"
        if mode == "w":
            self._storage.check_writable(path)
            self._local[path] = os.path.abspath(local_path(path) or _scratch_file())
        try:
            with h5py.File(self._local[path], mode) as file:
                for name, values in rows.items():
                    if name not in file:
                        sample = values.shape[1:]
                        file.create_dataset(name, (0, *sample), "f4", maxshape=(None, *sample))
                    if (dataset := file[name]).shape[1:] != values.shape[1:]:
                        raise SparkdlError(
                            f'"{name}" in {path} has rows of {format_shape(dataset.shape[1:])}, so '
                            f"it cannot take {format_shape(values.shape[1:])}. Give each "
                            "HDF5Output layer a file_name of its own."
                        )
                    dataset.resize(len(dataset) + len(values), 0)
                    dataset[len(dataset) - len(values) :] = values
        except OSError as error:
            raise SparkdlError(f"cannot write {path}: {error}.") from None

    def close(self) -> None:
        for path, scratch in self._local.items():
            if local_path(path) is None:
                try:
                    self._storage.publish(path, Path(scratch).read_bytes())
                finally:
                    os.unlink(scratch)
        self._local.clear()


def _scratch_file() -> str:
    descriptor, path = tempfile.mkstemp(".h5", "sparkdl-")
    os.close(descriptor)
    return path
