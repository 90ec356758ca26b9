"""ImageClassifier, and the model that it fits."""

import json
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkdl.config.settings import choice
from sparkdl.config.training import at_least_zero
from sparkdl.data.labels import Classes, sorted_classes
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.ml.backbones import image_net
from sparkdl.ml.columns import present_values, require_fittable, require_frame
from sparkdl.ml.images import HasImageModel, ReadsImages
from sparkdl.ml.net_fitting import LOSS, fit
from sparkdl.ml.params import Stage, Supervised, param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.udf import apply_net
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.report.history import History
from sparkdl.spark.failures import explained
from sparkdl.spark.storage import HadoopStorage

_MOST_CLASSES = 100_000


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


class Fitted(Persistent):
    """What the fitted models share."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        #: The training run. It is not saved.
        self.history = History()

    @property
    def _net(self) -> ModelBundle:
        if self._trained is None:
            raise SparkdlError(
                f"this {type(self).__name__} has no weights. Get one from fit, or from load."
            )
        return self._trained


class _Classifies(ReadsImages, Predicts):
    predictedLabelCol = param(
        "predictedLabelCol", "The class's name, if the labels were text.", default="predictedLabel"
    )


class ImageClassifierModel(_Classifies, Fitted, Model):
    @property
    def labels(self) -> list[str]:
        """The name of each class, if the labels were text."""
        return list(self._net.classes)

    @property
    def numClasses(self) -> int:
        return int(self._net.notes["classes"])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        net = self._net
        applied = apply_net(
            dataset,
            net,
            net.output,
            self._inputs(dataset),
            self._get("batchSize"),
            self._config_settings(),
        )
        outputs = self._class_columns(applied.values)
        if net.classes:
            names = F.from_json(F.lit(json.dumps(net.classes)), "array<string>")
            name = F.get(names, best_class(applied.values).cast("int"))
            outputs.append((self._get("predictedLabelCol"), name))
        return applied.finished(outputs)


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
        require_fittable(dataset)
        storage, inputs = HadoopStorage(dataset.sparkSession), self._inputs(dataset)
        count, names = _classes(dataset, self._get("labelCol"))
        wanted = replace(
            self._wanted(), classes=count, frozen=self._get("frozenLayers"), seed=self._get("seed")
        )
        start = replace(image_net(wanted, storage), classes=names, notes={"classes": count})
        augmented, proto = start.edited()
        self._augment(proto.layer[0])
        scores = [start.output, "label"]
        judges = [pb.LayerParameter(name=LOSS, type="SoftmaxWithLoss", bottom=scores, top=[LOSS])]
        judges[0].loss_param.label_smoothing = self._get("labelSmoothing")
        judges.append(
            pb.LayerParameter(name="accuracy", type="Accuracy", bottom=scores, top=["accuracy"])
        )
        trained, history = fit(
            self, dataset, augmented, judges, inputs | {"label": self._get("labelCol")}
        )
        model: ImageClassifierModel = self._copyValues(ImageClassifierModel())
        model._trained, model.history = replace(start, weights=trained.weights), history
        return model

    def _augment(self, data: pb.LayerParameter) -> None:
        transform, sizes = data.transform_param, data.memory_data_param
        transform.mirror = self._get("augmentation") != "none"
        if self._get("augmentation") != "crop":
            data.phase = pb.TEST  # For central crops.
        elif transform.mean_file:  # The crops keep their size, so that the mean lines up.
            if not transform.crop_size:
                raise SparkdlError(
                    'augmentation "crop" needs a mean_file that is larger than the net\'s input. '
                    "Give imageMean in its place."
                )
        else:
            if sizes.height != sizes.width:
                raise SparkdlError('augmentation "crop" needs a square imageSize.')
            transform.crop_size, transform.min_crop_area = transform.crop_size or sizes.height, 0.35


def _classes(frame: DataFrame, name: str) -> tuple[int, Classes]:
    """Their number, and their names if the labels are text."""
    with explained("read the labels"):
        labels = [row[0] for row in present_values(frame, name).distinct().take(_MOST_CLASSES + 1)]
    if not labels:
        raise SparkdlError(f'the column "{name}" has no values.')
    if isinstance(labels[0], str):
        names = sorted_classes(filter(str.strip, labels))
        count = len(names)
    else:
        for label in labels:
            if not (
                isinstance(label, int | float | Decimal)
                and 0 <= label < _MOST_CLASSES
                and label == int(label)
            ):
                raise SparkdlError(
                    f'the column "{name}" has the label {label!r}. Labels are text, or whole '
                    "numbers "
                    f"from 0 to {_MOST_CLASSES - 1:,}. Cast it to a string."
                )
        names, count = (), max(2, int(max(labels)) + 1)
    if not 2 <= count <= _MOST_CLASSES:
        raise SparkdlError(
            f'the column "{name}" must have from 2 to {_MOST_CLASSES:,} classes, but has {count:,}.'
        )
    return count, names
