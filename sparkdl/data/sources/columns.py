"""Records as flat arrays: a batch that Arrow brought, or a shard in memory-mapped files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.arrays import Array
from sparkdl.data.order import Blocks
from sparkdl.data.records import Column, Dataset, Encoded, Reader, Records, Value
from sparkdl.data.shards import Shard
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
            store[f"{name}.sizes"] = np.stack(sizes, 1).ravel()
            array = parts["data"]
        if pa.types.is_floating(array.type):
            store[f"{name}.numbers"] = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            is_image = f"{name}.sizes" in store
            whole = pa.types.is_integer(array.type.value_type)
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


def to_shard_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Records with a column for each array of their store, so that a trainer need copy none."""
    store = to_store(dict(zip(batch.schema.names, batch.columns, strict=True)))
    columns = {}
    for key, values in store.items():
        name, _, kind = key.partition(".")
        if kind == "numbers":
            columns[key] = pa.array(values)
        elif kind == "sizes":
            columns[key] = pa.FixedSizeListArray.from_arrays(values, len(IMAGE_FIELDS))
        elif kind != "ends":
            offsets = np.concatenate([[0], store[f"{name}.ends"]])
            columns[key] = pa.LargeListArray.from_arrays(offsets, values)
    return pa.record_batch(columns)


def _view_as_store(chunk: pa.RecordBatch) -> Store:
    """The way back from `to_shard_batch`, for a whole record batch of a shard's file."""
    store = {}
    for key, array in zip(chunk.schema.names, chunk.columns, strict=True):
        store[key] = (array.values if pa.types.is_nested(array.type) else array).to_numpy()
        if pa.types.is_large_list(array.type):
            store[f"{key.partition('.')[0]}.ends"] = array.offsets.to_numpy()[1:]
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

    #: Tells it from the job's other frames, and names its shards.
    token: str

    def sample(self) -> Records:
        return read_store(self.store, range(count_of(self.store)))


@dataclass(frozen=True, kw_only=True)
class ShardDataset(Dataset):
    """A trainer's part of a DataFrame, with a store for each chunk of its file."""

    stores: Sequence[Store] = field(repr=False)
    #: The first row of each store, and then the number of rows.
    edges: Array = field(repr=False)
    #: As in a Shard.
    order: Array | None = field(repr=False)

    @staticmethod
    def of(shard: Shard, name: str) -> "ShardDataset":
        return ShardDataset(
            name=name,
            blocks=Blocks.sized_for(len(shard), shard.nbytes / max(1, len(shard))),
            stores=[_view_as_store(chunk) for chunk in shard.chunks],
            edges=shard.edges,
            order=shard.order,
        )

    def open(self, shuffled: bool = False) -> Reader:
        return self._read

    def _read(self, indices: Sequence[int]) -> Records:
        rows = np.asarray(indices, np.int64)
        if self.order is not None:
            rows = self.order[rows]
        if len(self.stores) > 1:
            return _records(_ScatteredRows(self.stores, self.edges, rows))
        return _records(_Rows(self.stores[0] if self.stores else {}, rows))


def dataset_of(store: Store, name: str = "") -> StoreDataset:
    count = count_of(store)
    blocks = Blocks.sized_for(count, sum(each.nbytes for each in store.values()) / max(1, count))
    return StoreDataset(name=name, blocks=blocks, store=store)


def count_of(store: Store) -> int:
    return len(store.get("id.ends", ()))


def read_store(store: Store, indices: Sequence[int]) -> Records:
    return _records(_Rows(store, indices))


def text_at(store: Store, name: str, row: int) -> str:
    """An id must be valid Unicode, for Spark. A file's name need not be."""
    ends = store[f"{name}.ends"]
    raw = store[f"{name}.text"][ends[row - 1] if row else 0 : ends[row]].tobytes()
    return raw.decode(errors="backslashreplace" if name == "id" else "surrogateescape")


class _Rows:
    """Some rows of a store, in the order asked for."""

    def __init__(self, store: Store, indices: Sequence[int] | Array) -> None:
        self.store = store
        self.rows = np.asarray(indices, np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def numbers(self, name: str) -> Array:
        numbers: Array = self.store[f"{name}.numbers"][self.rows]
        return numbers

    def sizes(self, name: str) -> Array:
        sizes: Array = self.store[f"{name}.sizes"].reshape(-1, len(IMAGE_FIELDS))[self.rows]
        return sizes

    def pieces(self, name: str, kind: str) -> list[Array]:
        """A view of each row's bytes or floats."""
        values = self.store[f"{name}.{kind}"]
        ends = self.store[f"{name}.ends"]
        starts = np.where(self.rows > 0, ends[self.rows - 1], 0).tolist()
        stops = ends[self.rows].tolist()
        return [values[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def text(self, name: str, index: int) -> str:
        return text_at(self.store, name, self.rows[index])


class _ScatteredRows(_Rows):
    """Some rows of several stores that have the same arrays. `store` is the first."""

    def __init__(self, stores: Sequence[Store], edges: Array, indices: Array) -> None:
        super().__init__(stores[0], indices)
        self._stores = stores
        self._chunks = np.searchsorted(edges, self.rows, side="right") - 1
        self.rows = self.rows - edges[self._chunks]
        # With no rows, an empty part of the first store gives the results their types.
        chunks = np.unique(self._chunks).tolist() or [0]
        self._parts = [_Rows(stores[chunk], self.rows[self._chunks == chunk]) for chunk in chunks]
        #: For each row, its place among the rows of all the parts.
        self._places = np.argsort(np.argsort(self._chunks, kind="stable"))

    def numbers(self, name: str) -> Array:
        return np.concatenate([part.numbers(name) for part in self._parts])[self._places]

    def sizes(self, name: str) -> Array:
        return np.concatenate([part.sizes(name) for part in self._parts])[self._places]

    def pieces(self, name: str, kind: str) -> list[Array]:
        pieces = [piece for part in self._parts for piece in part.pieces(name, kind)]
        return [pieces[place] for place in self._places.tolist()]

    def text(self, name: str, index: int) -> str:
        return text_at(self._stores[self._chunks[index]], name, self.rows[index])


def _records(rows: _Rows) -> Records:
    names = sorted({int(key.partition(".")[0]) for key in rows.store if key[0].isdigit()})
    columns = [_column(rows, str(name)) for name in names]
    return Records(len(rows), partial(rows.text, "id"), columns)


def _column(rows: _Rows, name: str) -> Column:
    if f"{name}.numbers" in rows.store:
        return rows.numbers(name)
    if f"{name}.text" in rows.store:
        return partial(rows.text, name)
    if f"{name}.floats" in rows.store:
        return rows.pieces(name, "floats").__getitem__
    pieces = rows.pieces(name, "bytes")
    sizes = rows.sizes(name).astype(np.int64)
    if len(rows) and (sizes == sizes[0]).all() and sizes[0, :3].min() > 0 and not sizes[0, 3]:
        channels, height, width, _ = sizes[0]
        if set(map(len, pieces)) == {channels * height * width}:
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
