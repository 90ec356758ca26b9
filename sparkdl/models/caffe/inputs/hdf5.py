"""The rows of the HDF5 files that a text file lists."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.order import Blocks
from sparkdl.data.records import BlockCache, Dataset, Reader, Records
from sparkdl.errors import SparkdlError, format_shape, suggest_or_list
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.blobs import check_shape
from sparkdl.models.caffe.formats.hdf5 import is_hdf5
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import base_name, display
from sparkdl.storage.text import decode_text

#: The window of a shuffle is a process's own memory here, and not the page cache.
_WINDOW_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class Hdf5Dataset(Dataset):
    paths: Sequence[str]
    #: What ids call each file.
    file_names: Sequence[str]
    #: The index of each file's first row, and then the number of rows.
    starts: Sequence[int]
    tops: Sequence[str]
    #: The shape of each top's rows, which is the one that they have in the first file.
    row_shapes: Sequence[Shape]

    def open(self, shuffled: bool = False) -> Reader:
        return partial(self._read, BlockCache(self.blocks, shuffled, self._load))

    def files(self) -> Sequence[str]:
        return self.paths

    def moved(self, places: Mapping[str, str]) -> "Hdf5Dataset":
        return replace(self, paths=[places[path] for path in self.paths])

    def _late_imports(self) -> list[str]:
        return ["h5py"]

    def _read(self, blocks: BlockCache[list[Array]], indices: Sequence[int]) -> Records:
        places = list(map(blocks.locate, indices))
        columns = [
            np.stack([block[top][at] for block, at in places]) for top in range(len(self.tops))
        ]
        return Records(len(places), lambda index: self._id(indices[index]), columns)

    def _id(self, index: int) -> str:
        file = bisect_right(self.starts, index) - 1
        return f"{self.file_names[file]}:{index - self.starts[file]}"

    def _load(self, rows: range) -> list[Array]:
        parts = []
        first_file = bisect_right(self.starts, rows[0]) - 1
        for number in range(first_file, bisect_right(self.starts, rows[-1])):
            start = self.starts[number]
            span = slice(max(0, rows.start - start), rows.stop - start)
            with _opened(self.paths[number]) as file:
                arrays = [np.asarray(file[top][span], np.float32) for top in self.tops]
            pairs = zip(arrays, self.row_shapes, strict=True)
            parts.append([array.reshape(len(array), *shape) for array, shape in pairs])
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


def index_hdf5(source: str, tops: Sequence[str], storage: Storage) -> Hdf5Dataset:
    """`source` may be one HDF5 file in place of the list."""
    paths = [source]
    if not is_hdf5(storage.head(source, 8)):
        lines = decode_text(storage.read(source)).split("\n")
        listed = [path for line in lines for path in _paths_on(line, source, storage)]
        paths = [storage.find(path, "HDF5 file", source) for path in listed]
    names = list(map(base_name, paths))
    paths = list(map(storage.local_copy, paths))
    if len(set(names)) < len(names):
        names = list(map(display, paths))
    counts = []
    shapes: dict[str, Shape] = {}
    for path in paths:
        with _opened(path) as file:
            found = {top: _shape(file, top, display(path)) for top in tops}
        counts.append(found[tops[0]][0])
        for top, shape in found.items():
            needed = (counts[-1], *shapes.setdefault(top, shape[1:]))
            _check_dataset(f'"{top}" in {display(path)}', shape, needed)
    if not sum(counts):
        raise SparkdlError(
            f"{display(source)} gives no rows. List the HDF5 files, one on each line."
        )
    size = 4 * sum(int(np.prod(shape)) for shape in shapes.values())
    blocks = Blocks.sized_for(sum(counts), size)
    most = max(8, _WINDOW_BYTES // max(1, size * blocks.records_per_block))
    return Hdf5Dataset(
        name=display(source),
        blocks=replace(blocks, blocks_per_window=min(most, blocks.blocks_per_window)),
        paths=paths,
        file_names=names,
        starts=[0, *accumulate(counts)],
        tops=tuple(tops),
        row_shapes=[shapes[top] for top in tops],
    )


def _check_dataset(name: str, shape: Shape, needed: Shape) -> None:
    if shape == needed:
        return
    found = f"{name} is {format_shape(shape)}"
    if shape[0] != needed[0] or math.prod(shape) != math.prod(needed):
        raise SparkdlError(
            f"{found}, but should be {format_shape(needed)}. A file's datasets need equally many "
            "rows, and all files need rows of one shape."
        )
    warn_once(
        f"{found}, and is read as {format_shape(needed)}, here as in Caffe. Give all files rows "
        "of one shape."
    )


def _paths_on(line: str, source: str, storage: Storage) -> list[str]:
    """Caffe takes each word for a path. Where those do not exist, the whole line is one."""
    words = line.split()
    whole = line.strip().strip('"').replace("\\", "/")
    paths = [whole] if whole and not whole.startswith("#") else []

    def exists(path: str) -> bool:
        places = filter(storage.can_reach, storage.places(path, source))
        return any(storage.exists(place) and not storage.is_folder(place) for place in places)

    return words if words != paths and all(map(exists, words)) else paths


def _shape(file: Any, top: str, name: str) -> Shape:
    dataset = file.get(top)
    if not getattr(dataset, "shape", None) or dataset.dtype.kind not in "biuf":
        raise SparkdlError(
            f'{name} has no dataset of numbers called "{top}", and each top reads the one of its '
            f"name.{suggest_or_list(top, file)}"
        )
    check_shape(dataset.shape[1:], f'a row of "{top}" in {name}')
    return tuple(dataset.shape)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError) as error:
        raise SparkdlError(
            f"cannot read {display(path)} as HDF5 ({error}). Copy it again."
        ) from error
