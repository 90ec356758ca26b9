"""Decodes a batch's images in threads and stacks them, still as bytes and still on the host."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.order import random_bits
from sparkdl.data.records import Column, Value

T = TypeVar("T")
#: Gives an empty uint8 array of a shape.
Allocate = Callable[[Shape], Array]


def empty_bytes(shape: Shape) -> Array:
    return np.empty(shape, np.uint8)


@dataclass(frozen=True)
class Images:
    """A batch's pixels, with the crops and the mirroring that the device still has to apply."""

    #: N x C x H x W, uint8 or float32, in either memory layout.
    pixels: Array
    #: N x 2, the row and column at which each crop begins. None if nothing is left to crop.
    corners: Array | None
    #: N booleans. None if nothing is mirrored.
    mirrored: Array | None


class DecodePool:
    """Threads for decoding. OpenCV and Pillow release the GIL while they work."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads, "sparkdl-decode")

    def map(self, decode: Callable[[int], T], indices: range) -> Iterable[T]:
        """Like the built-in `map`. Each thread gets about two runs of the indices."""
        if self._threads == 1:
            return map(decode, indices)
        size = -(-len(indices) // (2 * self._threads))
        runs = [indices[start : start + size] for start in range(0, len(indices), size)]
        decoded = self._executor.map(lambda run: [decode(index) for index in run], runs)
        return [image for run in decoded for image in run]

    def close(self) -> None:
        self._executor.shutdown()


class ImageStack:
    """A batch's array, into which each thread copies the images that it has decoded.

    Stacking them afterwards would take one thread as long as the decoding takes a dozen.
    """

    def __init__(self, spec: ImageSpec, count: int, allocate: Allocate) -> None:
        self._shape = spec.sample_shape if spec.resizes_crops else spec.record_shape
        channels, height, width = self._shape
        self._pixels = allocate((count, height, width, channels)).transpose(0, 3, 1, 2)
        self._filled: set[int] = set()

    def put(self, index: int, image: Array) -> Array:
        """Returns the same pixels. It takes only interleaved bytes of the expected shape."""
        if image.shape != self._shape or image.dtype != np.uint8 or image.strides[0] != 1:
            return image
        place: Array = self._pixels[index]
        place[...] = image
        self._filled.add(index)
        return place

    @property
    def is_full(self) -> bool:
        return len(self._filled) == len(self._pixels)

    def whole(self) -> Array:
        """N x C x H x W."""
        return self._pixels


def ready_pixels(column: Column, spec: ImageSpec) -> Array | None:
    """The whole column, if it is raw pixels that need no decoding, converting or resizing."""
    if spec.resizes_crops or not isinstance(column, np.ndarray):
        return None
    is_ready = column.shape[1:] == spec.record_shape and spec.decoding.keeps(spec.record_shape)
    return column if is_ready else None


def make_decoder(spec: ImageSpec, count: int, seed: Sequence[int]) -> Callable[[Value, int], Array]:
    """A function from a record's value and its place in a batch of `count` to its pixels."""
    if not spec.resizes_crops:
        return lambda value, _: spec.decoding.pixels(value)
    # The last factor keeps a draw from being rounded up to 1.
    draws = random_bits(4 * count, *seed, 1).reshape(-1, 4) / 2.0**64 * 0.999999
    return lambda value, index: spec.resized_crop(value, draws[index])


def place_crops(images: Array | Sequence[Array], spec: ImageSpec, seed: Sequence[int]) -> Images:
    """Draw the crops and the mirroring. One seed gives a mask the same draws as its image."""
    crop = spec.crop_size
    if not (crop or spec.mirror):
        return Images(_stack(images), corners=None, mirrored=None)
    count = len(images)
    draws = (random_bits(3 * count, *seed) >> np.uint64(1)).astype(np.int64).reshape(count, 3)
    mirrored = draws[:, 2] % 2 == 1 if spec.mirror else None
    if isinstance(images, np.ndarray):
        sizes = [images.shape[2:]] * count
    else:
        sizes = [image.shape[1:] for image in images]
    slack: Array = np.array(sizes) - crop
    if not (crop and slack.any()):
        return Images(_stack(images), corners=None, mirrored=mirrored)
    corners = draws[:, :2] % (slack + 1) if spec.random_crop else spec.central_margins(slack)
    if len(set(sizes)) == 1:
        return Images(_stack(images), corners=corners, mirrored=mirrored)
    # Images of different sizes cannot be stacked until they are cropped.
    cropped = [
        image[:, top : top + crop, left : left + crop]
        for image, (top, left) in zip(images, corners, strict=True)
    ]
    return Images(_stack(cropped), corners=None, mirrored=mirrored)


def _stack(images: Array | Sequence[Array]) -> Array:
    """The batch keeps the images' own memory layout, so that each is one plain copy."""
    if isinstance(images, np.ndarray):
        return images
    if images[0].strides[0] == images[0].itemsize:
        return np.stack([image.transpose(1, 2, 0) for image in images]).transpose(0, 3, 1, 2)
    return np.stack(images)
