"""Losses that compare two tensors, with no class labels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.labels import warn_of_extra_labels
from sparkdl.models.caffe.layers.losses import Normalizer
from sparkdl.models.caffe.layers.operations import with_value


class Distance(Layer):
    """A loss whose first two bottoms have the same batch size and equally many values."""

    bottom_count = (2, 2)
    is_loss = True

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        first, second, *_ = bottoms
        require(
            first and first[:1] == second[:1] and math.prod(first) == math.prod(second),
            f"its bottoms are {format_shape(first)} and {format_shape(second)}, but they must have "
            "the same batch size, and equally many values.",
        )
        return [()]


@layer_type("EuclideanLoss")
class EuclideanLoss(Distance):
    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        difference = x - target.reshape(x.shape)
        return difference.square().sum() / (2 * max(1, len(x)))


@layer_type("SigmoidCrossEntropyLoss", reads="loss_param")
class SigmoidCrossEntropyLoss(Distance):
    def setup(self) -> None:
        self.normalizer = Normalizer(self.proto.loss_param, pb.LossParameter.BATCH_SIZE)

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor] | None:
        return self.normalizer.mean_weights(bottoms[1])

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        target = target.detach().reshape(x.shape)
        losses = F.binary_cross_entropy_with_logits(x, target, reduction="none")
        ignored = self.normalizer.ignored
        valid = None if ignored is None else target.long() != ignored
        return self.normalizer.reduce(losses, valid)


@layer_type("ContrastiveLoss", reads="contrastive_loss_param")
class ContrastiveLoss(Distance):
    bottom_count = (3, 3)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        first, _, similar = bottoms
        pairs = math.prod(first[:1])
        has_extra_labels = math.prod(similar) > pairs and math.prod(similar[1:]) == 1
        require(
            math.prod(first[2:]) == 1 and (math.prod(similar) == pairs or has_extra_labels),
            f"its bottoms are {', '.join(map(format_shape, bottoms))}, but it needs two vectors "
            "and one label for each pair.",
        )
        warn_of_extra_labels(self, similar, pairs)
        return super().top_shapes(*bottoms)

    def forward(self, first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
        param = self.proto.contrastive_loss_param
        similar = labels.flatten()[: len(first)].long() != 0
        difference = first - second.reshape(first.shape)
        squared = difference.unsqueeze(-1).flatten(1).square().sum(1)
        if param.legacy_version:
            dissimilar_loss = (param.margin - squared).relu()
        else:
            distance = squared.detach().sqrt()
            shortfall = (param.margin - distance).relu()
            # Caffe's 1e-4 keeps the gradient finite where the two vectors are the same.
            dissimilar_loss = with_value(
                -squared * shortfall / (distance + 1e-4), shortfall.square()
            )
        return torch.where(similar, squared, dissimilar_loss).sum() / (2 * max(1, len(first)))


@layer_type("SmoothL1Loss", reads="smooth_l1_loss_param", from_fork=True)
class SmoothL1Loss(Distance):
    """Fast R-CNN's loss. A third bottom weights the differences, and a fourth their losses."""

    bottom_count = (2, 4)

    def setup(self) -> None:
        self.sigma = self.proto.smooth_l1_loss_param.sigma
        require(self.sigma > 0, f"sigma is {self.sigma:g}. It must be above 0.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        for weights in bottoms[2:]:
            super().top_shapes(bottoms[0], weights)
        return super().top_shapes(*bottoms)

    def forward(
        self,
        x: Tensor,
        target: Tensor,
        inside_weights: Tensor | None = None,
        outside_weights: Tensor | None = None,
    ) -> Tensor:
        difference = x - target.reshape(x.shape)
        if inside_weights is not None:
            difference = difference * inside_weights.detach().reshape(x.shape)
        zeros = torch.zeros_like(difference)
        losses = F.smooth_l1_loss(difference, zeros, reduction="none", beta=self.sigma**-2)
        if outside_weights is not None:
            losses = losses * outside_weights.detach().reshape(x.shape)
        return losses.sum() / max(1, len(x))
