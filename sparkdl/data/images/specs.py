"""Plain values that say how a record's image is decoded, sized and normalized."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.records import Encoded, Value
from sparkdl.errors import BadRecord

#: An image is cut to this multiple of its shorter side before that side is resized.
_MAX_ASPECT_RATIO = 16


@dataclass(frozen=True)
class Decoding:
    """How a record becomes channels x height x width pixels."""

    #: What an image file is converted to. None keeps the file's own channels.
    channels: int | None
    follow_exif: bool
    #: Whether raw pixels are converted to `channels` too.
    converts_raw: bool = False
    resize_to: tuple[int, int] | None = None
    #: Without `resize_to`, the length that the shorter side is resized to.
    resize_shorter: int = 0
    #: "bilinear" or "bicubic", if resizing is antialiased.
    smooth: str | None = None

    #: Raw pixels of the right size need no OpenCV.
    _possible_imports = ("cv2",)

    def keeps(self, shape: Shape) -> bool:
        """Whether raw pixels of this shape stay as they are."""
        is_converted = self.converts_raw and self.channels not in (None, shape[0])
        has_size = self.resize_to in (None, shape[1:])
        has_shorter_side = self.resize_shorter in (0, min(shape[1:]))
        return has_size and has_shorter_side and not is_converted

    def pixels(self, value: Value) -> Array:
        if isinstance(value, np.ndarray) and value.ndim == 3 and self.keeps(value.shape):
            return value
        # OpenCV takes a while to load, and raw records do not need it.
        from sparkdl.data.images import decoding

        if isinstance(value, Encoded):
            image = decoding.decode_image(value.data, self.channels, self.follow_exif)
        elif isinstance(value, np.ndarray) and value.ndim == 3:
            image = np.ascontiguousarray(value.transpose(1, 2, 0))
            if self.converts_raw and self.channels:
                image = decoding.with_channels(image, self.channels)
        else:
            raise BadRecord("it has no image.")
        if self.resize_to:
            image = decoding.resize_image(image, *self.resize_to, self.smooth)
        elif self.resize_shorter:
            image = _middle_of_strip(image)
            shorter = min(image.shape[:2])
            height, width = (self.resize_shorter * size // shorter for size in image.shape[:2])
            image = decoding.resize_image(image, height, width, self.smooth)
        return image.transpose(2, 0, 1)


def _middle_of_strip(image: Array) -> Array:
    """A very long image would be huge once resized, and only its middle could be cropped."""
    longest = _MAX_ASPECT_RATIO * min(image.shape[:2])
    top, left = (max(0, size - longest) // 2 for size in image.shape[:2])
    return image[top : top + longest, left : left + longest]


@dataclass(frozen=True)
class ImageSpec:
    """All that happens to an image on its way from a record to a model."""

    decoding: Decoding
    #: channels x height x width, before any crop. With a crop and no mean image, sizes may vary.
    record_shape: Shape
    crop_size: int = 0
    #: Whether an odd margin around a central crop is split by rounding to even, and not down.
    rounds_crop: bool = False
    random_crop: bool = False
    mirror: bool = False
    scale: float = 1
    #: Its shape is either `record_shape`, or channels x 1 x 1.
    mean: Array | None = field(default=None, repr=False)
    std: tuple[float, ...] = ()
    rgb: bool = False
    #: With `random_crop`, the least share of the area that a crop is resized from.
    min_crop_area: float | None = None
    #: Whether each batch is one image, which keeps its own height and width.
    sizes_vary: bool = False

    @property
    def sample_shape(self) -> Shape:
        """channels x height x width after any crop."""
        if not self.crop_size:
            return self.record_shape
        return (self.record_shape[0], self.crop_size, self.crop_size)

    @property
    def has_mean_image(self) -> bool:
        return self.mean is not None and self.mean.shape[1:] != (1, 1)

    @property
    def resizes_crops(self) -> bool:
        """Whether each crop is a part of a random size, which is then resized."""
        return bool(self.random_crop and self.min_crop_area)

    def resized_crop(self, value: Value, draws: Array) -> Array:
        """A random part of the image, with an aspect ratio from 3:4 to 4:3, at the crop's size.

        `draws` is four numbers in [0, 1), for the area, the ratio, the top and the left.
        """
        from sparkdl.data.images.decoding import resize_image

        image = replace(self.decoding, resize_to=None, resize_shorter=0).pixels(value)
        _, height, width = image.shape
        least_area = self.min_crop_area or 1
        side = math.sqrt((least_area + (1 - least_area) * draws[0]) * height * width)
        stretch = (4 / 3) ** (draws[1] - 0.5)
        rows = min(height, max(1, round(side / stretch)))
        columns = min(width, max(1, round(side * stretch)))
        top = int(draws[2] * (height - rows + 1))
        left = int(draws[3] * (width - columns + 1))
        part = image[:, top : top + rows, left : left + columns]
        interleaved = np.ascontiguousarray(part.transpose(1, 2, 0))
        resized = resize_image(interleaved, self.crop_size, self.crop_size, self.decoding.smooth)
        return resized.transpose(2, 0, 1)
