"""What a data layer makes of its records, in plain values."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.labels import Classes, as_number, class_key
from sparkdl.data.records import Encoded, Value
from sparkdl.errors import BadRecord, SparkdlError, format_count, format_shape, suggest
from sparkdl.models.caffe.formats.declared import cropped


@dataclass(frozen=True)
class Decoding:
    """How a record becomes channels x height x width pixels."""

    #: What an image file is converted to. None keeps the file's own channels.
    channels: int | None
    follow_exif: bool
    #: Raw pixels are converted to `channels` too.
    converts_raw: bool = False
    resize_to: tuple[int, int] | None = None
    #: Or else the length that the shorter side is resized to.
    resize_shorter: int = 0
    #: "bilinear" or "bicubic", if resizing is antialiased.
    smooth: str | None = None

    def keeps(self, shape: Shape) -> bool:
        """Whether raw pixels of this shape stay as they are."""
        converted = self.converts_raw and self.channels not in (None, shape[0])
        sized = self.resize_to in (None, shape[1:]) and self.resize_shorter in (0, min(shape[1:]))
        return sized and not converted

    def pixels(self, value: Value) -> Array:
        if isinstance(value, np.ndarray) and value.ndim == 3 and self.keeps(value.shape):
            return value
        # OpenCV takes a while to load, and raw records do not need it.
        from sparkdl.data.images import decoding as images

        if isinstance(value, Encoded):
            image = images.decode_image(value.data, self.channels, self.follow_exif)
        elif isinstance(value, np.ndarray) and value.ndim == 3:
            image = np.ascontiguousarray(value.transpose(1, 2, 0))
            if self.converts_raw and self.channels:
                image = images.with_channels(image, self.channels)
        else:
            raise BadRecord("it has no image.")
        if self.resize_to:
            image = images.resize_image(image, *self.resize_to, self.smooth)
        elif self.resize_shorter:
            shorter = min(image.shape[:2])
            # Of a long strip, only the middle could ever be cropped.
            cuts = [max(0, size - 16 * shorter) // 2 for size in image.shape[:2]]
            image = image[cuts[0] : cuts[0] + 16 * shorter, cuts[1] : cuts[1] + 16 * shorter]
            height, width = (self.resize_shorter * size // shorter for size in image.shape[:2])
            image = images.resize_image(image, height, width, self.smooth)
        return image.transpose(2, 0, 1)


@dataclass(frozen=True)
class ImageSpec:
    decoding: Decoding
    #: channels x height x width, before any crop. With a crop and no mean image, sizes may vary.
    record_shape: Shape
    crop_size: int = 0
    random_crop: bool = False
    mirror: bool = False
    scale: float = 1
    #: Either `record_shape`, or channels x 1 x 1.
    mean: Array | None = field(default=None, repr=False)
    std: tuple[float, ...] = ()
    rgb: bool = False
    #: With `random_crop`: the least share of the area that a crop is resized from.
    min_crop_area: float | None = None
    #: Each batch is one image, which keeps its own height and width.
    sizes_vary: bool = False

    def random_part(self, value: Value, draws: Array) -> Array:
        """`draws` is four numbers in [0, 1). The aspect ratio is from 3:4 to 4:3."""
        from sparkdl.data.images.decoding import resize_image

        image = replace(self.decoding, resize_to=None, resize_shorter=0).pixels(value)
        _, height, width = image.shape
        least, stretch = self.min_crop_area or 1, (4 / 3) ** (draws[1] - 0.5)
        side = math.sqrt((least + (1 - least) * draws[0]) * height * width)
        rows, columns = (
            min(size, max(1, round(length)))
            for size, length in ((height, side / stretch), (width, side * stretch))
        )
        top, left = int(draws[2] * (height - rows + 1)), int(draws[3] * (width - columns + 1))
        part = np.ascontiguousarray(
            image[:, top : top + rows, left : left + columns].transpose(1, 2, 0)
        )
        return resize_image(part, self.crop_size, self.crop_size, self.decoding.smooth).transpose(
            2, 0, 1
        )

    @property
    def sample_shape(self) -> Shape:
        return cropped(self.record_shape, self.crop_size)

    @property
    def has_mean_image(self) -> bool:
        return self.mean is not None and self.mean.shape[1:] != (1, 1)

    def check_pixels(self, shape: Shape) -> None:
        """Fail unless a record of this shape can be fed to the net.

        Skipping would not be the fix.
        """
        if shape[0] != self.record_shape[0]:
            raise SparkdlError(
                f"it is {format_shape(shape)}, but the data layer takes {self.record_shape[0]} "
                "channels. Correct the layer's channels or, for encoded images, set force_color "
                "or force_gray in its transform_param."
            )
        if min(shape[1:]) < self.crop_size:
            raise SparkdlError(
                f"it is {format_shape(shape)}, smaller than crop_size {self.crop_size}. "
                "Lower crop_size, or add -resize."
            )
        if self.sizes_vary:
            return
        if shape != self.record_shape and (self.has_mean_image or not self.crop_size):
            raise SparkdlError(
                f"it is {format_shape(shape)}, but the data layer takes "
                f"{format_shape(self.record_shape)}. Correct the layer's sizes, or add -resize."
            )


@dataclass(frozen=True)
class TopSpec:
    name: str
    #: Which of the records' columns it is.
    column: int
    #: One record's shape.
    shape: Shape
    image: ImageSpec | None = None
    batch_axis: int = 0
    #: Where its values are class names: those, in the order of their numbers.
    classes: Classes = ()
    #: Where the source numbers its classes otherwise than the model: the model's number for each.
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
        return np.where(
            known,
            np.array(self.renumbering, np.float32)[np.where(known, labels, 0).astype(int)],
            labels,
        )

    def numbers(self, value: Value) -> Array:
        array = np.asarray(self.number(value) if isinstance(value, str) else value, np.float32)
        if array.size != (size := int(np.prod(self.shape))):
            raise BadRecord(
                f"its {self.name} has {format_count(array.size, 'value')}, but the data layer "
                f"takes {size:,}. Pad or cut it, or correct the layer's sizes."
            )
        return array.reshape(self.shape)


@dataclass(frozen=True)
class DataSpec:
    #: The words that begin an error about the layer, and the name of its records.
    place: str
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
        tops = [
            replace(top, image=top.image and replace(top.image, random_crop=False, mirror=False))
            for top in self.tops
        ]
        return replace(self, tops=tuple(tops))
