"""Plain values that say how a record's image is decoded, sized and normalized."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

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
    #: Whether torch, and not Pillow, does that for bytes.
    resizes_with_torch: bool = False
    #: Whether a JPEG that is to be resized may be decoded at a fraction of its size.
    reduces: bool = False

    #: Raw pixels of the right size need no OpenCV.
    _possible_imports = ("cv2",)

    def keeps(self, shape: Shape) -> bool:
        """Whether raw pixels of this shape stay as they are."""
        is_converted = self.converts_raw and self.channels not in (None, shape[0])
        has_size = self.resize_to in (None, shape[1:])
        has_shorter_side = self.resize_shorter in (0, min(shape[1:]))
        return has_size and has_shorter_side and not is_converted

    def pixels(self, value: Value) -> Array:
        return self.pixels_and_size(value)[0]

    def pixels_and_size(self, value: Value) -> tuple[Array, Shape]:
        """Also returns the height and the width that the upright image had before any resizing."""
        if isinstance(value, np.ndarray) and value.ndim == 3 and self.keeps(value.shape):
            return value, value.shape[1:]
        side = max(self.resize_to) if self.resize_to else self.resize_shorter
        image, full_size = self.unresized(value, side)
        if self.resize_shorter and not self.resize_to:
            image = _middle_of_strip(image)
        if side:
            # A reduced image's sides are rounded, which must not change the size that it gets.
            image = self.resized(image, *self.resized_size(full_size))
        return image.transpose(2, 0, 1), full_size

    def kept_size(self, size: Shape) -> Shape:
        """The height and the width of the middle part that is resized, of an image of `size`."""
        if self.resize_to or not self.resize_shorter:
            return size
        return tuple(min(each, _MAX_ASPECT_RATIO * min(size)) for each in size)

    def resized_size(self, size: Shape) -> Shape:
        """The height and the width that an image of `size` gets."""
        if self.resize_to or not self.resize_shorter:
            return self.resize_to or size
        return tuple(self.resize_shorter * each // min(size) for each in self.kept_size(size))

    def unresized(self, value: Value, side: int) -> tuple[Array, Shape]:
        """Pixels of height x width x channels, and their height and width without any reduction.

        `side` is the most that the shorter side will be resized to, or 0 if it will not be.
        """
        # OpenCV takes a while to load, and raw records do not need it.
        from sparkdl.data.images import decoding

        if isinstance(value, Encoded) and self.reduces and side:
            return decoding.decode_reduced(value.data, self.channels, self.follow_exif, side)
        if isinstance(value, Encoded):
            image = decoding.decode_image(value.data, self.channels, self.follow_exif)
        elif isinstance(value, np.ndarray) and value.ndim == 3:
            image = np.ascontiguousarray(value.transpose(1, 2, 0))
            if self.converts_raw and self.channels:
                image = decoding.with_channels(image, self.channels)
        else:
            raise BadRecord("it has no image.")
        return image, image.shape[:2]

    def resized(self, image: Array, height: int, width: int) -> Array:
        """The image and the result are height x width x channels."""
        if self.resizes_with_torch and self.smooth and image.dtype == np.uint8:
            from sparkdl.data.images.torch_resize import resize_with_torch

            return resize_with_torch(image, height, width, self.smooth)
        from sparkdl.data.images.decoding import resize_image

        return resize_image(image, height, width, self.smooth)


def _middle_of_strip(image: Array) -> Array:
    """A very long image would be huge once resized, and only its middle could be cropped."""
    longest = _MAX_ASPECT_RATIO * min(image.shape[:2])
    top, left = (max(0, size - longest) // 2 for size in image.shape[:2])
    return image[top : top + longest, left : left + longest]


class Extent(NamedTuple):
    """The part of an image that a model sees along one axis, in the image's own pixels."""

    start: float
    length: float
    #: The whole image's size along that axis.
    whole: int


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

    def central_margins(self, slack: Array) -> Array:
        """How many pixels lie before a central crop, where `slack` pixels lie around it."""
        return np.round(slack / 2).astype(np.int64) if self.rounds_crop else slack // 2

    def seen_part(self, size: Shape) -> tuple[Extent, Extent]:
        """The rows and the columns of an image of `size` that are left after the central crop."""
        extents = []
        sizes = zip(
            size, self.decoding.kept_size(size), self.decoding.resized_size(size), strict=True
        )
        for whole, kept, resized in sizes:
            seen = self.crop_size or resized
            margin = int(self.central_margins(np.array(resized - seen)))
            scale = kept / resized
            extents.append(Extent((whole - kept) // 2 + margin * scale, seen * scale, whole))
        return extents[0], extents[1]

    def resized_crop(self, value: Value, draws: Array) -> Array:
        """A random part of the image, with an aspect ratio from 3:4 to 4:3, at the crop's size.

        `draws` is four numbers in [0, 1), for the area, the ratio, the top and the left.
        """
        least_area = self.min_crop_area or 1
        # Even the smallest and narrowest part must have the pixels for a crop.
        side_for_crop = math.ceil(self.crop_size / math.sqrt(least_area * 3 / 4))
        image, _ = self.decoding.unresized(value, side_for_crop)
        height, width, _ = image.shape
        side = math.sqrt((least_area + (1 - least_area) * draws[0]) * height * width)
        stretch = (4 / 3) ** (draws[1] - 0.5)
        rows = min(height, max(1, round(side / stretch)))
        columns = min(width, max(1, round(side * stretch)))
        top = int(draws[2] * (height - rows + 1))
        left = int(draws[3] * (width - columns + 1))
        part = np.ascontiguousarray(image[top : top + rows, left : left + columns])
        return self.decoding.resized(part, self.crop_size, self.crop_size).transpose(2, 0, 1)
