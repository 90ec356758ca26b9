"""Records as flat arrays: a batch that Arrow brought, or a shard in memory-mapped files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.arrays import Array
from sparkdl.data.order import Blocks
from sparkdl.data.records import Column, Dataset, Encoded, Reader, Records, Value
from sparkdl.errors import BadRecord, format_shape

#: "NAME.numbers" has one value for each record. "NAME.bytes", "NAME.text" or "NAME.floats" has
#: them all end to end, up to "NAME.ends". An image has "NAME.sizes" too, with four for each.
Store: TypeAlias = Mapping[str, Array]
#: The fields of an image's struct, after `data`.
IMAGE_FIELDS = ("channels", "height", "width", "encoded")


def to_store(columns: Mapping[str, Any]) -> dict[str, Array]:
    """From Arrow arrays named "id", "0", "1" and so on. Bytes are not copied."""
    store: dict[str, Array] = {}
    for name, array in columns.items():
        if pa.types.is_struct(array.type):
            parts = dict(zip((each.name for each in array.type), array.flatten(), strict=True))
            sizes = [np.asarray(parts[each].cast(pa.int32()).fill_null(0)) for each in IMAGE_FIELDS]
            store[f"{name}.sizes"], array = np.stack(sizes, 1).ravel(), parts["data"]
        if pa.types.is_floating(array.type):
            store[f"{name}.numbers"] = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            is_image, whole = f"{name}.sizes" in store, pa.types.is_integer(array.type.value_type)
            values = array.flatten().to_numpy(zero_copy_only=False)
            values = values.astype(np.uint8 if is_image and whole else np.float32)
            ends = np.asarray(pc.list_value_length(array).fill_null(0)).cumsum(dtype=np.int64)
            if is_image:
                store |= {
                    f"{name}.bytes": values.view(np.uint8),
                    f"{name}.ends": ends * values.itemsize,
                }
            else:
                store |= {f"{name}.floats": values, f"{name}.ends": ends}
        else:
            kind = "bytes" if f"{name}.sizes" in store else "text"
            array = array.cast(pa.large_binary()).fill_null(b"")
            _, offsets, data = array.buffers()
            edges = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
            store[f"{name}.{kind}"] = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
            store[f"{name}.ends"] = edges[1:] - edges[0]
    return store


class StoreWriter:
    """Appends stores to files in a folder, which `map_store` then reads."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._ends: dict[str, int] = {}

    def append(self, store: Store) -> None:
        for name, array in store.items():
            if name.endswith(".ends"):
                array = array + self._ends.get(name, 0)
                self._ends[name] = int(array[-1])
            with open(self._folder / f"{name}.{array.dtype.name}", "ab") as file:
                file.write(np.ascontiguousarray(array).data)


def map_store(folder: str) -> Store:
    store = {}
    for path in Path(folder).iterdir():
        dtype = path.suffix[1:]
        mapped = np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)
        store[path.stem] = np.asarray(mapped)
    return store


@dataclass(frozen=True, kw_only=True)
class StoreDataset(Dataset):
    store: Store = field(repr=False)

    def open(self, shuffled: bool = False) -> Reader:
        return partial(read_store, self.store)


@dataclass(frozen=True, kw_only=True)
class FrameDataset(StoreDataset):
    """Stands for a DataFrame. `store` has only its first rows, and Spark brings the rest.

    Its length is 0 where no job needs it.
    """

    #: Tells it from the job's other frames.
    token: str

    def sample(self) -> Records:
        return read_store(self.store, range(count_of(self.store)))

    def shard_folder(self, spool: str, rank: int) -> str:
        return os.path.join(spool, self.token, str(rank))


def dataset_of(store: Store, name: str = "") -> StoreDataset:
    count = count_of(store)
    blocks = Blocks.sized_for(count, sum(each.nbytes for each in store.values()) / max(1, count))
    return StoreDataset(name=name, blocks=blocks, store=store)


def count_of(store: Store) -> int:
    return len(store.get("id.ends", ()))


def read_store(store: Store, indices: Sequence[int]) -> Records:
    rows = np.asarray(indices, np.int64)
    names = sorted({int(key.partition(".")[0]) for key in store if key[0].isdigit()})
    columns = [_column(store, str(name), rows) for name in names]
    return Records(len(rows), lambda index: text_at(store, "id", rows[index]), columns)


def text_at(store: Store, name: str, row: int) -> str:
    """An id must be valid Unicode, for Spark. A file's name need not be."""
    ends = store[f"{name}.ends"]
    raw = store[f"{name}.text"][ends[row - 1] if row else 0 : ends[row]].tobytes()
    return raw.decode(errors="backslashreplace" if name == "id" else "surrogateescape")


def _column(store: Store, name: str, rows: Array) -> Column:
    if f"{name}.numbers" in store:
        numbers: Array = store[f"{name}.numbers"][rows]
        return numbers
    if f"{name}.text" in store:
        return lambda index: text_at(store, name, rows[index])
    ends = store[f"{name}.ends"]
    starts, stops = np.where(rows > 0, ends[rows - 1], 0), ends[rows]
    values = store.get(f"{name}.floats", store.get(f"{name}.bytes"))
    assert values is not None
    pieces = [
        values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
    ]
    if f"{name}.floats" in store:
        return pieces.__getitem__
    sizes = store[f"{name}.sizes"].reshape(-1, len(IMAGE_FIELDS))[rows].astype(np.int64)
    if len(rows) and (sizes == sizes[0]).all() and sizes[0, :3].min() > 0 and not sizes[0, 3]:
        channels, height, width, _ = sizes[0]
        if (stops - starts == channels * height * width).all():
            return np.concatenate(pieces).reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return lambda index: _image(pieces[index], *sizes[index].tolist())


def _image(data: Array, channels: int, height: int, width: int, encoded: int) -> Value:
    """Raw pixels are interleaved here, as bytes or as float32."""
    if not len(data):
        raise BadRecord(
            "it has no image: its bytes are null or empty, as when the file was missing or "
            "unreadable. A path beside them is not opened."
        )
    if encoded:
        return Encoded(data.tobytes())
    count = channels * height * width
    if min(channels, height, width) < 1 or len(data) not in (count, 4 * count):
        raise BadRecord(
            f"it should be {format_shape((channels, height, width))} raw pixels, but has "
            f"{len(data):,} bytes. Correct its channels, height and width or, for an image file, "
            "set `encoded` or the layer's image_encoded."
        )
    pixels = data if len(data) == count else np.frombuffer(data.tobytes(), "<f4")
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)
