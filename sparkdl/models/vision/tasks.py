"""The tasks behind ImageClassifier, its model, and ImageFeaturizer."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparkdl.data.images.batches import DecodePool
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.images.transform import transform_images
from sparkdl.data.labels import Classes
from sparkdl.engine.task import BuiltInTask
from sparkdl.models.vision.backbone import Backbone, Readout
from sparkdl.models.vision.batches import IMAGE, LABEL, image_batch, label_batch
from sparkdl.models.vision.module_backbone import stored_statistics

#: The name of the column that `ImageOutputs` predicts.
VALUES = "values"

#: A task's threads end with it. They are not part of it, since it is pickled and copied.
_decode_pools: "WeakKeyDictionary[BuiltInTask, DecodePool]" = WeakKeyDictionary()


@dataclass(eq=False, kw_only=True)
class _ImageTask(BuiltInTask):
    backbone: Backbone
    readout: Readout
    #: The threads that decode images. None is as many as torch has.
    threads: int | None = None

    def __post_init__(self) -> None:
        self._spec = self.backbone.preprocessing.spec()

    def title(self, model: Any) -> str:
        return self.backbone.title(model)

    def _images(self, rows: pa.RecordBatch, spec: ImageSpec, seed: int) -> dict[str, Tensor]:
        if self not in _decode_pools:
            _decode_pools[self] = DecodePool(self.threads or torch.get_num_threads())
        return image_batch(rows.column(IMAGE), spec, seed, _decode_pools[self])

    def _fingerprint_parts(self) -> object:
        """No result depends on the threads, so a fit may go on with others."""
        return vars(replace(self, threads=None))


@dataclass(eq=False, kw_only=True)
class ImageOutputs(_ImageTask):
    """Gives a layer's output for each image: a classifier's scores, or features."""

    def model(self) -> nn.Module:
        return self.backbone.build(self.readout.batch_size)

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        return self._images(rows, self._spec, seed)

    def predict(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images = transform_images(self._spec, batch)
        return {VALUES: self.readout.rows(partial(self.backbone.run_final, model), images)}


@dataclass(eq=False, kw_only=True)
class ImageGuesses(ImageOutputs):
    """Gives each labelled image's class, the classifier's guess, and how sure that is."""

    #: The name of each class, if the labels are text.
    classes: Classes

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        labels = label_batch(rows.column(LABEL), self.classes)
        return super().make_batch(rows, training, seed) | {LABEL: labels}

    def predict(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scores = super().predict(model, batch)[VALUES]
        return {
            "actual": batch[LABEL],
            "guess": scores.argmax(1),
            "confidence": scores.softmax(1).amax(1),
        }


@dataclass(eq=False, kw_only=True)
class ImageClassification(_ImageTask):
    """Trains a classifier with cross-entropy."""

    #: The name of each class, if the labels are text.
    classes: Classes
    label_smoothing: float = 0.0
    augmentation: str = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._training_spec = self.backbone.preprocessing.spec(self.augmentation)

    def set_rank(self, rank: int, size: int) -> None:
        self.backbone.set_rank(rank, size)

    def model(self) -> nn.Module:
        return self.backbone.build_for_training(self.readout.batch_size)

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        labels = label_batch(rows.column(LABEL), self.classes)
        spec = self._training_spec if training else self._spec
        return self._images(rows, spec, seed) | {LABEL: labels}

    def loss(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Random crops have the size of central ones, so one spec transforms both.
        images = transform_images(self._spec, batch)
        # Skipping or a tiny shard may leave one image, which gives a batch norm no statistics.
        is_left_over = len(images) == 1 and self.readout.batch_size > 1
        with stored_statistics(model) if is_left_over else nullcontext():
            scores = self.readout.rows(partial(self.backbone.run, model), images)
        labels = batch[LABEL]
        return {
            "loss": F.cross_entropy(scores, labels, label_smoothing=self.label_smoothing),
            "accuracy": (scores.argmax(1) == labels).float().mean(),
        }

    def freeze(self, model: Any, patterns: Sequence[str]) -> list[nn.Module]:
        return self.backbone.freeze(model, patterns)

    def parameter_groups(self, model: Any, rate: float, decay: float) -> list[dict[str, Any]]:
        return self.backbone.parameter_groups(model, rate, decay)
