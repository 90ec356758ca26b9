"""A streamed column of images, as the struct that Spark makes of a DataFrame's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.data.streams.projection import Taken

SIZES = ("channels", "height", "width")
#: PNG, JPEG, GIF or WebP.
_IMAGE_FILE = re.compile(
    rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff.*\xff\xd9\Z|GIF8[79]a|RIFF....WEBP", re.DOTALL
)


@dataclass(frozen=True)
class ImageColumn:
    """Gives a struct of data, channels, height, width and encoded, with 0 for an unknown size."""

    data: Taken
    #: By the names in SIZES, where the files have them.
    sizes: Mapping[str, Taken]
    #: Whether the data is an image file. None lets each row's bytes decide.
    encoded: bool | None
    #: Where this column has a value, that counts and not `encoded`.
    encoded_column: Taken | None = None

    @property
    def sources(self) -> Sequence[str]:
        columns = [self.data, *self.sizes.values(), self.encoded_column]
        return [each.path[0] for each in columns if each]

    def __call__(self, rows: pa.RecordBatch) -> pa.Array:
        data = self.data(rows)
        sizes = [self._size(rows, name) for name in SIZES]
        encoded = pa.nulls(len(rows), pa.bool_())
        if self.encoded_column:
            encoded = self.encoded_column(rows).cast(pa.bool_())
        if encoded.null_count:
            guess = _are_files(data, sizes) if self.encoded is None else self.encoded
            encoded = pc.coalesce(encoded, guess)
        return pa.StructArray.from_arrays([data, *sizes, encoded], ["data", *SIZES, "encoded"])

    def _size(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        if name not in self.sizes:
            return pa.array(np.zeros(len(rows), np.int32))
        return self.sizes[name](rows).cast(pa.int32(), safe=False).fill_null(0)


def _are_files(data: pa.Array, sizes: Sequence[pa.Array]) -> pa.Array:
    """Bytes are a file if they cannot be raw pixels, or if they begin as one."""
    counts = np.prod([each.to_numpy() for each in sizes], axis=0, dtype=np.float64)
    answers = [
        None if value is None else bool(len(value) != count or _IMAGE_FILE.match(value))
        for value, count in zip(data.to_pylist(), counts, strict=True)
    ]
    return pa.array(answers, pa.bool_())
