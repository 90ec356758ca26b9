"""ImageFeaturizer."""

from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession

from sparkdl.config.settings import choice
from sparkdl.errors import SparkdlError
from sparkdl.ml.backbones import image_net
from sparkdl.ml.classification import ImageClassifierModel
from sparkdl.ml.columns import require_frame
from sparkdl.ml.images import HasImageModel
from sparkdl.ml.modules import MODULE
from sparkdl.ml.params import param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.udf import apply_net
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.spark.connect import storage_of
from sparkdl.storage.files import Storage

#: The Params that decide what the net is.
_DEFINING = ("model", "weights", "imageSize", "imageMean", "imageStd")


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

    #: The values of the defining Params from which `_trained` was made.
    _made_from: list[Any] | None = None

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        inputs = self._inputs(dataset)
        net, layer = self._net(dataset.sparkSession), self._get("layer")
        blobs = [top for each in net.net.proto.layer for top in each.top]
        is_module = any(
            each.name == MODULE and each.type == "Torch" for each in net.net.proto.layer
        )
        blob = (
            f"{MODULE}/{layer}"
            if layer and is_module and layer not in blobs[:1]
            else layer or net.output
        )
        applied = apply_net(
            dataset, net, blob, inputs, self._get("batchSize"), self._config_settings()
        )
        if self._get("outputType") == "array":
            return applied.finished([(self._get("outputCol"), applied.values)])
        # With the size known, VectorAssembler takes the column on a stream too.
        vectors = array_to_vector(applied.values).alias(
            "", metadata={"ml_attr": {"num_attrs": applied.size}}
        )
        return applied.finished([(self._get("outputCol"), vectors)])

    def _net(self, session: SparkSession | None) -> ModelBundle:
        values = list(map(self._get, _DEFINING))
        if self._trained is None or (self._made_from or values) != values:
            self._trained = self._build(storage_of(session) if session else Storage())
        self._made_from = values
        return self._trained

    def _build(self, storage: Storage) -> ModelBundle:
        if not isinstance(model := self._get("model"), ImageClassifierModel):
            return image_net(self._wanted(), storage)
        if any(map(self._get, _DEFINING[1:])):
            raise SparkdlError(
                "a fitted model has its own weights, size, mean and deviation. Unset those Params."
            )
        return model._net

    def _saved_params(self) -> dict[str, Any]:
        """The net is saved, so a module, a hub or a file is not needed again."""
        self._net(SparkSession.getActiveSession())
        params = super()._saved_params()
        return params if isinstance(params.get("model"), str) else params | {"model": None}

    def _loaded(self) -> None:
        self._made_from = list(map(self._get, _DEFINING))
