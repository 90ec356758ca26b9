"""Layers that combine tensors: value by value, by broadcasting, or into sums."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import MANY, BlobSpec, Layer, filler_or, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require, require_same_shapes
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("Eltwise", reads="eltwise_param")
class Eltwise(Layer):
    bottom_count = (2, MANY)
    top_can_be_overwritten = True

    def setup(self) -> None:
        param = self.proto.eltwise_param
        self.param = param
        count = len(self.proto.bottom)
        require(len(param.coeff) in (0, count), "give coeff once for each bottom, or not at all.")
        require(not param.coeff or param.operation != param.PROD, "PROD takes no coeff.")
        self.coefficients = list(param.coeff) or [1.0] * count

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_same_shapes(bottoms)
        return bottoms[:1]

    def forward(self, *bottoms: Tensor) -> Tensor:
        if self.param.operation == self.param.PROD:
            return reduce(torch.mul, bottoms)
        if self.param.operation == self.param.MAX:
            # In a tie Caffe gives the whole gradient to the second bottom, or else the earliest.
            best = bottoms[1]
            for x in (bottoms[0], *bottoms[2:]):
                best = torch.where(x > best, x, best)
            return best
        total = bottoms[0]
        if self.coefficients[0] != 1:
            total = total * self.coefficients[0]
        for x, coefficient in zip(bottoms[1:], self.coefficients[1:], strict=True):
            total = total.add(x, alpha=coefficient)
        return total


class Broadcast(Layer):
    """The base of Bias and Scale, which combine their first bottom with a smaller operand.

    The operand is the second bottom, or else a learned tensor. Its axes match those of the first
    bottom from `axis` on.
    """

    bottom_count = (1, 2)
    top_can_be_overwritten = True
    param: pb.BiasParameter | pb.ScaleParameter
    #: What a learned operand starts as, if there is no filler.
    neutral = 0.0

    def setup(self) -> None:
        self.learns_operand = len(self.proto.bottom) == 1
        self.blob_count = 1 if self.learns_operand else 0
        require(
            self.param.num_axes >= -1 or len(self.proto.bottom) == 2,
            "num_axes must be 0 or more, or -1 for all the rest.",
        )

    def operand_shape(self, *bottoms: Shape) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1]
        axis = canonical_axis(self.param.axis, bottoms[0])
        rest = bottoms[0][axis:]
        count = self.param.num_axes
        require(
            count <= len(rest),
            f"num_axes is {count}, but its bottom of {format_shape(bottoms[0])} has only "
            f"{len(rest)} from axis {self.param.axis} on.",
        )
        return rest if count == -1 else rest[:count]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        operand = self.operand_shape(*bottoms)
        if operand:
            axis = canonical_axis(self.param.axis, bottoms[0])
            require(
                bottoms[0][axis : axis + len(operand)] == operand,
                f"its second bottom, {format_shape(operand)}, does not match its first, "
                f"{format_shape(bottoms[0])}, from axis {axis} on. Check axis.",
            )
        return bottoms[:1]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return self.specs(self.operand_shape(*bottoms))

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        return self.specs(stored[0])

    def specs(self, operand: Shape) -> list[BlobSpec]:
        if not self.learns_operand:
            return []
        return [BlobSpec(operand, filler_or(self.param, self.neutral))]

    def operands(self, x: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
        """The second bottom and the layer's tensors, shaped to broadcast over `x`."""
        operands = [*given, *self.blobs]
        if not operands[0].dim():
            return operands
        axis = self.param.axis % x.dim()
        trailing_ones = [1] * (x.dim() - axis - operands[0].dim())
        return [operand.reshape(*operand.shape, *trailing_ones) for operand in operands]


@layer_type("Bias", reads="bias_param")
class Bias(Broadcast):
    def setup(self) -> None:
        self.param = self.proto.bias_param
        super().setup()

    def forward(self, x: Tensor, *given: Tensor) -> Tensor:
        return x + self.operands(x, given)[0]


@layer_type("Scale", reads="scale_param")
class Scale(Broadcast):
    neutral = 1.0

    def setup(self) -> None:
        self.param = self.proto.scale_param
        super().setup()
        if self.param.bias_term:
            self.blob_count += 1

    def specs(self, operand: Shape) -> list[BlobSpec]:
        param = self.proto.scale_param
        specs = super().specs(operand)
        if param.bias_term:
            specs.append(BlobSpec(operand, param.bias_filler))
        return specs

    def forward(self, x: Tensor, *given: Tensor) -> Tensor:
        scale, *bias = self.operands(x, given)
        return (x * scale).add_(bias[0]) if bias else x * scale


@layer_type("Reduction", reads="reduction_param")
class Reduction(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        axis = canonical_axis(self.proto.reduction_param.axis, bottoms[0])
        return [bottoms[0][:axis]]

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.reduction_param
        factor = param.coeff
        if param.operation == param.MEAN:
            factor /= max(1, math.prod(x.shape[param.axis :]))
        elif param.operation == param.ASUM:
            x = x.abs()
        elif param.operation == param.SUMSQ:
            x = x.square()
        return x.flatten(param.axis).sum(-1) * factor


@layer_type("Axpy", from_fork=True)
class Axpy(Layer):
    """SENet's a * x + y, where `a` has one value for each image and channel."""

    bottom_count = (3, 3)
    top_can_be_overwritten = True

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        factors, x, y = bottoms
        require_same_shapes([x, y])
        require(
            len(x) >= 2 and factors[:2] == x[:2] and math.prod(factors[2:]) == 1,
            f"its first bottom is {format_shape(factors)}, but it needs one factor for each image "
            f"and channel of {format_shape(x)}. Check the order of the bottoms.",
        )
        return [x]

    def forward(self, factors: Tensor, x: Tensor, y: Tensor) -> Tensor:
        spatial_ones = [1] * (x.dim() - 2)
        return torch.addcmul(y, x, factors.reshape(*x.shape[:2], *spatial_ones))
