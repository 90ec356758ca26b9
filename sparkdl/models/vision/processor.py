"""A hub model's own image processor, as settings from which its library makes it with no hub."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from PIL import Image

from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.transforms import ImageTransform

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Processor(ImageTransform):
    #: JSON values, under the library's own names.
    settings: Mapping[str, Any]

    title = "the model's processor"

    @abstractmethod
    def create(self) -> Callable[[Image.Image], Any]:
        """The library's own processor, as a function that returns one image's tensor."""

    @abstractmethod
    def imitation(self, channels: int, size: Size | None) -> Preprocessing:
        """Our nearest preprocessing. Only a comparison tells whether it does the same."""

    @abstractmethod
    def with_size(self, size: Size, keeps_crop: bool) -> "Processor":
        """With `keeps_crop` it crops the same share of an image as before, and else nothing."""

    @abstractmethod
    def with_statistics_of(self, preprocessing: Preprocessing) -> "Processor":
        """It subtracts the same mean, and divides by the same deviation."""

    @classmethod
    @abstractmethod
    def like(cls, preprocessing: Preprocessing) -> "Processor":
        """The library's general processor, set up as nearly like `preprocessing` as it can be."""

    def _call(self, image: Image.Image, training: bool) -> Any:
        return _created(type(self), json.dumps(self.settings))(image)


@lru_cache(maxsize=8)
def _created(kind: type[Processor], settings: str) -> Callable[[Image.Image], Any]:
    """It is kept here, since a Processor is pickled and fingerprinted."""
    return kind(json.loads(settings)).create()


def unit_statistics(preprocessing: Preprocessing) -> tuple[list[float], list[float]]:
    """Its mean and its deviation for pixels from 0 to 1, with one value for each channel."""

    def scaled(values: tuple[float, ...]) -> list[float]:
        repeats = preprocessing.channels // len(values)
        return [round(each / 255, 12) for each in values] * repeats

    return scaled(preprocessing.mean or (0.0,)), scaled(preprocessing.std or (1.0,))


def with_crop(uncropped: Preprocessing, share: float | None, keeps_shape: bool) -> Preprocessing:
    """Resize images to more than a square size, and then crop that size, which is `share` of it."""
    assert uncropped.size is not None
    height, width = uncropped.size
    if not share or height != width:
        return uncropped
    side = int(height / min(1, share) + 1e-6)
    if keeps_shape:
        return replace(uncropped, size=None, shorter_side=side, crop=height)
    return replace(uncropped, size=(side, side), crop=height)
