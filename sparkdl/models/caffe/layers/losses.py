"""Losses over class labels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import parse_blob_file
from sparkdl.models.caffe.layers.base import FLT_MIN, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.labels import Classifier, warn_of_extra_labels
from sparkdl.models.caffe.layers.operations import with_value

#: The least probability of which the two older log losses take a logarithm.
_LEAST_PROBABILITY = 1e-20


class Normalizer:
    """Divides a summed loss as `loss_param` asks."""

    def __init__(self, param: pb.LossParameter, default: int = pb.LossParameter.VALID) -> None:
        self.ignored = param.ignore_label if param.HasField("ignore_label") else None
        self.mode = default
        if param.HasField("normalization"):
            self.mode = param.normalization
        elif param.HasField("normalize"):
            self.mode = param.VALID if param.normalize else param.BATCH_SIZE

    def reduce(self, losses: Tensor, valid: Tensor | None) -> Tensor:
        """Sums the valid losses, and divides the sum.

        `losses` has one value for each prediction, and the batch as its first axis. `valid` has the
        same shape, or is None if all are valid.
        """
        total = losses.sum() if valid is None else losses.masked_fill(~valid, 0).sum()
        if self.mode == pb.LossParameter.NONE:
            return total
        if self.mode == pb.LossParameter.BATCH_SIZE:
            return total / max(1, len(losses))
        if self.mode == pb.LossParameter.VALID and valid is not None:
            return total / valid.sum().clamp(min=1)
        return total / max(1, losses.numel())

    def mean_weights(self, labels: Tensor) -> Sequence[Tensor] | None:
        if self.mode != pb.LossParameter.VALID or self.ignored is None:
            return None
        return [(labels.long() != self.ignored).sum()]


@layer_type("SoftmaxWithLoss", reads="loss_param softmax_param")
class SoftmaxWithLoss(Classifier):
    top_count = (1, 2)
    is_loss = True

    def setup(self) -> None:
        self.normalizer = Normalizer(self.proto.loss_param)
        self.axis = self.proto.softmax_param.axis
        self.ignored = self.normalizer.ignored

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        self.check_shapes(*bottoms[:2])
        # A second top holds the probabilities.
        return [(), bottoms[0]] if len(self.proto.top) == 2 else [()]

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor] | None:
        return self.normalizer.mean_weights(bottoms[1])

    def forward(self, x: Tensor, labels: Tensor) -> list[Tensor]:
        scores, targets, valid = self.arrange(x, labels)
        log_probabilities = scores.log_softmax(1)
        losses = -log_probabilities.gather(1, targets)
        # Caffe clamps the probability at FLT_MIN for the loss, but not for its gradient.
        losses = with_value(losses, losses.detach().clamp(max=-math.log(FLT_MIN)))
        smoothing = self.proto.loss_param.label_smoothing
        if smoothing:
            losses = torch.lerp(losses, -log_probabilities.mean(1, keepdim=True), smoothing)
        return self.tops(x, losses, valid)

    def tops(self, x: Tensor, losses: Tensor, valid: Tensor | None) -> list[Tensor]:
        loss = self.normalizer.reduce(losses, valid)
        return [loss, x.detach().softmax(self.axis)] if len(self.proto.top) == 2 else [loss]


@layer_type("InfogainLoss", reads="infogain_loss_param loss_param")
class InfogainLoss(SoftmaxWithLoss):
    """A softmax loss weighted by a matrix of true class x predicted class.

    The matrix is the third bottom, or else the file that `source` names.
    """

    bottom_count = (2, 3)
    matrix: Tensor

    def setup(self) -> None:
        super().setup()
        param = self.proto.infogain_loss_param
        self.axis = param.axis
        if len(self.proto.bottom) == 2:
            require(param.source, "it needs its matrix, as a source or as a third bottom.")
            values = parse_blob_file(self.files.contents[param.source], param.source)
            self.register_buffer("matrix", torch.from_numpy(values), persistent=False)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        classes = self.layout(bottoms[0])[1]
        matrix = bottoms[2] if len(bottoms) == 3 else self.matrix.shape
        require(
            math.prod(matrix) == classes**2,
            f"its matrix is {format_shape(matrix)}, but its scores have {classes} classes.",
        )
        return super().top_shapes(*bottoms)

    def forward(self, x: Tensor, labels: Tensor, *matrix: Tensor) -> list[Tensor]:
        scores, targets, valid = self.arrange(x, labels)
        gains = matrix[0].detach() if matrix else self.matrix
        gains = gains.reshape(scores.shape[1], -1)
        log_probabilities = scores.log_softmax(1)
        clamped = log_probabilities.detach().clamp(min=math.log(_LEAST_PROBABILITY))
        log_probabilities = with_value(log_probabilities, clamped)
        # Each label's row of the matrix is laid out like the scores: outer x classes x inner.
        label_gains = gains[targets[:, 0]].movedim(2, 1)
        losses = -(label_gains * log_probabilities).sum(1, keepdim=True)
        return self.tops(x, losses, valid)


class FlatClassifierLoss(Classifier):
    """A loss that flattens all axes after the first into one axis of classes."""

    is_loss = True

    def layout(self, scores: Shape) -> tuple[int, int, int]:
        return math.prod(scores[:1]), math.prod(scores[1:]), 1

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        self.check_shapes(*bottoms)
        return [()]


@layer_type("HingeLoss", reads="hinge_loss_param")
class HingeLoss(FlatClassifierLoss):
    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        scores, labels = bottoms
        if scores and labels[:1] == scores[:1] and math.prod(labels) > scores[0]:
            warn_of_extra_labels(self, labels, scores[0])
            return [()]
        return super().top_shapes(*bottoms)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        if x.dim() and labels.shape[:1] == x.shape[:1]:
            labels = labels.flatten()[: len(x)]
        scores, targets, _ = self.arrange(x, labels)
        # The score of the true class is negated, so that one formula serves all classes.
        signed = scores.scatter(1, targets, -scores.gather(1, targets))
        margins = (1 + signed).relu()
        if self.proto.hinge_loss_param.norm == pb.HingeLossParameter.L2:
            margins = margins.square()
        return margins.sum() / max(1, len(scores))


@layer_type("MultinomialLogisticLoss")
class MultinomialLogisticLoss(FlatClassifierLoss):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        probabilities, targets, _ = self.arrange(x, labels)
        label_probability = probabilities.gather(1, targets)
        clamped = label_probability.detach().clamp(min=_LEAST_PROBABILITY)
        label_probability = with_value(label_probability, clamped)
        return -label_probability.log().sum() / max(1, len(label_probability))
