"""What the stages that read images share: their Params, their columns, and applying a model."""

import os
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import boolean, image_size, number
from sparkdl.engine.bundle import TaskBundle
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.ml.fitted import Applies
from sparkdl.ml.hub_models import require_adapter, write_pretrained
from sparkdl.ml.image_columns import image_columns
from sparkdl.ml.params import anything, param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.udf import Applied, apply_task
from sparkdl.models.vision.adapters import HubAdapter
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_backbone import HubBackbone
from sparkdl.models.vision.hub_loading import lasting_name
from sparkdl.models.vision.pretrained import require_hub_model, settings_files, weight_files
from sparkdl.models.vision.saving import ImageModel
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.models.vision.tasks import VALUES, ImageOutputs
from sparkdl.spark.columnar_input import pass_rows_singly
from sparkdl.storage.protection import ReadPaths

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


def _transforms(value: object) -> object:
    functions = value if isinstance(value, tuple) else (value,)
    # A list of steps, such as [Resize(8), ToTensor()], must not be taken for a pair.
    if isinstance(value, list) or (isinstance(value, tuple) and len(value) != 2):
        raise SettingError(
            "must be one function or a tuple (training, evaluation). Join steps with Compose."
        )
    for each in functions:
        if isinstance(each, type):
            raise SettingError(f"has the class {each.__name__}. Give {each.__name__}().")
        if not callable(each):
            raise SettingError(f"must be a function from a PIL image to a tensor, not {each!r}.")
    return value


def require_hub_adapter(model: ImageModel, option: str) -> HubAdapter:
    """`option` is the Param or the argument that has asked for it."""
    if not isinstance(model.backbone, HubBackbone):
        raise SparkdlError(f'{option} needs a model from "hf:NAME" or "timm:NAME". Leave it out.')
    require_adapter(model.adapter.adapter if model.adapter else None, option)
    assert model.adapter is not None
    return model.adapter


class ReadsImages(Applies):
    inputCol = param(
        "inputCol", 'Image files, or Spark\'s images. By default "data", "content" or "image".'
    )

    reducedDecoding = param(
        "reducedDecoding",
        "Decode a large JPEG at a half, a quarter or an eighth of its size before it is resized. "
        "It is faster, and changes the results a little.",
        boolean,
        False,
    )

    #: The last bundle that was applied, and what it was made from. Executors get each one once.
    _applied: tuple[tuple[object, ...], TaskBundle] | None = None

    def _outputs_bundle(self, backbone: Backbone, layer: str | None) -> TaskBundle:
        batch_size = self._get("batchSize")
        threads = self._get("transform_thread_per_device")
        reduces = self._get("reducedDecoding")
        key = (backbone, layer, batch_size, threads, reduces)
        applied = self._applied
        if applied is None or applied[0] != key:
            readout = backbone.readout(layer, batch_size)
            task = ImageOutputs(
                backbone=backbone, readout=readout, threads=threads, reduces=reduces
            )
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
        # `apply_task` does this only for bytes, and images may also be arrays of numbers.
        pass_rows_singly(frame.sparkSession)
        return apply_task(self, frame, bundle, columns, _OUTPUTS), bundle.task.readout.width


class HoldsImageModel(ReadsImages, Persistent):
    """A stage that has a model with its weights."""

    def savePretrained(
        self, path: str | os.PathLike[str], adapterOnly: bool = False, overwrite: bool = False
    ) -> None:
        """Write a hub model, with its processor, as a folder that transformers or timm loads.

        After a fit with lora, `adapterOnly` writes the adapter for peft in place of the weights.
        """
        model = self._held_model()
        backbone = require_hub_model(model.backbone)
        if adapterOnly:
            weights = require_hub_adapter(model, "adapterOnly").files()
        else:
            weights = weight_files(backbone)
        write_pretrained(self, weights | settings_files(backbone, model.targets), path, overwrite)

    def _held_model(self) -> ImageModel:
        raise NotImplementedError


class HasImageModel(ReadsImages, Persistent):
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
    imageTransform = param(
        "imageTransform",
        "From a PIL image in RGB to a tensor, in place of all other preprocessing. If it is "
        "random, give a pair (training, evaluation).",
        _transforms,
    )

    def _paths_read(self) -> ReadPaths:
        read = super()._paths_read()
        if isinstance(model := self._get("model"), str) and model.startswith("timm:"):
            read.add(lasting_name(model).removeprefix("timm:"))
        return read

    def _model_spec(self) -> ModelSpec:
        size = self._get("imageSize")
        return ModelSpec(
            model=self._get("model"),
            weights=self._get("weights"),
            size=(size, size) if isinstance(size, int) else size,
            mean=self._get("imageMean"),
            std=self._get("imageStd"),
            transform=self._get("imageTransform"),
            batch_size=self._get("batchSize"),
        )
