"""How an image becomes a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Decoding, ImageSpec
from sparkdl.errors import SparkdlError

#: The least share of an image's area that a random resized crop takes.
_MIN_CROP_AREA = 0.35


@dataclass(frozen=True, eq=False, kw_only=True)
class Preprocessing:
    """An image is resized, cropped and put in the model's order of channels.

    Its pixels, from 0 to 255, then become (pixel - mean) * scale / std. The mean and the
    deviation have one value, or one for each channel in the model's order.
    """

    #: 1 or 3.
    channels: int
    #: The height and width that images are resized to, whatever their shape.
    size: tuple[int, int] | None = None
    #: Without `size`, the length that the shorter side is resized to. With neither, none is.
    shorter_side: int | None = None
    #: The side of the central square that is kept.
    crop: int | None = None
    #: Whether an odd margin around the crop is split as torchvision does it, by rounding to even.
    rounds_crop: bool = False
    #: "bilinear" or "bicubic" as Pillow has them, or "opencv": bilinear with no antialiasing.
    interpolation: str = "opencv"
    #: Whether bytes are resized by torch and not by Pillow. They round a few values differently.
    resizes_with_torch: bool = False
    #: Whether colour images are in RGB order, and not in BGR.
    rgb: bool = False
    mean: tuple[float, ...] = ()
    #: channels x height x width before the crop. It takes the place of `mean`.
    mean_image: Array | None = field(default=None, repr=False)
    std: tuple[float, ...] = ()
    scale: float = 1.0

    @staticmethod
    def of_shape(shape: Shape) -> "Preprocessing":
        """For a model whose images imageTransform prepares. It tells only their shape."""
        channels, height, width = shape
        return Preprocessing(channels=channels, size=(height, width), interpolation="bilinear")

    @property
    def shape(self) -> Shape:
        """channels x height x width of what the model is given."""
        return self.spec().sample_shape

    def with_statistics(
        self, mean: Sequence[float] | None, std: Sequence[float] | None
    ) -> "Preprocessing":
        """Apply imageMean and imageStd, which are for pixels from 0 to 1 in RGB order."""
        changed = self
        if mean:
            changed = replace(changed, mean=self._per_channel("imageMean", mean), mean_image=None)
        if std:
            if min(std) <= 0:
                raise SparkdlError(f"imageStd must be above 0, but has {min(std):g}.")
            changed = replace(changed, std=self._per_channel("imageStd", std), scale=1.0)
        return changed

    def spec(self, augmentation: str = "none", reduces: bool = False) -> ImageSpec:
        """`augmentation` is "none", "flip", or "crop" for random crops and flips.

        `reduces` lets a large JPEG be decoded at a fraction of its size.
        """
        crop = self.crop or 0
        decoding = Decoding(
            channels=self.channels,
            follow_exif=True,
            converts_raw=True,
            resize_to=self.size,
            resize_shorter=self.shorter_side or 0,
            smooth=None if self.interpolation == "opencv" else self.interpolation,
            resizes_with_torch=self.resizes_with_torch,
            reduces=reduces,
        )
        spec = ImageSpec(
            decoding=decoding,
            record_shape=(self.channels, *(self.size or (crop, crop))),
            crop_size=crop,
            rounds_crop=self.rounds_crop,
            mirror=augmentation != "none",
            scale=self.scale,
            mean=self._mean_array(),
            std=self.std,
            rgb=self.rgb,
        )
        return self._with_random_crops(spec) if augmentation == "crop" else spec

    def to_json(self) -> dict[str, Any]:
        return {
            "channels": self.channels,
            "size": self.size and list(self.size),
            "shorterSide": self.shorter_side,
            "crop": self.crop,
            "roundsCrop": self.rounds_crop,
            "interpolation": self.interpolation,
            "resizesWithTorch": self.resizes_with_torch,
            "rgb": self.rgb,
            "mean": list(self.mean),
            "meanImage": None if self.mean_image is None else self.mean_image.tolist(),
            "std": list(self.std),
            "scale": self.scale,
        }

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Preprocessing":
        mean_image = values["meanImage"]
        return Preprocessing(
            channels=values["channels"],
            size=values["size"] and tuple(values["size"]),
            shorter_side=values["shorterSide"],
            crop=values["crop"],
            rounds_crop=values.get("roundsCrop", False),
            interpolation=values["interpolation"],
            resizes_with_torch=values.get("resizesWithTorch", False),
            rgb=values["rgb"],
            mean=tuple(values["mean"]),
            mean_image=None if mean_image is None else np.array(mean_image, np.float32),
            std=tuple(values["std"]),
            scale=values["scale"],
        )

    def _per_channel(self, name: str, values: Sequence[float]) -> tuple[float, ...]:
        if len(values) > self.channels:
            raise SparkdlError(
                f"{name} has {len(values)} values, but the model takes grey images. Give one."
            )
        ordered = values if self.rgb else values[::-1]
        return tuple(255 * value for value in ordered)

    def _mean_array(self) -> Array | None:
        if self.mean_image is not None:
            return self.mean_image
        return np.array(self.mean, np.float32).reshape(-1, 1, 1) if self.mean else None

    def _with_random_crops(self, spec: ImageSpec) -> ImageSpec:
        if self.mean_image is not None:
            if not self.crop:
                raise SparkdlError(
                    'augmentation "crop" needs a mean_file that is larger than the net\'s input. '
                    "Give imageMean in its place."
                )
            # These crops are not resized, so that the mean image lines up with them.
            return replace(spec, random_crop=True)
        _, height, width = spec.record_shape
        if height != width:
            raise SparkdlError('augmentation "crop" needs a square imageSize.')
        return replace(
            spec, random_crop=True, crop_size=self.crop or height, min_crop_area=_MIN_CROP_AREA
        )
