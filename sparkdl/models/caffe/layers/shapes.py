"""Layers that move values without changing them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import MANY, Layer, canonical_axis, layer_type, require


def read_axis(param: Any, old_name: str) -> int:
    old = param.HasField(old_name)
    require(not (old and param.HasField("axis")), f"it sets both axis and {old_name}. Keep axis.")
    return int(getattr(param, old_name) if old else param.axis)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    axis = canonical_axis(axis, shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


@layer_type("Concat", reads="concat_param")
class Concat(Layer):
    bottom_count = (1, MANY)
    top_is_scratch = True

    def setup(self) -> None:
        self.axis = read_axis(self.proto.concat_param, "concat_dim")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        first, axis = bottoms[0], canonical_axis(self.axis, bottoms[0])
        for shape in bottoms:
            require(
                len(shape) == len(first)
                and (shape[:axis], shape[axis + 1 :]) == (first[:axis], first[axis + 1 :]),
                f"its bottoms are {format_shape(first)} and {format_shape(shape)}, but they may "
                f"differ only in axis {axis}.",
            )
        return [with_size(first, axis, sum(shape[axis] for shape in bottoms))]

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)


@layer_type("Split")
class Split(Layer):
    top_count = (1, MANY)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return bottoms * len(self.proto.top)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x] * len(self.proto.top)


class Reshaping(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.top_shapes(tuple(x.shape))[0])


@layer_type("Flatten", reads="flatten_param")
class Flatten(Reshaping):
    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param, shape = self.proto.flatten_param, bottoms[0]
        start, end = canonical_axis(param.axis, shape), canonical_axis(param.end_axis, shape) + 1
        require(start <= end, f"its end_axis, {param.end_axis}, is before its axis, {param.axis}.")
        return [(*shape[:start], math.prod(shape[start:end]), *shape[end:])]


@layer_type("Reshape", reads="reshape_param")
class Reshape(Reshaping):
    def setup(self) -> None:
        self.param = self.proto.reshape_param
        self.sizes = list(self.param.shape.dim)
        require(
            self.sizes.count(-1) <= 1 and min(self.sizes, default=0) >= -1,
            "each dim must be a size, 0 to keep the bottom's, or, once, -1 for what is left.",
        )

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param, shape = self.param, bottoms[0]
        start = param.axis if param.axis >= 0 else len(shape) + 1 + param.axis
        end = len(shape) if param.num_axes == -1 else start + param.num_axes
        require(
            0 <= start <= end <= len(shape),
            f"axis {param.axis} and num_axes {param.num_axes} are out of range for a bottom of "
            f"{format_shape(shape)}.",
        )
        require(
            0 not in self.sizes[len(shape) - start :],
            f"a dim of 0 keeps an axis that its bottom of {format_shape(shape)} does not have.",
        )
        middle = [size or shape[at] for at, size in enumerate(self.sizes, start)]
        top = [*shape[:start], *middle, *shape[end:]]
        if -1 in top:
            # An empty batch leaves the other sizes as they would be.
            top[top.index(-1)] = math.prod(filter(None, shape)) // -math.prod(filter(None, top))
            if 0 in shape and 0 not in top:
                top[start + middle.index(-1)] = 0
        require(
            math.prod(top) == math.prod(shape),
            f"its bottom is {format_shape(shape)}, whose {math.prod(shape):,} values do not fill "
            f"{format_shape([*shape[:start], *middle, *shape[end:]])}. Correct its shape.",
        )
        return [tuple(top)]


@layer_type("Tile", reads="tile_param")
class Tile(Layer):
    top_is_scratch = True

    def setup(self) -> None:
        self.param = self.proto.tile_param
        require(self.param.tiles > 0, "it needs a number of tiles, 1 or more.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        axis = canonical_axis(self.param.axis, bottoms[0])
        return [with_size(bottoms[0], axis, bottoms[0][axis] * self.param.tiles)]

    def forward(self, x: Tensor) -> Tensor:
        return x.repeat(with_size((1,) * x.dim(), self.param.axis, self.param.tiles))
