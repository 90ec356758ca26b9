"""ImageClassifier, and the model that it fits."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkdl.config.settings import choice
from sparkdl.config.training import TrainingOptions, at_least_zero
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset
from sparkdl.data.summary import summarize
from sparkdl.engine.bundle import TaskBundle
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.ml.columns import require_frame
from sparkdl.ml.fitted import Fitted
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.image_columns import check_label_type, find_classes, find_images, image_columns
from sparkdl.ml.image_review import review_classifier
from sparkdl.ml.images import HasImageModel, ReadsImages
from sparkdl.ml.params import Stage, Supervised, param
from sparkdl.ml.persistence import Persistent
from sparkdl.models.vision.batches import ID, LABEL
from sparkdl.models.vision.loading import load_backbone
from sparkdl.models.vision.saving import ImageModel
from sparkdl.models.vision.tasks import VALUES, ImageClassification, ImageGuesses
from sparkdl.report.run_report import Review
from sparkdl.spark.evaluated import EvaluatedFrame
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.stages import SavedStage


def _share(value: object) -> float:
    if (amount := at_least_zero(value)) >= 1:
        raise SettingError(f"must be below 1, not {value!r}.")
    return amount


class Predicts(Stage):
    predictionCol = param("predictionCol", "The prediction.", default="prediction")
    rawPredictionCol = param("rawPredictionCol", "The classes' scores.", default="rawPrediction")
    probabilityCol = param("probabilityCol", "Their softmax.", default="probability")

    def _class_columns(self, scores: Column) -> list[tuple[str, Column]]:
        def softmax(peak: Column) -> Column:
            powers = F.transform(scores, lambda each: F.exp(each - peak))
            total = F.aggregate(powers, F.lit(0.0), lambda so_far, each: so_far + each)
            return _bound(total, lambda known: F.transform(powers, lambda each: each / known))

        return [
            (self._get("rawPredictionCol"), array_to_vector(scores)),
            (self._get("probabilityCol"), array_to_vector(_bound(F.array_max(scores), softmax))),
            (self._get("predictionCol"), best_class(scores).cast("double")),
        ]


def best_class(scores: Column) -> Column:
    return F.array_position(scores, F.array_max(scores)) - 1


def _bound(value: Column, use: Any) -> Column:
    """`use` gets the value once. As an expression, it would be computed for every element."""
    return F.transform(F.array(value), lambda each: use(each))[0]


class _Classifies(ReadsImages, Predicts):
    predictedLabelCol = param(
        "predictedLabelCol", "The class's name, if the labels were text.", default="predictedLabel"
    )


class ImageClassifierModel(_Classifies, Fitted, Model):
    """Adds each image's scores, its probabilities and its class."""

    _image_model: ImageModel | None = None

    @property
    def labels(self) -> list[str]:
        """The name of each class, if the labels were text."""
        return list(self._fitted.classes)

    @property
    def numClasses(self) -> int:
        count = self._fitted.class_count
        assert count is not None
        return count

    @property
    def _fitted(self) -> ImageModel:
        if self._image_model is None:
            raise SparkdlError(
                f"this {type(self).__name__} has no weights. Get one from fit, or from load."
            )
        return self._image_model

    def _current_bundle(self) -> TaskBundle:
        return self._outputs_bundle(self._fitted.backbone, layer=None)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        applied, _ = self._apply(dataset, self._fitted.backbone, layer=None)
        scores = applied.column(VALUES)
        outputs = self._class_columns(scores)
        if self.labels:
            names = F.from_json(F.lit(json.dumps(self.labels)), "array<string>")
            name = F.get(names, best_class(scores).cast("int"))
            outputs.append((self._get("predictedLabelCol"), name))
        return applied.finished(outputs)

    def _saved_state(self) -> tuple[dict[str, bytes], Any]:
        return self._image_model.to_files() if self._image_model else ({}, None)

    def _load_state(self, saved: SavedStage) -> None:
        if saved.entry:
            self._image_model = ImageModel.load(saved)


class ImageClassifier(
    _Classifies, HasImageModel, Supervised, Persistent, Estimator[ImageClassifierModel]
):
    """Trains or fine-tunes an image model.

    model = ImageClassifier(model="hf:microsoft/resnet-50", epochs=3, clusterSize=4).fit(df)
    """

    labelSmoothing = param(
        "labelSmoothing", "The share of each target that all classes get.", _share, 0.0
    )
    augmentation = param(
        "augmentation",
        "none, flip, or crop: random resized crops and flips.",
        choice("none", "flip", "crop"),
        "none",
    )

    def _fit(self, dataset: DataFrame) -> ImageClassifierModel:
        require_frame(dataset, "fit")
        label = self._get("labelCol")
        check_label_type(dataset.schema, label)
        columns = image_columns(dataset, self._get("inputCol")) | {LABEL: label}
        with training_rows(self, dataset, columns, incidental=[ID]) as rows:
            start = self._starting_model(rows)
            self._announce_data(dataset, rows, start)
            task = self._task(start)
            fit = fit_task(self, task, rows, partial(self._review, task, rows), start.classes)
        trained = start.backbone.with_weights_of(fit.bundle.build())
        model: ImageClassifierModel = self._copyValues(ImageClassifierModel())
        model._image_model = replace(start, backbone=trained)
        model.history = fit.history
        return model

    def _training_options(self) -> TrainingOptions:
        options = super()._training_options()
        if options.monitor == "accuracy" and not options.monitorMode:
            return replace(options, monitorMode="max")
        return options

    def _announce_data(self, frame: DataFrame, rows: EvaluatedFrame, start: ImageModel) -> None:
        """Without inputCol, the column of images has been chosen by its name."""
        images = find_images(frame.schema, self._get("inputCol")).name
        described = Dataset(
            name="the DataFrame",
            blocks=Blocks.sized_for(rows.train_count, 1),
            classes=start.classes,
            column_summary=f'images in "{images}", labels in "{self._get("labelCol")}"',
        )
        log.info("%s", summarize("Training data", described, start.class_count))

    def _starting_model(self, rows: EvaluatedFrame) -> ImageModel:
        count, classes = find_classes(rows.frame, self._get("labelCol"))
        spec = replace(
            self._model_spec(),
            classes=count,
            frozen=self._get("frozenLayers"),
            seed=self._get("seed"),
        )
        backbone = load_backbone(spec, HadoopStorage(rows.frame.sparkSession))
        return ImageModel(backbone, count, classes)

    def _task(self, start: ImageModel) -> ImageClassification:
        return ImageClassification(
            backbone=start.backbone,
            readout=start.backbone.readout(None, self._get("batchSize")),
            threads=self._get("transform_thread_per_device"),
            classes=start.classes,
            label_smoothing=self._get("labelSmoothing"),
            augmentation=self._get("augmentation"),
        )

    def _review(
        self, task: ImageClassification, rows: EvaluatedFrame, trained: TaskBundle
    ) -> Review | None:
        if not rows.validation_count:
            return None
        guesses = ImageGuesses(
            backbone=task.backbone.with_weights_of(trained.build()),
            readout=task.readout,
            threads=task.threads,
            classes=task.classes,
        )
        return review_classifier(self, guesses, rows.validation_frame)
