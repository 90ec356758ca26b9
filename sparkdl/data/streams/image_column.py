"""A streamed column of images, as the struct that Spark makes of a DataFrame's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.data.streams.projection import Taken

SIZES = ("channels", "height", "width")
#: PNG, JPEG, GIF or WebP.
_IMAGE_FILE = r"(?s)^(\x89PNG\r\n\x1a\n|\xff\xd8\xff.*\xff\xd9$|GIF8[79]a|RIFF.{4}WEBP)"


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
    #: By the names in SIZES, for a row that has no such size.
    default_sizes: Mapping[str, int] = field(default_factory=dict)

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
        default = self.default_sizes.get(name, 0)
        if name not in self.sizes:
            return pa.array(np.full(len(rows), default, np.int32))
        given = self.sizes[name](rows).cast(pa.float64(), safe=False)
        fits = pc.less(pc.abs(given), 2.0**31).fill_null(False)
        return pc.if_else(fits, given, float(default)).cast(pa.int32(), safe=False)


def _are_files(data: pa.Array, sizes: Sequence[pa.Array]) -> pa.Array:
    """Bytes are a file if they cannot be raw pixels, or if they begin as one."""
    counts = np.prod([each.to_numpy() for each in sizes], axis=0, dtype=np.float64)
    has_other_length = pc.not_equal(pc.binary_length(data), counts)
    return pc.or_(has_other_length, pc.match_substring_regex(data, _IMAGE_FILE))
