"""What a stage's Params ask of an image model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    #: A module, a function that makes one, the path of a prototxt, "hf:NAME" or "timm:NAME".
    model: Any
    #: The .caffemodel of a prototxt.
    weights: str | None = None
    #: The height and the width that the model is given.
    size: tuple[int, int] | None = None
    #: These replace the model's own. They are for pixels from 0 to 1, in RGB order.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    #: The Param imageTransform: a function of a Pillow image, or a pair of them.
    transform: Any = None
    #: How many scores it must give. None asks for features.
    classes: int | None = None
    #: frozenLayers, by which a Caffe net's BatchNorm layers are told to keep their statistics.
    frozen: Sequence[str] = ()
    batch_size: int = 1
    #: The seed of fresh weights.
    seed: int = 0
