"""ImageFeaturizer."""

from typing import Any

from pyspark.ml import Transformer
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from sparkdl.errors import SparkdlError
from sparkdl.ml.classification import ImageClassifierModel
from sparkdl.ml.columns import require_frame
from sparkdl.ml.feature_columns import AddsFeatures
from sparkdl.ml.image_columns import find_images
from sparkdl.ml.images import HasImageModel, HoldsImageModel
from sparkdl.ml.params import param
from sparkdl.models.vision.loading import load_backbone
from sparkdl.models.vision.saving import ImageModel
from sparkdl.models.vision.tasks import VALUES
from sparkdl.spark.connect import storage_of
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import SavedStage

#: The Params that, beside `model`, decide what the backbone is.
_MODEL_OPTIONS = ("weights", "imageSize", "imageMean", "imageStd", "imageTransform")


class ImageFeaturizer(AddsFeatures, HasImageModel, HoldsImageModel, Transformer):
    """Adds the output of one of a model's layers as a column.

    ImageFeaturizer(model="hf:microsoft/resnet-50", inputCol="content").transform(df)
    """

    layer = param(
        "layer", "A submodule or a blob. By default a hub model's pooled features, or the output."
    )

    #: The model, after the values of the Params that it was loaded for.
    _loaded_model: tuple[list[Any], ImageModel] | None = None

    @property
    def module(self) -> nn.Module:
        """A new copy of the torch module, on the CPU and in evaluation mode."""
        return self._outputs_bundle(self._held_model().backbone, self._get("layer")).build().eval()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        # A wrong column is refused before a model is downloaded.
        find_images(dataset.schema, self._get("inputCol"))
        backbone = self._held_model(dataset.sparkSession).backbone
        applied, width = self._apply(dataset, backbone, self._get("layer"))
        return applied.finished([self._feature_column(applied.column(VALUES), width)])

    def _model_params(self) -> list[Any]:
        return [self._get(name) for name in ("model", *_MODEL_OPTIONS)]

    def _held_model(self, session: SparkSession | None = None) -> ImageModel:
        params = self._model_params()
        loaded = self._loaded_model
        if loaded is None or loaded[0] != params:
            session = session or SparkSession.getActiveSession()
            loaded = (params, self._load_model(storage_of(session) if session else Storage()))
            self._loaded_model = loaded
        return loaded[1]

    def _load_model(self, storage: Storage) -> ImageModel:
        model = self._get("model")
        if not isinstance(model, ImageClassifierModel):
            return ImageModel(load_backbone(self._model_spec(), storage))
        if any(map(self._get, _MODEL_OPTIONS)):
            raise SparkdlError(
                "a fitted model has its own weights, size, mean, deviation and transform. Unset "
                "those Params."
            )
        return model._held_model()

    def _saved_params(self) -> dict[str, Any]:
        """The backbone is saved, so a module or a fitted model need not be pickled too."""
        params = super()._saved_params()
        return params if isinstance(params.get("model"), str) else params | {"model": None}

    def _saved_state(self) -> tuple[dict[str, Contents], Any]:
        return self._held_model().to_files()

    def _load_state(self, saved: SavedStage) -> None:
        self._loaded_model = (self._model_params(), ImageModel.load(saved))
