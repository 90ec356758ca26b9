"""What the stages that read images share: their Params, their columns, and applying a model."""

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import image_size, number
from sparkdl.engine.bundle import TaskBundle
from sparkdl.errors import SettingError
from sparkdl.ml.fitted import Applies
from sparkdl.ml.image_columns import image_columns
from sparkdl.ml.params import anything, param
from sparkdl.ml.udf import Applied, apply_task
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.models.vision.tasks import VALUES, ImageOutputs

_OUTPUTS = T.StructType([T.StructField(VALUES, T.ArrayType(T.FloatType()))])


def _size(value: object) -> int | tuple[int, int]:
    written = "x".join(map(str, value)) if isinstance(value, tuple | list) else value
    height, width = image_size(written)
    return height if height == width else (height, width)


def _per_channel(value: Any) -> list[float]:
    values = [number(each) for each in (value if isinstance(value, tuple | list) else [value])]
    if len(values) not in (1, 3):
        raise SettingError(f"must be one number, or three in RGB order, not {value!r}.")
    return values


class ReadsImages(Applies):
    inputCol = param(
        "inputCol", 'Image files, or Spark\'s images. By default "data", "content" or "image".'
    )

    #: The last bundle that was applied, and what it was made from. Executors get each one once.
    _applied: tuple[tuple[object, ...], TaskBundle] | None = None

    def _outputs_bundle(self, backbone: Backbone, layer: str | None) -> TaskBundle:
        batch_size = self._get("batchSize")
        threads = self._get("transform_thread_per_device")
        key = (backbone, layer, batch_size, threads)
        applied = self._applied
        if applied is None or applied[0] != key:
            readout = backbone.readout(layer, batch_size)
            task = ImageOutputs(backbone=backbone, readout=readout, threads=threads)
            applied = (key, TaskBundle(task))
            self._applied = applied
        return applied[1]

    def _apply(
        self, frame: DataFrame, backbone: Backbone, layer: str | None
    ) -> tuple[Applied, int]:
        """The frame with the layer's output as VALUES, and the number of values in a row."""
        columns = image_columns(frame, self._get("inputCol"))
        bundle = self._outputs_bundle(backbone, layer)
        assert isinstance(bundle.task, ImageOutputs)
        return apply_task(self, frame, bundle, columns, _OUTPUTS), bundle.task.readout.width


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

    def _model_spec(self) -> ModelSpec:
        size = self._get("imageSize")
        return ModelSpec(
            model=self._get("model"),
            weights=self._get("weights"),
            size=(size, size) if isinstance(size, int) else size,
            mean=self._get("imageMean"),
            std=self._get("imageStd"),
            batch_size=self._get("batchSize"),
        )
