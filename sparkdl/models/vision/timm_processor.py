"""timm's transforms for evaluation. The settings are the keywords of its `create_transform`."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from sparkdl.extras import require_extra
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.processor import Processor, Size, unit_statistics, with_crop


def require_timm() -> Any:
    return require_extra("timm", "timm", 'A model that begins with "timm:"')


class TimmProcessor(Processor):
    def create(self) -> Callable[[Image.Image], Any]:
        create_transform = require_timm().data.create_transform
        transform: Callable[[Image.Image], Any] = create_transform(**self.settings)
        return transform

    def imitation(self, channels: int, size: Size | None) -> Preprocessing:
        settings = self.settings
        uncropped = Preprocessing(
            channels=channels,
            size=size or tuple(settings["input_size"][1:]),
            interpolation="bicubic" if settings["interpolation"] == "bicubic" else "bilinear",
            rgb=channels == 3,
            mean=tuple(255 * each for each in settings["mean"]),
            std=tuple(255 * each for each in settings["std"]),
        )
        keeps_shape = settings["crop_mode"] != "squash"
        return with_crop(uncropped, settings["crop_pct"], keeps_shape=keeps_shape)

    def with_size(self, size: Size, keeps_crop: bool) -> "TimmProcessor":
        settings = {**self.settings, "input_size": [self.settings["input_size"][0], *size]}
        if not keeps_crop:
            settings |= {"crop_pct": 1.0, "crop_mode": "squash"}
        return TimmProcessor(settings)

    def with_statistics_of(self, preprocessing: Preprocessing) -> "TimmProcessor":
        mean, std = unit_statistics(preprocessing)
        return TimmProcessor({**self.settings, "mean": mean, "std": std})

    @classmethod
    def like(cls, preprocessing: Preprocessing) -> "TimmProcessor":
        side = preprocessing.shorter_side or preprocessing.spec().record_shape[1]
        settings = {
            "input_size": list(preprocessing.shape),
            "interpolation": preprocessing.interpolation,
            # timm divides by this share and rounds down, which must not give less than the side.
            "crop_pct": preprocessing.shape[1] / (side + 1e-6),
            "crop_mode": "center" if preprocessing.shorter_side else "squash",
        }
        return cls(settings).with_statistics_of(preprocessing)
