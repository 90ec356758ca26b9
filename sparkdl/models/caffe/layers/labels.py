"""The base class and the checks of the layers that compare scores with class labels."""

import math

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.layers.base import Layer
from sparkdl.models.caffe.layers.checks import canonical_axis, require
from sparkdl.models.caffe.layers.operations import is_tracing


class Classifier(Layer):
    """Takes scores, with the classes along `axis`, and one label for each prediction."""

    bottom_count = (2, 2)
    axis = 1
    ignored: int | None = None

    def layout(self, scores: Shape) -> tuple[int, int, int]:
        """Returns the sizes of the scores as outer x classes x inner."""
        axis = canonical_axis(self.axis, scores)
        return math.prod(scores[:axis]), scores[axis], math.prod(scores[axis + 1 :])

    def check_shapes(self, scores: Shape, labels: Shape) -> int:
        """Checks that there is one label for each prediction, and returns the number of classes."""
        outer, classes, inner = self.layout(scores)
        require(
            math.prod(labels) == outer * inner,
            f"its scores are {format_shape(scores)}, which needs {outer * inner:,} labels, but "
            f"its labels are {format_shape(labels)}. Check the order of the bottoms, and axis.",
        )
        return classes

    def label_range(self, *bottoms: Shape) -> LabelRange:
        return LabelRange(self.layout(bottoms[0])[1], self.ignored)

    def arrange(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the scores, the labels as int64 targets, and which of the targets are valid.

        The scores are outer x classes x inner, and the other two are outer x 1 x inner. An ignored
        label's target is 0. The third value is None if the layer has no ignore_label.
        """
        outer, classes, inner = self.layout(scores.shape)
        targets = labels.detach().reshape(outer, 1, inner).long()
        valid = None
        if self.ignored is not None:
            valid = targets != self.ignored
            targets = targets * valid
        check_indices(targets, classes, "label", "classes")
        return scores.reshape(outer, classes, inner), targets, valid


def warn_of_extra_labels(layer: Layer, labels: Shape, used: int) -> None:
    """Warns for a loss in which Caffe reads the labels that it needs and ignores the rest."""
    if math.prod(labels) > used:
        warn_once(
            f'layer "{layer.proto.name}" reads only the first {used:,} of its '
            f"{format_shape(labels)} labels, here as in Caffe."
        )


def check_indices(indices: Tensor, count: int, what: str, things: str) -> None:
    """Refuses an index outside 0 to `count` - 1. `what` and `things` are the error's nouns.

    It checks only on the CPU. On a GPU it would stall every step, so there the loader checks the
    labels before it uploads them.
    """
    if indices.device.type == "cpu" and not is_tracing() and indices.numel():
        for value in map(int, torch.aminmax(indices)):
            if not 0 <= value < count:
                raise SparkdlError(
                    f"it got the {what} {value}, but has {count} {things}: 0 to {count - 1}."
                )
