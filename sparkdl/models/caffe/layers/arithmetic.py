"""Layers that combine tensors: value by value, by broadcasting, or into sums."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import (
    MANY,
    BlobSpec,
    Layer,
    canonical_axis,
    filler_or,
    layer_type,
    require,
    require_same_shapes,
)
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("Eltwise", reads="eltwise_param")
class Eltwise(Layer):
    bottom_count = (2, MANY)
    top_is_scratch = True

    def setup(self) -> None:
        self.param = param = self.proto.eltwise_param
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
            # One bottom gets the whole gradient of a tie: the second, and then the earliest.
            first, second, *rest = bottoms
            return reduce(lambda best, x: torch.where(x > best, x, best), [first, *rest], second)
        (total, weight), *others = zip(bottoms, self.coefficients, strict=True)
        total = total if weight == 1 else total * weight
        for x, weight in others:
            total = total.add(x, alpha=weight)
        return total


class Broadcast(Layer):
    """Its operand is a second bottom or its first tensor, laid against the bottom from `axis`."""

    bottom_count = (1, 2)
    top_is_scratch = True
    param: pb.BiasParameter | pb.ScaleParameter
    #: What a learned operand starts as, if there is no filler.
    neutral = 0.0

    def setup(self) -> None:
        self.blob_count = int(len(self.proto.bottom) == 1)
        require(
            self.param.num_axes >= -1 or len(self.proto.bottom) == 2,
            "num_axes must be 0 or more, or -1 for all the rest.",
        )

    def operand_shape(self, *bottoms: Shape) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1]
        rest, count = bottoms[0][canonical_axis(self.param.axis, bottoms[0]) :], self.param.num_axes
        require(
            count <= len(rest),
            f"num_axes is {count}, but its bottom of {format_shape(bottoms[0])} has only "
            f"{len(rest)} from axis {self.param.axis} on.",
        )
        return rest if count == -1 else rest[:count]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if operand := self.operand_shape(*bottoms):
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
        learned = len(self.proto.bottom) == 1
        return [BlobSpec(operand, filler_or(self.param, self.neutral))] * learned

    def operands(self, x: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
        """The second bottom and the layer's tensors, shaped to broadcast over `x`."""
        operands = [*given, *self.blobs]
        if not operands[0].dim():
            return operands
        after = x.dim() - self.param.axis % x.dim() - operands[0].dim()
        return [each.reshape(*each.shape, *[1] * after) for each in operands]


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
        self.blob_count += self.param.bias_term

    def specs(self, operand: Shape) -> list[BlobSpec]:
        param = self.proto.scale_param
        return super().specs(operand) + [BlobSpec(operand, param.bias_filler)] * param.bias_term

    def forward(self, x: Tensor, *given: Tensor) -> Tensor:
        scale, *bias = self.operands(x, given)
        return (x * scale).add_(bias[0]) if bias else x * scale


@layer_type("Reduction", reads="reduction_param")
class Reduction(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [bottoms[0][: canonical_axis(self.proto.reduction_param.axis, bottoms[0])]]

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.reduction_param
        factor = param.coeff
        if param.operation == param.MEAN:
            factor /= max(1, math.prod(x.shape[param.axis :]))
        elif param.operation != param.SUM:
            x = x.abs() if param.operation == param.ASUM else x.square()
        return x.flatten(param.axis).sum(-1) * factor
