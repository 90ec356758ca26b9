"""TextGenerator, and the model that it fits."""

from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import positive
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.ml.columns import require_frame, warn_of_taken_output
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.hub_models import SavesAdapter
from sparkdl.ml.params import param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.texts import HoldsTextModel, ReadsText, TrainsOnText
from sparkdl.models.targets.labels import LABEL
from sparkdl.models.text.generation import GENERATED, CompletionTraining, Generation
from sparkdl.models.text.loading import load_generator, start_generator
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.tokens import TEXT, check_room
from sparkdl.spark.fields import require_column


class _Generates(ReadsText):
    outputCol = param("outputCol", "The text that follows each prompt.", default="generated")
    maxNewTokens = param("maxNewTokens", "The most tokens that are generated.", positive, 64)

    def _has_conversations(self, frame: DataFrame) -> bool:
        """Whether inputCol is an array of messages."""
        kind = require_column(frame.schema, self._get("inputCol")).dataType
        message = kind.elementType if isinstance(kind, T.ArrayType) else None
        if not isinstance(message, T.StructType):
            return False
        texts = {each.name for each in message if isinstance(each.dataType, T.StringType)}
        return {"role", "content"}.issubset(texts)

    def _prompt_column(self, frame: DataFrame) -> str:
        name: str = self._get("inputCol")
        return name if self._has_conversations(frame) else self._text_column(frame, "inputCol")

    def _check_chat_template(self, frame: DataFrame, pretrained: Pretrained) -> None:
        with pretrained.tokenizing() as tokenizer:
            has_template = tokenizer.chat_template and not pretrained.has_encoder
        if self._has_conversations(frame) and not has_template:
            raise SparkdlError(
                f'the column "{self._get("inputCol")}" of inputCol has conversations, but '
                f'"{pretrained.source}" has no chat template. Give each prompt as one text, or '
                "choose a chat model."
            )

    def _generation(self, pretrained: Pretrained) -> Generation:
        length = pretrained.max_length(self._get("maxLength"))
        # A prompt and its completion need room just as a pair does.
        check_room(pretrained, length, is_pair=True)
        new_tokens = self._get("maxNewTokens")
        return Generation(pretrained=pretrained, max_length=length, max_new_tokens=new_tokens)


class TextGeneratorModel(_Generates, SavesAdapter, HoldsTextModel, Model):
    """Adds the text with which a language model greedily continues each prompt.

    TextGenerator fits one. One that is made directly applies the model as it is:

    TextGeneratorModel(model="hf:distilbert/distilgpt2", inputCol="prompt").transform(df)
    """

    def _download(self) -> TextModel:
        return TextModel(load_generator(self._source()))

    def _make_task(self) -> Generation:
        return self._generation(self._text_model.pretrained)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        columns = {TEXT: self._prompt_column(dataset)}
        self._check_chat_template(dataset, self._text_model.pretrained)
        applied = self._apply(dataset, columns, GENERATED, T.StringType())
        return self._finished(applied, [(self._get("outputCol"), applied.column(GENERATED))])


class TextGenerator(_Generates, TrainsOnText, Persistent, Estimator[TextGeneratorModel]):
    """Fine-tunes a language model on the prompts in inputCol and the completions in labelCol.

    TextGenerator(model="hf:distilbert/distilgpt2", inputCol="question", labelCol="answer").fit(df)
    """

    def transform(self, dataset: DataFrame, params: Any = None) -> DataFrame:
        """Generate with `model` as it is, with no fine-tuning."""
        model: TextGeneratorModel = self.copy(params)._copyValues(TextGeneratorModel())
        log.info('Generating with "%s" as it is. To fine-tune it, call fit.', model._source())
        return model.transform(dataset)

    def _fit(self, dataset: DataFrame) -> TextGeneratorModel:
        require_frame(dataset, "fit")
        self._check_params()
        warn_of_taken_output(dataset, self._get("outputCol"), "outputCol")
        columns = {
            TEXT: self._prompt_column(dataset),
            LABEL: self._text_column(dataset, "labelCol"),
        }
        start = start_generator(self._source(), self._get("lora"), self._get("seed"))
        self._check_chat_template(dataset, start.pretrained)
        # A mistake in maxNewTokens should show before the training.
        self._generation(start.pretrained)
        length = start.pretrained.max_length(self._get("maxLength"))
        with training_rows(self, dataset, columns) as rows:
            fit = fit_task(self, CompletionTraining(start=start, max_length=length), rows)
        pretrained, adapter = start.after_training(fit.bundle.weights)
        model: TextGeneratorModel = self._copyValues(TextGeneratorModel())
        model._hold(TextModel(pretrained, adapter=adapter))
        model.history = fit.history
        return model
