"""What the image tasks need from a model, whichever kind it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.arrays import Shape
from sparkdl.errors import SettingError, SparkdlError, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.transforms import ImageTransform


@dataclass(frozen=True, eq=False, kw_only=True)
class Backbone(ABC):
    """An architecture with its weights and its preprocessing. It never changes.

    A `layer` names a submodule or a blob, and None is the model's own output.
    """

    preprocessing: Preprocessing
    #: If there is one, it prepares the images, and `preprocessing` tells their shape. Beside a
    #: processor, `preprocessing` also prepares the pixels that make no PIL image.
    transform: ImageTransform | None = None

    def __deepcopy__(self, memo: object) -> "Backbone":
        return self

    def require_known_size(self) -> None:
        """reducedDecoding must know what size an image is resized to."""
        if self.transform:
            raise SettingError(
                f"reducedDecoding needs the size that images are resized to, but "
                f"{self.transform.title} prepares them, and may use every pixel. Unset "
                "reducedDecoding."
            )
        if not (self.preprocessing.size or self.preprocessing.shorter_side):
            raise SettingError(
                "reducedDecoding needs the size that images are resized to, but this net only "
                "crops them. Give imageSize, or unset reducedDecoding."
            )

    @abstractmethod
    def build(self, batch_size: int) -> nn.Module:
        """A new module with the weights. Only a Caffe net's shapes depend on `batch_size`."""

    def set_rank(self, rank: int, size: int) -> None:  # noqa: B027
        """Tell the model's code which trainer this process is, if it has a way to ask."""

    def build_for_training(self, batch_size: int) -> nn.Module:
        return self.build(batch_size)

    def with_targets(self, targets: Targets) -> "Backbone":
        """The same model, told what its scores stand for if it has a place for that."""
        return self

    @abstractmethod
    def with_weights_of(self, module: Any) -> "Backbone":
        """The same model after training. `module` is one that it has built."""

    @abstractmethod
    def run(self, module: Any, images: Tensor, layer: str | None) -> Tensor:
        """The layer's output for N x C x H x W images, which it may overwrite."""

    @abstractmethod
    def run_final(self, module: Any, images: Tensor, layer: str | None) -> Tensor:
        """The same but faster, for a module whose weights, mode and device no longer change."""

    @abstractmethod
    def readout(self, layer: str | None, batch_size: int) -> "Readout":
        """Check that the layer exists and can be run, and find the shape of its output."""

    @abstractmethod
    def freeze(self, module: Any, patterns: Sequence[str]) -> list[nn.Module]:
        """Apply frozenLayers. A wildcard spares the head."""

    def parameter_groups(self, module: Any, rate: float, decay: float) -> list[dict[str, Any]]:
        return [{"params": [each for each in module.parameters() if each.requires_grad]}]

    def title(self, module: Any) -> str:
        return type(module).__name__


@dataclass(frozen=True, kw_only=True)
class Readout:
    """How one layer's output becomes a row of values for each image."""

    layer: str | None
    batch_size: int
    #: The values for each image.
    width: int
    #: The axis along which the images lie. With None, each image gets the whole output.
    batch_axis: int | None
    #: Whether the model takes batches of `batch_size` only, as one with a written shape does.
    needs_full_batches: bool = False

    def __post_init__(self) -> None:
        if self.batch_axis is None:
            warn_once(
                f"{_subject(self.layer)} gives one output for a whole batch, so all the images of "
                "a batch get the same values. Choose a layer with an entry for each image."
            )

    @staticmethod
    def compare(layer: str | None, batch_size: int, shapes: dict[int, Shape]) -> "Readout":
        """`shapes` has the output's shape for each of two numbers of images."""
        (count, shape), (other_count, other_shape) = shapes.items()
        pairs = list(zip(shape, other_shape, strict=False))
        changed = [axis for axis, (size, other_size) in enumerate(pairs) if size != other_size]
        follows_batch = [pairs[axis] for axis in changed] in ([], [(count, other_count)])
        if len(shape) != len(other_shape) or not follows_batch:
            raise _inseparable(layer, shape, count)
        if not changed:
            return Readout(
                layer=layer, batch_size=batch_size, width=math.prod(shape), batch_axis=None
            )
        width = math.prod(shape) // count
        return Readout(layer=layer, batch_size=batch_size, width=width, batch_axis=changed[0])

    @staticmethod
    def of_full_batches(layer: str | None, batch_size: int, shape: Shape) -> "Readout":
        """For a model that takes one size of batch, for which its output has `shape`."""
        has_rows = shape[:1] == (batch_size,)
        return Readout(
            layer=layer,
            batch_size=batch_size,
            width=math.prod(shape[1:] if has_rows else shape),
            batch_axis=0 if has_rows else None,
            needs_full_batches=True,
        )

    def rows(self, run: Callable[[Tensor, str | None], Tensor], images: Tensor) -> Tensor:
        """N x `width` float32. `run` takes the images and the layer."""
        count = len(images)
        if self.needs_full_batches and count > self.batch_size:
            return torch.cat([self.rows(run, part) for part in images.split(self.batch_size)])
        if self.needs_full_batches and count < self.batch_size:
            images = images[torch.arange(self.batch_size, device=images.device) % count]
        output = run(images, self.layer).float()
        if self.batch_axis is None:
            return output.reshape(1, self.width).expand(count, -1)
        if output.numel() != len(images) * self.width:
            raise _inseparable(self.layer, tuple(output.shape), len(images))
        # With one image, a model that squeezes its output has lost that axis.
        if len(images) > 1:
            output = output.movedim(self.batch_axis, 0)
        return output.reshape(len(images), self.width)[:count]


def _subject(layer: str | None) -> str:
    return f'the layer "{layer}"' if layer else "the model"


def _inseparable(layer: str | None, shape: Shape, count: int) -> SparkdlError:
    return SparkdlError(
        f"{_subject(layer)} gives {format_shape(shape)} for {count} images, so its values cannot "
        "be told apart by image. Choose a layer with the same number of values for each image."
    )
