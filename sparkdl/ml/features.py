"""ImageFeaturizer."""

from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession

from sparkdl.config.settings import choice
from sparkdl.errors import SparkdlError
from sparkdl.ml.classification import ImageClassifierModel
from sparkdl.ml.columns import require_frame
from sparkdl.ml.image_columns import find_images
from sparkdl.ml.images import HasImageModel
from sparkdl.ml.params import param
from sparkdl.ml.persistence import Persistent
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.loading import load_backbone
from sparkdl.models.vision.saving import ImageModel
from sparkdl.models.vision.tasks import VALUES
from sparkdl.spark.connect import storage_of
from sparkdl.storage.files import Storage
from sparkdl.storage.stages import SavedStage

#: The Params that, beside `model`, decide what the backbone is.
_MODEL_OPTIONS = ("weights", "imageSize", "imageMean", "imageStd")


class ImageFeaturizer(HasImageModel, Persistent, Transformer):
    """Adds the output of one of a model's layers as a column.

    ImageFeaturizer(model="hf:microsoft/resnet-50", inputCol="content").transform(df)
    """

    outputCol = param("outputCol", "The features.", default="features")
    outputType = param(
        "outputType",
        "vector, for MLlib, or array, for array<float>.",
        choice("vector", "array"),
        "vector",
    )
    layer = param(
        "layer", "A submodule or a blob. By default a hub model's pooled features, or the output."
    )

    #: The backbone, after the values of the Params that it was loaded for.
    _loaded_backbone: tuple[list[Any], Backbone] | None = None

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        # A wrong column is refused before a model is downloaded.
        find_images(dataset.schema, self._get("inputCol"))
        backbone = self._backbone(dataset.sparkSession)
        applied, width = self._apply(dataset, backbone, self._get("layer"))
        features = applied.column(VALUES)
        if self._get("outputType") == "vector":
            # With the size known, VectorAssembler takes the column on a stream too.
            metadata = {"ml_attr": {"num_attrs": width}}
            features = array_to_vector(features).alias("", metadata=metadata)
        return applied.finished([(self._get("outputCol"), features)])

    def _model_params(self) -> list[Any]:
        return [self._get(name) for name in ("model", *_MODEL_OPTIONS)]

    def _backbone(self, session: SparkSession | None) -> Backbone:
        params = self._model_params()
        loaded = self._loaded_backbone
        if loaded is None or loaded[0] != params:
            loaded = (params, self._load_backbone(storage_of(session) if session else Storage()))
            self._loaded_backbone = loaded
        return loaded[1]

    def _load_backbone(self, storage: Storage) -> Backbone:
        model = self._get("model")
        if not isinstance(model, ImageClassifierModel):
            return load_backbone(self._model_spec(), storage)
        if any(map(self._get, _MODEL_OPTIONS)):
            raise SparkdlError(
                "a fitted model has its own weights, size, mean and deviation. Unset those Params."
            )
        return model._fitted.backbone

    def _saved_params(self) -> dict[str, Any]:
        """The backbone is saved, so a module or a fitted model need not be pickled too."""
        params = super()._saved_params()
        return params if isinstance(params.get("model"), str) else params | {"model": None}

    def _saved_state(self) -> tuple[dict[str, bytes], Any]:
        return ImageModel(self._backbone(SparkSession.getActiveSession())).to_files()

    def _load_state(self, saved: SavedStage) -> None:
        self._loaded_backbone = (self._model_params(), ImageModel.load(saved).backbone)
