"""What the layers that compare scores with class labels share."""

import math

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.layers.base import Layer, canonical_axis, is_tracing, require


class Classifier(Layer):
    """Takes scores, with the classes along `axis`, and one label for each prediction."""

    bottom_count = (2, 2)
    axis = 1
    ignored: int | None = None

    def layout(self, scores: Shape) -> tuple[int, int, int]:
        """The scores as outer x classes x inner."""
        axis = canonical_axis(self.axis, scores)
        return math.prod(scores[:axis]), scores[axis], math.prod(scores[axis + 1 :])

    def check_shapes(self, scores: Shape, labels: Shape) -> int:
        """Returns the number of classes."""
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
        """Scores (outer x classes x inner), and targets and their validity (outer x 1 x inner).

        An ignored label's target is 0. Validity is None where no label is ignored.
        """
        outer, classes, inner = self.layout(scores.shape)
        targets, valid = labels.detach().reshape(outer, 1, inner).long(), None
        if self.ignored is not None:
            valid = targets != self.ignored
            targets = targets * valid
        check_indices(targets, classes, "label", "classes")
        return scores.reshape(outer, classes, inner), targets, valid


def warn_of_spare_labels(layer: Layer, labels: Shape, used: int) -> None:
    """For the losses in which Caffe reads the labels that it needs, and passes over the rest."""
    if math.prod(labels) > used:
        warn_once(
            f'layer "{layer.proto.name}" reads only the first {used:,} of its '
            f"{format_shape(labels)} labels, here as in Caffe."
        )


def check_indices(indices: Tensor, count: int, what: str, things: str) -> None:
    """On a GPU this would stall every step, so there the data path checks labels, on the host."""
    if indices.device.type == "cpu" and not is_tracing() and indices.numel():
        for value in map(int, torch.aminmax(indices)):
            if not 0 <= value < count:
                raise SparkdlError(
                    f"it got the {what} {value}, but has {count} {things}: 0 to {count - 1}."
                )
