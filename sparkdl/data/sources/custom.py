"""A user's own reader: a class with `__len__` and `__getitem__`, made from the layer's source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np

from sparkdl import user_code
from sparkdl.arrays import Array
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Encoded, Reader, Records, Value
from sparkdl.errors import BadRecord, SparkdlError


@dataclass(frozen=True, kw_only=True)
class CustomDataset(Dataset):
    """The records of a user's reader. `name` is the name of its class."""

    source: str
    folder: str | None
    #: The key of each column in a record that is a dict, and whether the column is an image.
    columns: Sequence[tuple[str, bool]]

    def open(self, shuffled: bool = False) -> Reader:
        reader = _create_reader(self.name, self.source, self.folder)
        return partial(self._read, reader, Lock())

    def _read(self, reader: Any, lock: Lock, indices: Sequence[int]) -> Records:
        @cache
        def record(index: int) -> Mapping[str, Any]:
            # The user's code need not be safe for threads.
            with lock, user_code.running(f"{self.name}[{indices[index]}]", BadRecord):
                found = reader[indices[index]]
            if found is None:
                raise BadRecord(f"{self.name} gave None for it.")
            if isinstance(found, Mapping):
                return found
            values = found if isinstance(found, tuple | list) else [found]
            keys = [key for key, _ in self.columns]
            if len(values) > len(keys):
                keys.insert(0, "id")
            return dict(zip(keys, values, strict=False))

        def value(key: str, is_image: bool, index: int) -> Value:
            if key not in record(index):
                raise SparkdlError(
                    f'it has no "{key}". '
                    "A record is a dict, or a tuple with one value for each top."
                )
            found = record(index)[key]
            return _image(found) if is_image else _numbers(found)

        def id_of(index: int) -> str:
            try:
                return str(record(index).get("id", indices[index]))
            except BadRecord:
                return str(indices[index])

        columns = [partial(value, key, is_image) for key, is_image in self.columns]
        return Records(len(indices), id_of, columns)


def index_custom(
    name: str, source: str, folder: str | None, columns: Sequence[tuple[str, bool]]
) -> CustomDataset:
    reader = _create_reader(name, source, folder)
    with user_code.running(f"len({name})"):
        count = len(reader)
    if not count:
        raise SparkdlError(f'{name}("{source}") has no records.')
    return CustomDataset(
        name=name,
        blocks=Blocks.sized_for(count, 1),
        classes=tuple(map(str, getattr(reader, "classes", ()))),
        photos=True,
        source=source,
        folder=folder,
        columns=tuple(columns),
    )


def _create_reader(name: str, source: str, folder: str | None) -> Any:
    reader_class = user_code.find(name, folder)
    with user_code.running(name):
        return reader_class(source)


def _image(value: Any) -> Value:
    """Returns an encoded file, or pixels as channels x height x width."""
    if isinstance(value, bytes | bytearray | memoryview):
        return Encoded(bytes(value))
    if hasattr(value, "getbands"):
        value = _pixels_of_pillow_image(value)
    pixels = np.asarray(value)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise SparkdlError(
            f"its image is a {type(value).__name__}. Give a file's bytes, a Pillow image, or an "
            "array of height x width x channels."
        )
    if pixels.dtype == np.uint16:
        pixels = (pixels // 256).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _pixels_of_pillow_image(image: Any) -> Array:
    """Returns height x width for a grey image, and else height x width x 3 in BGR order."""
    if image.mode == "L":
        return np.asarray(image)
    return np.asarray(image.convert("RGB"))[..., ::-1]


def _numbers(value: Any) -> Value:
    try:
        return value if isinstance(value, str) else np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise BadRecord(f"it has a {type(value).__name__} where numbers should be.") from None
