"""TextFeaturizer."""

from pyspark.ml import Transformer
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import choice
from sparkdl.ml.columns import require_frame
from sparkdl.ml.feature_columns import AddsFeatures
from sparkdl.ml.params import param
from sparkdl.ml.texts import HoldsTextModel
from sparkdl.models.text.embedding import TextEmbedding, embedding_width
from sparkdl.models.text.loading import load_encoder
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.sentence_files import POOLING_FLAGS
from sparkdl.models.text.tokens import TEXT, VALUES, check_room


class TextFeaturizer(AddsFeatures, HoldsTextModel, Transformer):
    """Adds each text's embedding, pooled and normalized as the model's own files say.

    TextFeaturizer(model="hf:sentence-transformers/all-MiniLM-L6-v2", inputCol="text").transform(df)
    """

    pooling = param(
        "pooling",
        f"Replaces the model's own: {', '.join(POOLING_FLAGS)}.",
        choice(*POOLING_FLAGS),
    )

    _model_params = ("model", "pooling")

    def _download(self) -> TextModel:
        return TextModel(load_encoder(self._source(), self._get("pooling")))

    def _make_task(self) -> TextEmbedding:
        pretrained = self._text_model.pretrained
        check_room(pretrained, self._max_length())
        return TextEmbedding(pretrained=pretrained, max_length=self._max_length())

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        columns = {TEXT: self._text_column(dataset, "inputCol")}
        width = embedding_width(self._text_model.pretrained)
        applied = self._apply(dataset, columns, VALUES, T.ArrayType(T.FloatType()))
        return self._finished(applied, [self._feature_column(applied.column(VALUES), width)])
