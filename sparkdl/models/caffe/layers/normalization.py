"""Layers that rescale each value by its neighbours."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, filler_or, layer_type
from sparkdl.models.caffe.layers.checks import (
    as_four_axes,
    canonical_axis,
    require,
    require_channels,
    require_images,
)
from sparkdl.models.caffe.layers.operations import along_channels, is_tracing, with_value
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("LRN", reads="lrn_param")
class LRN(Layer):
    def setup(self) -> None:
        self.param = self.proto.lrn_param
        require(self.param.local_size % 2, f"local_size is {self.param.local_size}. Make it odd.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_images(bottoms[0])
        return bottoms

    def forward(self, x: Tensor) -> Tensor:
        param = self.param
        size = param.local_size
        if param.norm_region == param.WITHIN_CHANNEL:
            # Caffe does not use k in this mode.
            squares = F.pad(x * x, (size // 2,) * 4)
            scale = 1 + param.alpha * F.avg_pool2d(squares, size, 1)
            return x * _inverse_power(scale, param.beta)
        # A product with a banded matrix is far faster than a window slid over the channels.
        channels = torch.arange(x.shape[1], device=x.device)
        is_neighbour = (channels[:, None] - channels).abs() <= size // 2
        band = is_neighbour.to(x.dtype) * (param.alpha / size)
        if is_tracing():
            sums = ((x * x).movedim(1, 3) @ band).movedim(3, 1)
            return x * _inverse_power(sums + param.k, param.beta)
        y: Tensor = _AcrossChannels.apply(x.movedim(1, 3), band, param.k, param.beta)  # type: ignore[no-untyped-call]
        return y.movedim(3, 1)


def _inverse_power(scale: Tensor, beta: float) -> Tensor:
    """Returns scale ** -beta. For Caffe's default of 0.75, two roots are faster than a power."""
    if beta != 0.75:
        return scale.pow(-beta)
    root = scale.rsqrt()
    return root * root.sqrt()


class _AcrossChannels(torch.autograd.Function):
    """LRN over N x H x W x C images, with `band` as a C x C matrix.

    It uses Caffe's backward formula, which takes half the passes that autograd would.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, band: Tensor, k: float, beta: float) -> Tensor:
        scale = ((x * x) @ band).add_(k)
        factor = _inverse_power(scale, beta)
        ctx.beta = beta
        ctx.save_for_backward(x, band, scale, factor)
        return x * factor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, band, scale, factor = ctx.saved_tensors
        direct = factor * gradient
        spread = (direct * x).div_(scale) @ band
        return direct.addcmul_(x, spread, value=-2 * ctx.beta), None, None, None


@layer_type("Softmax", reads="softmax_param")
class Softmax(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        # This refuses an axis that is out of range.
        canonical_axis(self.proto.softmax_param.axis, bottoms[0])
        return bottoms

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.proto.softmax_param.axis)


@layer_type("BatchNorm", reads="batch_norm_param")
class BatchNorm(Layer):
    """Normalizes each channel. It has no learned scale or bias.

    Its three tensors are a decaying sum of the batches' means, one of their variances, and the
    total weight of those sums, by which both are divided.
    """

    blob_count = 3
    top_can_be_overwritten = True
    has_effects = True

    def setup(self) -> None:
        self.param = self.proto.batch_norm_param
        # Three blocks are the old way to freeze the statistics, and Caffe zeroes them all.
        require(
            len(self.proto.param) == 3 or not any(each.lr_mult for each in self.proto.param),
            "its statistics are not learned, so remove its param blocks. For a learned scale and "
            "bias, put a Scale layer after it.",
        )

    @property
    def uses_batch(self) -> bool:
        """Whether it normalizes by the batch's statistics, and not by the stored ones."""
        if self.param.HasField("use_global_stats"):
            return not self.param.use_global_stats
        return self.in_training

    def statistics(self) -> list[Tensor]:
        return self.stored_blobs if self.uses_batch else []

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        canonical_axis(0, bottoms[0])  # This refuses a scalar.
        return self.blob_specs_from([bottoms[0][1:2]])

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        channels = math.prod(stored[0])
        return [BlobSpec((size,), learned=False) for size in (channels, channels, 1)]

    def moments(self) -> tuple[Tensor, Tensor]:
        """The stored mean and variance."""
        # torch 2.9 loads an exported program with gradients on for all its parameters.
        means, variances, weight = (blob.detach() for blob in self.blobs)
        factor = torch.where(weight == 0, 0, 1 / weight)
        return means * factor, variances * factor

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 1:
            return self.forward(x[:, None])[:, 0]
        return self.normalize(x, None, None)

    def normalize(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """Also applies the scale and the bias of a Scale layer that is fused with this one."""
        eps = self.param.eps
        if not self.uses_batch:
            mean, variance = self.moments()
            return batch_norm(x, scale, bias, mean, variance, training=False, eps=eps)
        # These become the batch's mean and its unbiased variance.
        mean, variance = (torch.zeros_like(blob) for blob in self.blobs[:2])
        if x.numel() == len(mean):
            # For the variance of one value torch would divide by zero. Caffe's is 0.
            y = batch_norm(x, scale, bias, mean=None, variance=None, training=True, eps=eps)
            mean = x.detach().flatten().to(mean.dtype)
        else:
            y = batch_norm(x, scale, bias, mean, variance, training=True, eps=eps)
        if x.numel():
            for total, new in zip(self.blobs, (mean, variance, mean.new_ones(1)), strict=True):
                total.mul_(self.param.moving_average_fraction).add_(new)
        return y


def batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    eps: float,
) -> Tensor:
    """In training, the batch's statistics overwrite `mean` and `variance`.

    F.batch_norm would refuse a batch with one value for each channel, which Caffe takes.
    """
    return torch.batch_norm(
        x,
        weight=scale,
        bias=bias,
        running_mean=mean,
        running_var=variance,
        training=training,
        momentum=1 if training else 0,
        eps=eps,
        cudnn_enabled=True,
    )


@layer_type("MVN", reads="mvn_param")
class MVN(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [as_four_axes(bottoms[0])]

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.mvn_param
        x = x.reshape(as_four_axes(x.shape))
        axes = (1, 2, 3) if param.across_channels else (2, 3)
        centred = x - x.mean(axes, keepdim=True)
        if not param.normalize_variance:
            return centred
        variance = centred.square().mean(axes, keepdim=True)
        # Caffe adds eps to the deviation, and differentiates as if it were under the root.
        deviation = variance.detach().sqrt() + param.eps
        return centred / with_value(variance / (2 * deviation), deviation)


@layer_type("Normalize", reads="norm_param", from_fork=True)
class Normalize(Layer):
    """SSD's L2 normalization. Its tensor is one scale, or a scale for each channel."""

    blob_count = 1
    blobs_are_vectors = True
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_channels(bottoms[0])
        return bottoms

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return self.blob_specs_from([bottoms[0][1:2]])

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        param = self.proto.norm_param
        shape = () if param.channel_shared else (math.prod(stored[0]),)
        return [BlobSpec(shape, filler_or(param, 1, "scale_filler"))]

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.norm_param
        axes = tuple(range(1, x.dim())) if param.across_spatial else (1,)
        squares = x.square().sum(axes, keepdim=True)
        scale = along_channels(self.blobs[0], x)
        return x * (squares + param.eps).rsqrt() * scale
