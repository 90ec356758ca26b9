"""The Params of stages that read images."""

from typing import Any

from pyspark.sql import DataFrame

from sparkdl.config.settings import image_size, number
from sparkdl.errors import SettingError
from sparkdl.ml.backbones import ModelSpec
from sparkdl.ml.columns import image_column
from sparkdl.ml.params import Stage, anything, param


def _size(value: object) -> int | tuple[int, int]:
    height, width = image_size(
        "x".join(map(str, value)) if isinstance(value, tuple | list) else value
    )
    return height if height == width else (height, width)


def _per_channel(value: Any) -> list[float]:
    values = [number(each) for each in (value if isinstance(value, tuple | list) else [value])]
    if len(values) not in (1, 3):
        raise SettingError(f"must be one number, or three in RGB order, not {value!r}.")
    return values


class ReadsImages(Stage):
    inputCol = param(
        "inputCol", 'Image files, or Spark\'s images. By default "data", "content" or "image".'
    )

    def _inputs(self, frame: DataFrame) -> dict[str, str]:
        return {"data": image_column(frame.schema, self._get("inputCol"))}


class HasImageModel(ReadsImages):
    model = param(
        "model", 'A torch module, a factory, a prototxt, "hf:NAME" or "timm:NAME".', anything
    )
    weights = param("weights", "The .caffemodel of a prototxt.")
    imageSize = param(
        "imageSize", "The side, or height and width. By default the model's, or 224.", _size
    )
    imageMean = param(
        "imageMean", "Subtracted from pixels of 0 to 1. By default the model's, or 0.", _per_channel
    )
    imageStd = param("imageStd", "Then divides them. By default the model's, or 1.", _per_channel)

    def _wanted(self) -> ModelSpec:
        size = self._get("imageSize")
        size = (size, size) if isinstance(size, int) else size
        return ModelSpec(
            self._get("model"),
            self._get("weights"),
            size,
            self._get("imageMean"),
            self._get("imageStd"),
        )
