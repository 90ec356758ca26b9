"""The tasks behind ImageClassifier, its model, and ImageFeaturizer."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkdl.data.images.batches import DecodePool
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.images.transform import transform_images
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.inference import OwnsForward
from sparkdl.engine.seeds import seeded
from sparkdl.engine.task import BuiltInTask
from sparkdl.errors import SparkdlError
from sparkdl.gang.cores import usable_cores
from sparkdl.models import lora
from sparkdl.models.lora import Adapter
from sparkdl.models.targets.labels import CLASSIFICATION, LABEL, Targets
from sparkdl.models.targets.objective import Objective, guesses
from sparkdl.models.vision.backbone import Backbone, Readout
from sparkdl.models.vision.batches import IMAGE, image_batch
from sparkdl.models.vision.hub_backbone import HubBackbone
from sparkdl.models.vision.module_backbone import stored_statistics
from sparkdl.models.vision.transformed_batches import transformed_batch

#: The name of the column that `ImageOutputs` predicts.
VALUES = "values"
#: A GPU gets at least so many decoding threads, since Spark gives a task one core by default.
_THREADS_BESIDE_A_DEVICE = 4

#: A task's threads end with it. They are not part of it, since it is pickled and copied.
_decode_pools: "WeakKeyDictionary[BuiltInTask, DecodePool]" = WeakKeyDictionary()


@dataclass(eq=False, kw_only=True)
class _ImageTask(BuiltInTask):
    backbone: Backbone
    readout: Readout
    #: The threads that decode images. None is as many as torch has.
    threads: int | None = None
    #: The Param reducedDecoding.
    reduces: bool = False

    def __post_init__(self) -> None:
        if self.reduces:
            self.backbone.require_known_size()
        self._spec = self.backbone.preprocessing.spec(reduces=self.reduces)

    def title(self, model: Any) -> str:
        return self.backbone.title(model)

    @property
    def uses_global_generators(self) -> bool:
        return bool(self.backbone.transform and self.backbone.transform.is_users)

    def _image_batch(
        self, rows: pa.RecordBatch, spec: ImageSpec, training: bool, seed: int
    ) -> dict[str, Tensor]:
        images = rows.column(IMAGE)
        pool = self._pool()
        if self.backbone.transform is None:
            return image_batch(images, spec, seed, pool)
        batch = transformed_batch(
            images, self.backbone, spec, training=training, seed=seed, pool=pool
        )
        return {IMAGE: batch}

    def _model_input(self, batch: Mapping[str, Tensor]) -> Tensor:
        if self.backbone.transform:
            # The model may overwrite its input, and a batch may be run twice.
            return batch[IMAGE].clone()
        # Random crops have the size of central ones, so one spec transforms both.
        return transform_images(self._spec, batch)

    def _pool(self, least_threads: int = 1) -> DecodePool:
        if self not in _decode_pools:
            threads = self.threads or max(torch.get_num_threads(), least_threads)
            # Threads would draw from the global generators in any order.
            _decode_pools[self] = DecodePool(1 if self.uses_global_generators else threads)
        return _decode_pools[self]

    def _fingerprint_parts(self) -> object:
        """No result depends on the threads, so a fit may go on with others."""
        return vars(replace(self, threads=None))


@dataclass(eq=False, kw_only=True)
class ImageOutputs(_ImageTask, OwnsForward):
    """Gives a layer's output for each image: a classifier's scores, or features."""

    @property
    def has_hub_model(self) -> bool:
        return isinstance(self.backbone, HubBackbone)

    def model(self) -> nn.Module:
        return self.backbone.build(self.readout.batch_size)

    def prepare_for(self, accelerator: Accelerator) -> None:
        if accelerator.is_asynchronous:
            self._pool(least_threads=min(_THREADS_BESIDE_A_DEVICE, usable_cores()))

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        return self._image_batch(rows, self._spec, training=False, seed=seed)

    def predict(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images = self._model_input(batch)
        return {VALUES: self.readout.rows(partial(self.backbone.run_final, model), images)}


@dataclass(eq=False, kw_only=True)
class ImageGuesses(ImageOutputs):
    """Gives each labelled image's class, the classifier's guess, and how sure that is."""

    targets: Targets

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        labels = self.targets.encode(rows.column(LABEL))
        return super().make_batch(rows, training, seed) | {LABEL: labels}

    def predict(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return guesses(super().predict(model, batch)[VALUES], batch[LABEL])


@dataclass(eq=False, kw_only=True)
class ImageClassification(_ImageTask):
    """Trains a classifier or a regressor."""

    objective: Objective
    augmentation: str = "none"
    #: With one, only it learns. The backbone is then a ModuleBackbone.
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._training_spec = self.backbone.preprocessing.spec(self.augmentation, self.reduces)
        targets = self.objective.targets
        # A prototxt's Torch layer is not resized, and only a softmax can leave scores unused.
        if targets.kind != CLASSIFICATION and self.readout.width != targets.count:
            raise SparkdlError(
                f"the model gives {self.readout.width:,} values for an image, but the labels have "
                f"{targets.count:,}. Let its last layer give that many."
            )

    def set_rank(self, rank: int, size: int) -> None:
        self.backbone.set_rank(rank, size)

    def model(self) -> nn.Module:
        module = self.backbone.build_for_training(self.readout.batch_size)
        return self.adapter.attach(module) if self.adapter else module

    def fixed_weights(self, model: Any) -> Collection[str]:
        return lora.fixed_weights(model) if self.adapter else ()

    def after_training(self, fitted: TaskBundle) -> tuple[Backbone, Adapter | None]:
        """The backbone with a fit's weights, into which the trained adapter is merged."""
        if self.adapter is None:
            return self.backbone.with_weights_of(fitted.build()), None
        assert fitted.weights is not None
        with seeded(fitted.seed):
            base = self.backbone.build(self.readout.batch_size)
            adapter, merged = self.adapter.after_training(base, fitted.weights)
        return self.backbone.with_weights_of(merged), adapter

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Tensor]:
        labels = self.objective.label_batch(rows, training)
        spec = self._training_spec if training else self._spec
        return self._image_batch(rows, spec, training, seed) | labels

    def loss(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = self._model_input(batch)
        # Skipping or a tiny shard may leave one image, which gives a batch norm no statistics.
        is_left_over = len(images) == 1 and self.readout.batch_size > 1
        with stored_statistics(model) if is_left_over else nullcontext():
            scores = self.readout.rows(partial(self.backbone.run, model), images)
        return self.objective.loss(scores, batch)

    def metrics(self) -> Mapping[str, Any]:
        return self.objective.metrics()

    def evaluate(self, model: Any, batch: Any, metrics: Mapping[str, Any]) -> None:
        self.objective.evaluate(batch, metrics)

    def freeze(self, model: Any, patterns: Sequence[str]) -> list[nn.Module]:
        frozen = self.backbone.freeze(model, patterns)
        return frozen + _norms_with_fixed_statistics(model) if self.adapter else frozen

    def parameter_groups(self, model: Any, rate: float, decay: float) -> list[dict[str, Any]]:
        return self.backbone.parameter_groups(model, rate, decay)


def _norms_with_fixed_statistics(adapted: nn.Module) -> list[nn.Module]:
    """These must use their statistics and not update them, since those are never saved."""
    fixed = lora.fixed_weights(adapted)
    return [part for name, part in adapted.named_modules() if f"{name}.running_mean" in fixed]
