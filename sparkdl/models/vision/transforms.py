"""Functions from a Pillow image to a model's input, which take the place of our preprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sparkdl import user_code
from sparkdl.arrays import Array
from sparkdl.errors import BadRecord, SparkdlError, format_shape

#: An axis of one of these lengths is taken to hold the channels.
_CHANNEL_COUNTS = (1, 3, 4)


class ImageTransform(ABC):
    """Prepares one image at a time, on the host."""

    #: What messages call it.
    title: str
    #: The user's code gets RGB images whatever the model takes, and may use the global generators.
    is_users = False

    @abstractmethod
    def _call(self, image: Image.Image, training: bool) -> Any: ...

    def apply(self, image: Image.Image, training: bool = False) -> Tensor:
        """Returns channels x height x width as float32. If it raises, the image is a bad record."""
        with user_code.running(self.title, BadRecord):
            result = self._call(image, training)
        return _checked(result, self.title)


def to_pillow(pixels: Array) -> Image.Image:
    """`pixels` is channels x height x width of uint8, in BGR order or grey."""
    interleaved = np.ascontiguousarray(pixels.transpose(1, 2, 0))
    channels, height, width = pixels.shape
    if channels == 1:
        return Image.fromarray(interleaved[..., 0])
    # Pillow swaps the channels as it copies, many times faster than NumPy does.
    return Image.frombytes("RGB", (width, height), interleaved.data, "raw", "BGR")


def noise_images(channels: int, sizes: Iterable[tuple[int, int]]) -> list[Array]:
    """Pixels for trials, as channels x height x width. They are the same on every call."""
    draws = np.random.default_rng(0)
    return [draws.integers(0, 256, (channels, *size), np.uint8) for size in sizes]


def _checked(result: object, title: str) -> Tensor:
    if isinstance(result, Image.Image):
        raise SparkdlError(
            f"{title} returns a PIL image, but must return a tensor of floats. End it with "
            "ToTensor(), or with v2.ToImage() and v2.ToDtype(torch.float32, scale=True)."
        )
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.copy())
    if not isinstance(result, Tensor):
        raise SparkdlError(
            f"{title} returns a {type(result).__name__}, but must return one tensor of channels x "
            "height x width."
        )
    if not result.is_floating_point():
        raise SparkdlError(
            f"{title} returns {result.dtype}, but must return floats at the scale that the model "
            "takes. For 0 to 1, end it with v2.ToDtype(torch.float32, scale=True)."
        )
    if result.ndim != 3:
        raise SparkdlError(
            f"{title} returns {format_shape(result.shape)}, but must return channels x height x "
            "width, with no other axis."
        )
    channels, _, width = result.shape
    if width in _CHANNEL_COUNTS and channels > max(_CHANNEL_COUNTS):
        raise SparkdlError(
            f"{title} returns {format_shape(result.shape)}, with the channels last, but they must "
            "come first. End it with permute(2, 0, 1)."
        )
    return result.detach().as_subclass(Tensor).float()
