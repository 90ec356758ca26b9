"""Layers that map each value on its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, filler_or, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("ReLU", reads="relu_param")
class ReLU(Layer):
    def setup(self) -> None:
        self.slope = self.proto.relu_param.negative_slope
        # With a negative slope, the backward pass cannot tell the input's sign from the output.
        self.can_overwrite = self.slope >= 0

    def forward(self, x: Tensor, in_place: bool = False) -> Tensor:
        return F.leaky_relu(x, self.slope, in_place) if self.slope else F.relu(x, in_place)


@layer_type("Sigmoid", reads="sigmoid_param")
class Sigmoid(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)


@layer_type("TanH", reads="tanh_param")
class TanH(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x)


@layer_type("Dropout", reads="dropout_param")
class Dropout(Layer):
    def setup(self) -> None:
        self.ratio = self.proto.dropout_param.dropout_ratio

    def forward(self, x: Tensor) -> Tensor:
        # Caffe reads the ratio only in training.
        if not self.in_training:
            return x
        require(0 <= self.ratio < 1, f"dropout_ratio is {self.ratio:g}. It must be in [0, 1).")
        return F.dropout(x, self.ratio)


@layer_type("PReLU", reads="prelu_param")
class PReLU(Layer):
    blob_count = 1

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        channels = bottoms[0][canonical_axis(1, bottoms[0])]
        return self.blob_specs_from([(channels,)])

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        param = self.proto.prelu_param
        shape = () if param.channel_shared else (math.prod(stored[0]),)
        return [BlobSpec(shape, filler_or(param, 0.25))]

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.blobs[0].flatten().to(x.dtype))


@layer_type("ELU", reads="elu_param")
class ELU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.proto.elu_param.alpha)


@layer_type("Swish", reads="swish_param")
class Swish(Layer):
    def forward(self, x: Tensor) -> Tensor:
        beta = self.proto.swish_param.beta
        return F.silu(x) if beta == 1 else x * torch.sigmoid(beta * x)


@layer_type("BNLL")
class BNLL(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x)


@layer_type("AbsVal")
class AbsVal(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


@layer_type("Clip", reads="clip_param")
class Clip(Layer):
    precision = Precision.FLOAT32

    def setup(self) -> None:
        param = self.proto.clip_param
        self.param = param
        require(param.HasField("min") and param.HasField("max"), "it needs both min and max.")
        require(param.min <= param.max, f"its min, {param.min:g}, is above its max, {param.max:g}.")

    def forward(self, x: Tensor) -> Tensor:
        # A value that is exactly at a limit keeps its gradient.
        clipped = x.detach().clamp(self.param.min, self.param.max)
        return torch.where(clipped == x, x, clipped) if x.requires_grad else clipped


@layer_type("Threshold", reads="threshold_param")
class Threshold(Layer):
    precision = Precision.FLOAT32

    def forward(self, x: Tensor) -> Tensor:
        return (x > self.proto.threshold_param.threshold).to(x.dtype)


@layer_type("Power", reads="power_param")
class Power(Layer):
    precision = Precision.FLOAT32

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.power_param
        if param.power * param.scale == 0:
            return torch.full_like(x, param.shift).pow(param.power)
        y = _affine(x, param)
        return y if param.power == 1 else y.pow(param.power)


@layer_type("Exp", reads="exp_param")
class Exp(Layer):
    precision = Precision.FLOAT32

    def setup(self) -> None:
        self.log_base = _log_of_base(self.proto.exp_param.base)

    def forward(self, x: Tensor) -> Tensor:
        return (_affine(x, self.proto.exp_param) * self.log_base).exp()


@layer_type("Log", reads="log_param")
class Log(Layer):
    precision = Precision.FLOAT32

    def setup(self) -> None:
        self.log_base = _log_of_base(self.proto.log_param.base)
        require(self.log_base, "there is no logarithm to base 1. Give another base, or -1 for e.")

    def forward(self, x: Tensor) -> Tensor:
        return _affine(x, self.proto.log_param).log() / self.log_base


def _affine(x: Tensor, param: pb.PowerParameter | pb.ExpParameter | pb.LogParameter) -> Tensor:
    """Returns scale * x + shift, and skips the operations that would change nothing."""
    if param.scale != 1:
        x = x * param.scale
    if param.shift:
        x = x + param.shift
    return x


def _log_of_base(base: float) -> float:
    require(base == -1 or 0 < base < math.inf, f"base is {base:g}. Make it above 0, or -1 for e.")
    return 1.0 if base == -1 else math.log(base)
