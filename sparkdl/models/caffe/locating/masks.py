"""A segmentation net's masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Extent, ImageSpec
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.caffe.class_scores import NAN_SCORES
from sparkdl.models.caffe.locating.locator import CLASS_FIELDS, IMAGE_FIELDS, Locator, Row


@dataclass(frozen=True, kw_only=True)
class MaskLocator(Locator):
    """Gives each pixel of an image the best class at the nearest place of a map of scores.

    A pixel that a crop has hidden from the net gets the largest value of the mask's type.
    """

    noun = "masks"
    activity = "Segmenting"
    table_noun = "shares of the classes"
    schema = pa.schema(
        IMAGE_FIELDS | {"mask": pa.binary()} | CLASS_FIELDS | {"shares": pa.list_(pa.float32())}
    )
    table_header = ("path", "class", "share")

    #: The axis of the classes. If it has one value, that is the probability of class 1.
    axis: int

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(np.uint8 if self.class_count <= 255 else np.uint16)

    @property
    def unseen(self) -> int:
        return int(np.iinfo(self.dtype).max)

    def describe(self, blob: str, shape: Shape, image: ImageSpec) -> str:
        if shape[self.axis] == 1:
            choice = "class 1 where the probability is above 0.5"
        else:
            choice = f"the best class on axis {self.axis}"
        text = f'{choice}, at each place of "{blob}"'
        map_size = tuple(size for axis, size in enumerate(shape) if axis not in (0, self.axis))
        input_size = image.sample_shape[1:]
        if map_size != input_size and not image.sizes_vary:
            sizes = f"{format_shape(map_size)} is stretched over {format_shape(input_size)}"
            text += f", whose {sizes}"
        if image.crop_size:
            text += f". Pixels outside the crop get {self.unseen}"
        return f"{text}. To rank the values instead, give -task classify"

    def split(self, value: Tensor, count: int) -> Sequence[Array]:
        scores = value[:count]
        # The maximum is NaN if any of its values is.
        best, labels = scores.max(self.axis)
        if best.isnan().any():
            raise SparkdlError(NAN_SCORES)
        if scores.shape[self.axis] == 1:
            labels = best > 0.5
        return list(labels.int().cpu().numpy().astype(self.dtype))

    def locate(self, found: Array, rows: Extent, columns: Extent) -> Row:
        from sparkdl.data.images.masks import encode_mask

        # The border stands for all that the net has not seen.
        bordered = np.pad(found, 1, constant_values=self.unseen)
        source_rows = _nearest_places(rows, found.shape[0]) + 1
        source_columns = _nearest_places(columns, found.shape[1]) + 1
        mask = bordered[source_rows][:, source_columns]
        # Counting in the map, with each place's area as its weight, is cheaper than in a photo.
        areas = np.outer(
            np.bincount(source_rows, minlength=bordered.shape[0]),
            np.bincount(source_columns, minlength=bordered.shape[1]),
        )
        counts = np.bincount(found.ravel(), areas[1:-1, 1:-1].ravel())
        largest_first = np.argsort(-counts, kind="stable")
        labels = largest_first[: np.count_nonzero(counts)][: self.count]
        return {
            "mask": encode_mask(mask),
            "labels": labels.tolist(),
            "shares": (counts[labels] / mask.size).astype(np.float32).tolist(),
        }

    def table_rows(self, row: Row) -> list[list[object]]:
        shares = zip(self.classes_in_table(row), row["shares"], strict=True)
        return [[row["path"], name, share] for name, share in shares] or [[row["path"], "", ""]]


def _nearest_places(seen: Extent, size: int) -> Array:
    """For each pixel along an image, its place in a map of `size`: -1 or `size` if outside."""
    centres = np.arange(seen.whole) + 0.5
    places: Array = np.floor((centres - seen.start) * size / seen.length)
    return places.clip(-1, size).astype(np.intp)
