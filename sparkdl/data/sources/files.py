"""Image files, from a label list or from a folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkdl.arrays import Array
from sparkdl.data.images.folders import list_images
from sparkdl.data.images.label_lists import parse_label_list
from sparkdl.data.images.listed_files import ListedFiles, joined, spellings
from sparkdl.data.labels import Classes, sorted_classes
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Encoded, Reader, Records
from sparkdl.data.sources.columns import Store, read_store, text_at, to_store
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import BadRecord
from sparkdl.logs import warn_once
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display

#: Each file is read by itself, so its size need not limit how many records are shuffled together.
_RECORD_BYTES = 1
#: With fewer records than this, it is no surprise if all their labels differ.
_MANY_LABELS = 12


@dataclass(frozen=True, kw_only=True)
class FileDataset(Dataset):
    #: The local folder that holds the images, and the folder of which that may be a copy.
    root: str
    given_root: str
    #: The ids, the paths as column 0, and any labels. Flat arrays keep a long list small.
    store: Store = field(repr=False)
    #: A file with all the images one after another, followed by each one's end offset as an int64.
    bundle: str | None = None

    def open(self, shuffled: bool = False) -> Reader:
        bundle = np.memmap(self.bundle, np.uint8, "r") if self.bundle else None
        return partial(self._read, bundle)

    def files(self) -> Sequence[str]:
        if self.bundle:
            return [self.bundle]
        # A few of the images show whether a host has the folder.
        sample = [self._path(index) for index in self.sample_indices()]
        return [path for path in sample if os.path.isfile(path)]

    def file_of(self, index: int) -> str:
        return joined(self.given_root, text_at(self.store, "0", index))

    def _late_imports(self) -> list[str]:
        return ["cv2"]

    def gathered(self, path: str) -> "FileDataset":
        ends = np.zeros(len(self), np.int64)
        with open(path, "wb") as bundle:
            for index in range(len(self)):
                with suppress(BadRecord):
                    bundle.write(_read_file(self._path(index)))
                ends[index] = bundle.tell()
            bundle.write(ends.tobytes())
        return replace(self, bundle=path)

    def moved(self, places: Mapping[str, str]) -> "FileDataset":
        return replace(self, bundle=places[str(self.bundle)])

    def _path(self, index: int) -> str:
        return joined(self.root, text_at(self.store, "0", index))

    def _read(self, bundle: Array | None, indices: Sequence[int]) -> Records:
        listed = read_store(self.store, indices)

        def image(index: int) -> Encoded:
            row = indices[index]
            if bundle is None:
                return Encoded(_read_file(self._path(row)))
            ends = bundle[-8 * len(self) :].view(np.int64)
            start = ends[row - 1] if row else 0
            data = bundle[start : ends[row]].tobytes()
            if not data:
                raise BadRecord("its file is missing or empty. Restore it, or remove its line.")
            return Encoded(data)

        return Records(listed.count, listed.id_of, [image, *listed.columns[1:]])


def index_files(
    origin: Origin, storage: Storage, named_in: str | None, classes: Classes | None
) -> FileDataset:
    """Lists the images of a folder or of a label list.

    `classes` are the model's class names, if it has any. With None, no labels are read.
    """
    if origin.label_file is None:
        source = storage.find(origin.path, "image folder", named_in)
    else:
        source = storage.find(origin.label_file, "label list", named_in)
    if origin.label_file is None or storage.is_folder(source):
        listed = list_images(storage, source, classes)
        root = source
        paths = listed.paths
    else:
        files = ListedFiles(storage, source, origin.path, named_in)
        listed = parse_label_list(
            storage.read(source),
            name=display(source),
            exists=files.exists,
            classes=classes,
            label_column=origin.label_column,
        )
        root, paths = files.locate(listed.paths)
    columns = {"id": _texts(listed.ids), "0": _texts(paths)}
    names = [label for label in listed.labels or () if isinstance(label, str)]
    numbers = [label for label in listed.labels or () if not isinstance(label, str)]
    if listed.labels:
        _warn_if_all_differ(display(source), listed.labels)
        columns["1"] = _texts(names) if names else pa.array(numbers, pa.float64())
    return FileDataset(
        name=display(source),
        blocks=Blocks.sized_for(len(paths), _RECORD_BYTES),
        classes=sorted_classes(names),
        labels_are_names=bool(names),
        photos=True,
        column_summary=listed.column_summary,
        label_numbers=tuple(sorted(set(numbers))),
        root=storage.local_copy(root),
        given_root=absolute(root),
        store=to_store(columns),
    )


def _warn_if_all_differ(name: str, labels: Sequence[float] | Sequence[str]) -> None:
    """Some published lists have a running number where others have the label."""
    are_classes = all(isinstance(label, str) or float(label).is_integer() for label in labels)
    if are_classes and len(set(labels)) == len(labels) >= _MANY_LABELS:
        warn_once(f"{name}: no two images have the same label. Check that the labels are not ids.")


def _texts(values: Sequence[str]) -> Any:
    return pa.array([value.encode(errors="surrogateescape") for value in values], pa.large_binary())


def _read_file(path: str) -> bytes:
    for spelling in spellings(path):
        try:
            with open(spelling, "rb") as file:
                return file.read()
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            raise BadRecord(f"cannot read {display(path)}: {error}.") from error
    raise BadRecord(f"its file, {display(path)}, does not exist. Restore it, or remove its line.")
