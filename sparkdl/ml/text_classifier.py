"""TextClassifier, and the model that it fits."""

from functools import partial

from pyspark.ml import Estimator, Model
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.engine.bundle import TaskBundle
from sparkdl.ml.columns import require_frame
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.hub_models import SavesAdapter
from sparkdl.ml.params import param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.review import review_classifier
from sparkdl.ml.targets import HasTargets, LearnsTargets
from sparkdl.ml.texts import HoldsTextModel, ReadsText, TrainsOnText
from sparkdl.models.targets.labels import CLASSIFICATION, Targets
from sparkdl.models.text.classification import TextClassification, TextGuesses, TextScores
from sparkdl.models.text.loading import load_classifier, start_classifier
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.tokens import PAIR, TEXT, VALUES, check_room
from sparkdl.report.run_report import Review
from sparkdl.spark.streamed import FitRows

#: How much of a mistaken text the report shows.
_SHOWN_CHARACTERS = 200


class _ReadsPairs(ReadsText):
    pairCol = param("pairCol", "The second text of each pair, if the model compares two.")

    def _text_columns(self, frame: DataFrame) -> dict[str, Column | str]:
        columns: dict[str, Column | str] = {TEXT: self._text_column(frame, "inputCol")}
        if self._get("pairCol"):
            columns[PAIR] = self._text_column(frame, "pairCol")
        return columns

    def _checked_length(self, pretrained: Pretrained) -> int:
        length = pretrained.max_length(self._get("maxLength"))
        check_room(pretrained, length, is_pair=bool(self._get("pairCol")))
        return length


class TextClassifierModel(_ReadsPairs, HasTargets, SavesAdapter, HoldsTextModel, Model):
    """Adds each text's scores, its probabilities and its class, or a regression's prediction.

    TextClassifier fits one. One that is made directly applies a classifier that is trained already:

    TextClassifierModel(model="hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    """

    @property
    def _targets(self) -> Targets:
        targets = self._text_model.targets
        assert targets
        return targets

    def _download(self) -> TextModel:
        return TextModel(*load_classifier(self._source()))

    def _make_task(self) -> TextScores:
        pretrained = self._text_model.pretrained
        return TextScores(pretrained=pretrained, max_length=self._checked_length(pretrained))

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        columns = self._text_columns(dataset)
        applied = self._apply(dataset, columns, VALUES, T.ArrayType(T.FloatType()))
        return self._finished(applied, self._target_columns(self._targets, applied.column(VALUES)))


class TextClassifier(
    _ReadsPairs, TrainsOnText, LearnsTargets, Persistent, Estimator[TextClassifierModel]
):
    """Fine-tunes a model of transformers to give each text a class, several classes or a number.

    TextClassifier(model="hf:distilbert/distilbert-base-uncased", inputCol="review", lora=8).fit(df)
    """

    def _fit(self, dataset: DataFrame) -> TextClassifierModel:
        require_frame(dataset, "fit")
        self._check_params()
        columns = self._text_columns(dataset) | self._label_columns(dataset)
        with training_rows(self, dataset, columns) as rows:
            objective = self._objective(rows)
            targets = objective.targets
            start = start_classifier(self._source(), targets, self._get("lora"), self._get("seed"))
            length = self._checked_length(start.pretrained)
            task = TextClassification(start=start, objective=objective, max_length=length)
            fit = fit_task(self, task, rows, partial(self._review, task, rows), targets.names)
        pretrained, adapter = start.after_training(fit.bundle.weights)
        model: TextClassifierModel = self._copyValues(TextClassifierModel())
        model._hold(TextModel(pretrained, targets, adapter))
        model.history = fit.history
        return model

    def _review(
        self, task: TextClassification, rows: FitRows, trained: TaskBundle
    ) -> Review | None:
        targets = task.objective.targets
        if not rows.validation_count or targets.kind != CLASSIFICATION:
            return None
        pretrained, _ = task.start.after_training(trained.weights)
        guesses = TextGuesses(pretrained=pretrained, targets=targets, max_length=task.max_length)
        names = [name for name in (TEXT, PAIR) if name in rows.schema.names]
        caption = F.concat_ws(" | ", *(F.substring(name, 1, _SHOWN_CHARACTERS) for name in names))
        return review_classifier(self, guesses, rows.validation_frame, caption)
