"""A user's own reader: a class with `__len__` and `__getitem__`, made from the layer's source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np

from sparkdl import user_code
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Encoded, Reader, Records, Value
from sparkdl.errors import BadRecord, SparkdlError


@dataclass(frozen=True, kw_only=True)
class CustomDataset(Dataset):
    """`name` is the class's."""

    source: str
    folder: str | None
    #: The key of each column in a record that is a dict, and whether the column is an image.
    columns: Sequence[tuple[str, bool]]

    def open(self, shuffled: bool = False) -> Reader:
        return partial(self._read, _create(self.name, self.source, self.folder), Lock())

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
            keys = ["id"] * (len(values) > len(self.columns)) + [key for key, _ in self.columns]
            return dict(zip(keys, values, strict=False))

        def value(key: str, is_image: bool, index: int) -> Value:
            if key not in record(index):
                raise SparkdlError(
                    f'it has no "{key}". A record is a dict, or a tuple with one value for each '
                    "top."
                )
            return _image(record(index)[key]) if is_image else _numbers(record(index)[key])

        def id_of(index: int) -> str:
            try:
                return str(record(index).get("id", indices[index]))
            except BadRecord:
                return str(indices[index])

        return Records(len(indices), id_of, [partial(value, *column) for column in self.columns])


def index_custom(
    name: str, source: str, folder: str | None, columns: Sequence[tuple[str, bool]]
) -> CustomDataset:
    reader = _create(name, source, folder)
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


def _create(name: str, source: str, folder: str | None) -> Any:
    reader_class = user_code.find(name, folder)
    with user_code.running(name):
        return reader_class(source)


def _image(value: Any) -> Value:
    if isinstance(value, bytes | bytearray | memoryview):
        return Encoded(bytes(value))
    if hasattr(value, "getbands"):  # Pillow's, which is RGB.
        value = (
            np.asarray(value) if value.mode == "L" else np.asarray(value.convert("RGB"))[..., ::-1]
        )
    pixels = np.asarray(value)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise SparkdlError(
            f"its image is a {type(value).__name__}. Give a file's bytes, a Pillow image, or an "
            "array of height x width x channels."
        )
    pixels = (pixels // 256).astype(np.uint8) if pixels.dtype == np.uint16 else pixels
    pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _numbers(value: Any) -> Value:
    try:
        return value if isinstance(value, str) else np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise BadRecord(f"it has a {type(value).__name__} where numbers should be.") from None
