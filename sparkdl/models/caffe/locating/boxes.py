"""A detector's boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Extent, ImageSpec
from sparkdl.models.caffe.layers.detection_output import split_by_image
from sparkdl.models.caffe.locating.locator import CLASS_FIELDS, IMAGE_FIELDS, Locator, Row

_FLOATS = pa.list_(pa.float32())


@dataclass(frozen=True, kw_only=True)
class BoxLocator(Locator):
    """Reads the top of a DetectionOutput layer. An image's best boxes come first."""

    noun = "boxes"
    activity = "Detecting"
    table_noun = "boxes"
    schema = pa.schema(
        IMAGE_FIELDS | {"boxes": pa.list_(_FLOATS)} | CLASS_FIELDS | {"scores": _FLOATS}
    )
    table_header = ("path", "class", "score", "left", "top", "right", "bottom")

    min_score: float | None = None

    def describe(self, blob: str, shape: Shape, image: ImageSpec) -> str:
        text = f'the detections in "{blob}", in each image\'s own pixels'
        if image.crop_size:
            text += ". Nothing is found outside the crop"
        return text

    def split(self, value: Tensor, count: int) -> Sequence[Array]:
        return split_by_image(value.cpu().numpy(), count)

    def locate(self, found: Array, rows: Extent, columns: Extent) -> Row:
        if self.min_score is not None:
            found = found[found[:, 2] >= np.float32(self.min_score)]
        best = found[np.argsort(-found[:, 2], kind="stable")[: self.count]]
        # A box has two corners, and each is a share of the width and of the height that was seen.
        corners = best[:, 3:].reshape(-1, 2, 2).clip(0, 1)
        origin = np.array([columns.start, rows.start])
        pixels = origin + corners * (columns.length, rows.length)
        return {
            "boxes": pixels.reshape(-1, 4).astype(np.float32).tolist(),
            "labels": best[:, 1].astype(int).tolist(),
            "scores": best[:, 2].tolist(),
        }

    def table_rows(self, row: Row) -> list[list[object]]:
        boxes = zip(self.classes_in_table(row), row["scores"], row["boxes"], strict=True)
        lines = [[row["path"], name, score, *corners] for name, score, corners in boxes]
        # An image with no box keeps a line, so that it is not taken for one that was skipped.
        return lines or [[row["path"], *("" for _ in self.table_header[1:])]]
