"""What a data layer makes of its records, in plain values."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.labels import Classes, as_number, class_key
from sparkdl.data.records import Value
from sparkdl.errors import BadRecord, SparkdlError, format_count, format_shape, suggest


def check_pixels(spec: ImageSpec, shape: Shape) -> None:
    """Fail unless the net takes an image of this shape.

    The error is no BadRecord, because the fix is in the data layer and not in skipping.
    """
    if shape[0] != spec.record_shape[0]:
        raise SparkdlError(
            f"it is {format_shape(shape)}, but the data layer takes {spec.record_shape[0]} "
            "channels. Correct the layer's channels or, for encoded images, set force_color "
            "or force_gray in its transform_param."
        )
    if min(shape[1:]) < spec.crop_size:
        raise SparkdlError(
            f"it is {format_shape(shape)}, smaller than crop_size {spec.crop_size}. "
            "Lower crop_size, or add -resize."
        )
    if spec.sizes_vary:
        return
    if shape != spec.record_shape and (spec.has_mean_image or not spec.crop_size):
        raise SparkdlError(
            f"it is {format_shape(shape)}, but the data layer takes "
            f"{format_shape(spec.record_shape)}. Correct the layer's sizes, or add -resize."
        )


@dataclass(frozen=True)
class TopSpec:
    """How one column of the records becomes one top."""

    name: str
    #: Which of the records' columns it is.
    column: int
    #: One record's shape.
    shape: Shape
    image: ImageSpec | None = None
    batch_axis: int = 0
    #: If its values are class names, these are the names in the order of their numbers.
    classes: Classes = ()
    #: If the source numbers its classes otherwise than the model, the model's number for each.
    renumbering: tuple[int, ...] = ()

    @cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def number(self, text: str) -> float:
        if not text.strip():
            raise BadRecord(f"its {self.name} is missing.")
        if not self.classes:
            if (number := as_number(text)) is None:
                raise BadRecord(
                    f'its {self.name} is "{text}", which is not a number. If the labels are class '
                    "names, list them in a file for -classes."
                )
            return number
        if (name := class_key(text)) not in self._class_numbers:
            raise BadRecord(
                f'its class, "{text}", is not among the {len(self.classes)} of the model.'
                + suggest(name, self.classes)
            )
        return self._class_numbers[name]

    def renumbered(self, labels: Array) -> Array:
        if not self.renumbering:
            return labels
        known = (labels >= 0) & (labels < len(self.renumbering))
        indices = np.where(known, labels, 0).astype(int)
        return np.where(known, np.array(self.renumbering, np.float32)[indices], labels)

    def numbers(self, value: Value) -> Array:
        array = np.asarray(self.number(value) if isinstance(value, str) else value, np.float32)
        if array.size != (size := math.prod(self.shape)):
            raise BadRecord(
                f"its {self.name} has {format_count(array.size, 'value')}, but the data layer "
                f"takes {size:,}. Pad or cut it, or correct the layer's sizes."
            )
        return array.reshape(self.shape)


@dataclass(frozen=True)
class DataSpec:
    """How a data layer reads."""

    #: The words that begin an error about the layer.
    place: str
    #: What messages call its records.
    source: str
    tops: tuple[TopSpec, ...]
    batch_size: int
    prefetch: int = 4
    #: The layer's own `shuffle` and `rand_skip`.
    shuffle: bool | None = None
    rand_skip: int = 0
    skips_bad_records: bool = False
    #: The tops for which the records have no column.
    lacking: tuple[str, ...] = ()

    def top_shapes(self, count: int | None = None) -> dict[str, Shape]:
        size = self.batch_size if count is None else count
        return {
            top.name: (*top.shape[: top.batch_axis], size, *top.shape[top.batch_axis :])
            for top in self.tops
        }

    def record_place(self, record_id: str) -> str:
        return f'{self.source}, record "{record_id}"'

    def for_inference(self) -> "DataSpec":
        return self.with_images(random_crop=False, mirror=False)

    def with_images(self, **changes: Any) -> "DataSpec":
        """The same, with these fields of each ImageSpec changed."""
        tops = [
            replace(top, image=top.image and replace(top.image, **changes)) for top in self.tops
        ]
        return replace(self, tops=tuple(tops))
