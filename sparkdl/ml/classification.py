"""ImageClassifier, and the model that it fits."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkdl.arrays import Shape
from sparkdl.config.settings import choice
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset, Encoded
from sparkdl.data.streams.projection import Computed
from sparkdl.data.summary import summarize
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.ml.columns import require_frame
from sparkdl.ml.fitted import Fitted
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.hub_models import SavesAdapter, TakesLora
from sparkdl.ml.image_columns import computed_image_columns, find_images, image_columns
from sparkdl.ml.images import HasImageModel, HoldsImageModel, require_hub_adapter
from sparkdl.ml.params import param
from sparkdl.ml.review import review_classifier
from sparkdl.ml.targets import HasTargets, LearnsTargets
from sparkdl.models.lora import Adapter
from sparkdl.models.targets.labels import CLASSIFICATION, REGRESSION, Targets
from sparkdl.models.vision.adapters import HubAdapter
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.batches import ID, IMAGE, image_records
from sparkdl.models.vision.hub_loading import lasting_name
from sparkdl.models.vision.loading import is_from_hub, is_prototxt, load_backbone
from sparkdl.models.vision.module_backbone import ModuleBackbone
from sparkdl.models.vision.saving import ImageModel
from sparkdl.models.vision.tasks import VALUES, ImageClassification, ImageGuesses
from sparkdl.report.run_report import Review
from sparkdl.report.thumbnails import thumbnail
from sparkdl.spark.connect import storage_of
from sparkdl.spark.streamed import FitRows
from sparkdl.storage.large_files import Contents
from sparkdl.storage.protection import ReadPaths
from sparkdl.storage.stages import SavedStage


class ImageClassifierModel(HoldsImageModel, HasTargets, SavesAdapter, Fitted, Model):
    """Adds each image's scores, its probabilities and its classes, or its predicted numbers."""

    _image_model: ImageModel | None = None

    @property
    def _targets(self) -> Targets:
        targets = self._held_model().targets
        assert targets is not None
        return targets

    def _held_model(self) -> ImageModel:
        if self._image_model is None:
            raise SparkdlError(
                f"this {type(self).__name__} has no weights. Get one from fit, or from load."
            )
        return self._image_model

    def _current_bundle(self) -> TaskBundle:
        return self._outputs_bundle(self._held_model().backbone, layer=None)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        applied, _ = self._apply(dataset, self._held_model().backbone, layer=None)
        return applied.finished(self._target_columns(self._targets, applied.column(VALUES)))

    def _paths_read(self) -> ReadPaths:
        """An adapter is of no use without the folder of its base model."""
        read = super()._paths_read()
        if self._image_model and self._image_model.adapter:
            read.add(self._image_model.adapter.base_name)
        return read

    def _saved_state(self) -> tuple[dict[str, Contents], Any]:
        if self._image_model is None:
            return {}, None
        adapter_only = self._get("saveAdapterOnly")
        if adapter_only:
            require_hub_adapter(self._image_model, "saveAdapterOnly")
        return self._image_model.to_files(adapter_only)

    def _load_state(self, saved: SavedStage) -> None:
        if saved.entry:
            self._image_model = ImageModel.load(saved)


class ImageClassifier(HasImageModel, LearnsTargets, TakesLora, Estimator[ImageClassifierModel]):
    """Trains or fine-tunes an image model.

    model = ImageClassifier(model="hf:microsoft/resnet-50", epochs=3, clusterSize=4).fit(df)
    """

    augmentation = param(
        "augmentation",
        "none, flip, or crop: random resized crops and flips.",
        choice("none", "flip", "crop"),
        "none",
    )

    def _fit(self, dataset: DataFrame) -> ImageClassifierModel:
        require_frame(dataset, "fit")
        self._check_model_params()
        labels = self._label_columns(dataset)
        columns = image_columns(dataset, self._get("inputCol")) | labels
        with training_rows(self, dataset, columns, incidental=[ID]) as rows:
            task = self._task(rows)
            targets = task.objective.targets
            self._announce_data(dataset, rows, targets)
            fit = fit_task(self, task, rows, partial(self._review, task, rows), targets.names)
        backbone, adapter = task.after_training(fit.bundle)
        model: ImageClassifierModel = self._copyValues(ImageClassifierModel())
        model._image_model = ImageModel(backbone, targets, self._with_base(adapter))
        model.history = fit.history
        return model

    def _computed_columns(self, frame: DataFrame) -> dict[str, Computed]:
        images = computed_image_columns(frame, self._get("inputCol"))
        return images | super()._computed_columns(frame)

    def _check_model_params(self) -> None:
        self._check_lora_params()
        model = self._get("model")
        if self._get("imageTransform") is not None and self._get("augmentation") != "none":
            raise SettingError(
                "imageTransform does all the preprocessing, so augmentation would have no effect. "
                "Unset it, and give imageTransform=(training, evaluation)."
            )
        if self._get("lora") is not None and is_prototxt(model):
            raise SettingError(
                "lora is for torch modules and a hub's models. For a prototxt, use frozenLayers."
            )
        if self._get("saveAdapterOnly") and not is_from_hub(model):
            raise SettingError(
                'saveAdapterOnly needs a base model that load can fetch: "hf:NAME" or "timm:NAME". '
                "Remove it."
            )

    def _announce_data(self, frame: DataFrame, rows: FitRows, targets: Targets) -> None:
        """Without inputCol, the column of images has been chosen by its name."""
        images = find_images(frame.schema, self._get("inputCol")).name
        described = Dataset(
            name="the Shards" if self._shards else "the DataFrame",
            blocks=Blocks.sized_for(rows.train_count, 1),
            classes=targets.names,
            column_summary=f'images in "{images}", labels in "{self._get("labelCol")}"',
        )
        class_count = None if targets.kind == REGRESSION else targets.count
        log.info("%s", summarize("Training data", described, class_count))

    def _task(self, rows: FitRows) -> ImageClassification:
        objective = self._objective(rows)
        spec = replace(
            self._model_spec(),
            classes=objective.targets.count,
            frozen=self._get("frozenLayers"),
            seed=self._get("seed"),
        )
        loaded = load_backbone(spec, storage_of(rows.session))
        backbone = loaded.with_targets(objective.targets)
        return ImageClassification(
            backbone=backbone,
            readout=backbone.readout(None, self._get("batchSize")),
            threads=self._get("transform_thread_per_device"),
            reduces=self._get("reducedDecoding"),
            objective=objective,
            augmentation=self._get("augmentation"),
            adapter=self._fresh_adapter(backbone),
        )

    def _fresh_adapter(self, backbone: Backbone) -> Adapter | None:
        if self._get("lora") is None:
            return None
        assert isinstance(backbone, ModuleBackbone)
        with seeded(self._get("seed")):
            return Adapter.create(self._get("lora"), backbone.build(1), backbone.head)

    def _with_base(self, adapter: Adapter | None) -> HubAdapter | None:
        """Only a hub's model can be fetched again, so any other's adapter is of no further use."""
        model = self._get("model")
        if adapter is None or not is_from_hub(model):
            return None
        return HubAdapter(adapter, lasting_name(model), self._get("seed"))

    def _review(
        self, task: ImageClassification, rows: FitRows, trained: TaskBundle
    ) -> Review | None:
        targets = task.objective.targets
        if not rows.validation_count or targets.kind != CLASSIFICATION:
            return None
        backbone, _ = task.after_training(trained)
        guesses = ImageGuesses(
            backbone=backbone,
            readout=task.readout,
            threads=task.threads,
            reduces=task.reduces,
            targets=targets,
        )
        caption = F.col(ID) if ID in rows.schema.names else F.lit("")
        draw = partial(_thumbnails, shape=backbone.preprocessing.spec().record_shape)
        images = (F.col(IMAGE), draw)
        return review_classifier(self, guesses, rows.validation_frame, caption, images)


def _thumbnails(images: pa.Array, shape: Shape) -> list[str]:
    records = image_records(images, shape)
    values = [records.value(0, index) for index in range(records.count)]
    return [thumbnail(each.data if isinstance(each, Encoded) else each) for each in values]
