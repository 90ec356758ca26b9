"""The two layers that forks of Caffe call BN: PSPNet's and SegNet's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, layer_type
from sparkdl.models.caffe.layers.checks import given_fields, require, require_channels
from sparkdl.models.caffe.layers.normalization import batch_norm
from sparkdl.models.caffe.layers.operations import along_channels
from sparkdl.models.caffe.layers.precision import at_least_float32

_SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
_SEGNET_EPS = 1e-9


@layer_type("BN", reads="bn_param", from_fork=True)
class BN(Layer):
    """Normalizes each channel, and then scales and shifts it.

    PSPNet's has four tensors: the scale, the shift, and moving averages of the mean and of the
    variance. SegNet's has only the first two. It normalizes by the batch in both phases, unless its
    mode is INFERENCE, for which the statistics have been folded into the scale and the shift. Its
    further tops are the batch's mean and variance.
    """

    blobs_are_vectors = True
    blob_count_hint = "its bn_param, whose fields choose between PSPNet's BN and SegNet's"
    top_can_be_overwritten = True

    def setup(self) -> None:
        self.param = self.proto.bn_param
        given = given_fields(self.param)
        self.keeps_averages = given.isdisjoint(_SEGNET_FIELDS)
        require(
            self.keeps_averages or given <= _SEGNET_FIELDS,
            f"its bn_param has SegNet's {min(given & _SEGNET_FIELDS, default='')} and PSPNet's "
            f"{min(given - _SEGNET_FIELDS, default='')}, but those are two different layers. Keep "
            "the fields of one.",
        )
        if not given:
            self.warn(
                "it has no bn_param, and is taken for PSPNet's BN. For SegNet's, give bn_mode."
            )
        self.blob_count = 4 if self.keeps_averages else 2
        self.has_effects = self.keeps_averages
        if not self.keeps_averages and self.uses_batch:
            self.top_count = (1, 3)

    @property
    def uses_batch(self) -> bool:
        """Whether it normalizes by the batch's statistics."""
        if self.keeps_averages:
            return self.in_training and not self.param.frozen
        return self.param.bn_mode == self.param.LEARN

    def statistics(self) -> list[Tensor]:
        return self.stored_blobs[2:] if self.uses_batch else []

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape = bottoms[0]
        require_channels(shape)
        statistic = (1, shape[1], 1, 1)
        return [shape, statistic, statistic][: len(self.proto.top)]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return self.blob_specs_from([bottoms[0][1:2]])

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        param = self.param
        shape = (1, math.prod(stored[0]), 1, 1)
        if not self.keeps_averages:
            return [BlobSpec(shape, param.scale_filler), BlobSpec(shape, param.shift_filler)]
        return [
            BlobSpec(shape, param.slope_filler, learned=not param.frozen),
            BlobSpec(shape, param.bias_filler, learned=not param.frozen),
            BlobSpec(shape, learned=False),
            BlobSpec(shape, learned=False, initial=torch.ones(shape)),
        ]

    def factor_and_offset(self) -> tuple[Tensor, Tensor]:
        """Unless it uses the batch, it gives factor * x + offset, with both for each channel."""
        scale, shift, *averages = (blob.flatten() for blob in self.blobs)
        if not averages:
            return scale, shift
        mean, variance = (average.detach() for average in averages)
        factor = scale * (variance + self.param.eps).rsqrt()
        return factor, shift - mean * factor

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        if not self.uses_batch:
            factor, offset = self.factor_and_offset()
            y = torch.addcmul(along_channels(offset, x), x, along_channels(factor, x))
            return [y.to(x.dtype)]
        scale, shift = (blob.flatten() for blob in self.blobs[:2])
        eps = self.param.eps if self.keeps_averages else _SEGNET_EPS
        y = batch_norm(x, scale, shift, mean=None, variance=None, training=True, eps=eps)
        if not self.keeps_averages and len(self.proto.top) == 1:
            return [y]
        moments = _moments(x)
        if self.keeps_averages and x.numel():
            for average, moment in zip(self.blobs[2:], moments, strict=True):
                average.lerp_(moment, 1 - self.param.momentum)
        return [y, *moments][: len(self.proto.top)]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, as 1 x channels x 1 x 1."""
    axes = [0, *range(2, x.dim())]
    variance, mean = torch.var_mean(at_least_float32(x.detach()), axes, correction=0)
    return mean.view(1, -1, 1, 1), variance.view(1, -1, 1, 1)
