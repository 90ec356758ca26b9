"""The image processors of transformers."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from sparkdl.errors import SparkdlError
from sparkdl.models.hub_libraries import require_transformers
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.processor import Processor, Size, unit_statistics, with_crop

#: The setting that names a processor's class.
_CLASS = "image_processor_type"
#: Pillow's numbers for its filters.
_FILTERS = {"bilinear": 2, "bicubic": 3}
#: From this size on, ConvNeXt's processor resizes to a square and does not crop.
_CONVNEXT_WARPS_FROM = 384
#: LeViT's processor has this share in its code.
_LEVIT_CROP_SHARE = 224 / 256


class TransformersProcessor(Processor):
    @staticmethod
    def load(name: str) -> "TransformersProcessor":
        """It has all the settings of the model's processor, whose file leaves out the defaults."""
        loaded = require_transformers().AutoImageProcessor.from_pretrained(name)
        if type(loaded).__name__.startswith("TimmWrapper"):
            raise SparkdlError(f'"{name}" is a model of timm\'s. Write "timm:{name}".')
        settings = json.loads(loaded.to_json_string())
        # This names a processor of both text and images, whose tokenizer is not kept.
        settings.pop("processor_class", None)
        return TransformersProcessor(settings)

    def create(self) -> Callable[[Image.Image], Any]:
        kind = getattr(require_transformers(), self.settings[_CLASS])
        processor = kind.from_dict(dict(self.settings))
        return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]

    def imitation(self, channels: int, size: Size | None) -> Preprocessing:
        settings = self.settings
        resize = settings.get("size") or {}
        side = resize.get("shortest_edge") or resize.get("height") or 224
        own_size = (side, resize.get("width") or side)
        is_levit = settings[_CLASS].startswith("Levit")
        crop_share = _LEVIT_CROP_SHARE if is_levit else settings.get("crop_pct")
        if crop := self._crop_size():
            own_size = (crop["height"], crop["width"])
            crop_share = (crop_share or 1) * crop["height"] / side
        elif side >= _CONVNEXT_WARPS_FROM:
            crop_share = None
        is_bicubic = settings.get("resample") == _FILTERS["bicubic"]
        mean, std = self._statistics()
        uncropped = Preprocessing(
            channels=channels,
            size=size or own_size,
            interpolation="bicubic" if is_bicubic else "bilinear",
            rgb=channels == 3 and not settings.get("do_flip_channel_order"),
            mean=mean,
            std=std,
        )
        return with_crop(uncropped, crop_share, keeps_shape=bool(resize.get("shortest_edge")))

    def with_size(self, size: Size, keeps_crop: bool) -> "TransformersProcessor":
        exact = _size_setting(size)
        resize = self.settings.get("size") or {}
        crop = self._crop_size()
        if keeps_crop and crop:
            scaled = {
                key: int(length * size[0] / crop["height"] + 1e-6)
                for key, length in resize.items()
                if length
            }
            return self._changed(size=scaled, crop_size=exact)
        if keeps_crop and self.settings.get("crop_pct") and resize.get("shortest_edge"):
            return self._changed(size={"shortest_edge": size[0]})
        uncropped = self._changed(do_resize=True, size=exact, do_center_crop=False)
        return uncropped._changed(crop_pct=1.0) if self.settings.get("crop_pct") else uncropped

    def with_statistics_of(self, preprocessing: Preprocessing) -> "TransformersProcessor":
        mean, std = unit_statistics(preprocessing)
        further_steps = self.settings.keys() & {"include_top", "rescale_offset"}
        return self._changed(
            do_rescale=True,
            rescale_factor=1 / 255,
            do_normalize=True,
            image_mean=mean,
            image_std=std,
            **dict.fromkeys(further_steps, False),
        )

    @classmethod
    def like(cls, preprocessing: Preprocessing) -> "TransformersProcessor":
        size = preprocessing.size
        _, height, width = preprocessing.shape
        settings = {
            _CLASS: "BitImageProcessor",
            "do_convert_rgb": preprocessing.channels == 3,
            "size": _size_setting(size) if size else {"shortest_edge": preprocessing.shorter_side},
            "resample": _FILTERS.get(preprocessing.interpolation),
            "do_center_crop": bool(preprocessing.crop),
            "crop_size": _size_setting((height, width)),
        }
        return cls(settings).with_statistics_of(preprocessing)

    def _changed(self, **changes: Any) -> "TransformersProcessor":
        return TransformersProcessor({**self.settings, **changes})

    def _crop_size(self) -> dict[str, int] | None:
        return self.settings.get("crop_size") if self.settings.get("do_center_crop") else None

    def _statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and the deviation, for pixels from 0 to 255."""
        settings = self.settings
        normalizes = settings.get("do_normalize")
        own_std = np.atleast_1d(settings.get("image_std") or 1.0)
        mean = np.atleast_1d((normalizes and settings.get("image_mean")) or 0.0)
        std = own_std if normalizes else np.ones(1)
        if settings.get("include_top"):
            # EfficientNet's processor divides twice.
            std = std * own_std
        if settings.get("rescale_offset"):
            mean = mean + 1
        unit = 1 / settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale") else 1
        return tuple((unit * mean).tolist()), tuple((unit * std).tolist())


def _size_setting(size: Size) -> dict[str, int]:
    return {"height": size[0], "width": size[1]}
