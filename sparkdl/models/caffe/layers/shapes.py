"""Layers that move values without changing them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.caffe.layers.base import MANY, Layer, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require


def read_axis(param: Any, old_name: str) -> int:
    """Reads `axis`, or the older field `old_name` that means the same."""
    old = param.HasField(old_name)
    require(not (old and param.HasField("axis")), f"it sets both axis and {old_name}. Keep axis.")
    return int(getattr(param, old_name) if old else param.axis)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Returns `shape` with the size of one axis replaced."""
    axis = canonical_axis(axis, shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


@layer_type("Concat", reads="concat_param")
class Concat(Layer):
    bottom_count = (1, MANY)
    top_can_be_overwritten = True

    def setup(self) -> None:
        self.axis = read_axis(self.proto.concat_param, "concat_dim")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        first = bottoms[0]
        axis = canonical_axis(self.axis, first)
        for shape in bottoms:
            require(
                len(shape) == len(first) and with_size(shape, axis, first[axis]) == first,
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
    """A layer that gives its bottom the shape that `top_shapes` states."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.top_shapes(tuple(x.shape))[0])


@layer_type("Flatten", reads="flatten_param")
class Flatten(Reshaping):
    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param = self.proto.flatten_param
        shape = bottoms[0]
        start = canonical_axis(param.axis, shape)
        end = canonical_axis(param.end_axis, shape) + 1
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
        param = self.param
        shape = bottoms[0]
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
        middle = [size or shape[axis] for axis, size in enumerate(self.sizes, start)]
        requested = (*shape[:start], *middle, *shape[end:])
        top = tuple(_inferred_size(shape, requested) if size == -1 else size for size in requested)
        # An export's sizes are symbols, which this message could not format.
        if math.prod(top) != math.prod(shape):
            raise SparkdlError(
                f"its bottom is {format_shape(shape)}, whose {math.prod(shape):,} values do not "
                f"fill {format_shape(requested)}. Correct its shape."
            )
        return [top]


def _inferred_size(bottom: Shape, requested: Shape) -> int:
    """The size that the -1 in `requested` stands for."""
    # Sizes of 0 are left out, so that an empty batch gets the sizes that any other would.
    values = math.prod(size for size in bottom if size)
    known = math.prod(size for size in requested if size > 0)
    if 0 in bottom and 0 not in requested:
        # The inferred axis is the only one that can make the top empty too.
        return 0
    return values // known


@layer_type("Tile", reads="tile_param")
class Tile(Layer):
    top_can_be_overwritten = True

    def setup(self) -> None:
        self.param = self.proto.tile_param
        require(self.param.tiles > 0, "it needs a number of tiles, 1 or more.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        axis = canonical_axis(self.param.axis, bottoms[0])
        return [with_size(bottoms[0], axis, bottoms[0][axis] * self.param.tiles)]

    def forward(self, x: Tensor) -> Tensor:
        repeats = with_size((1,) * x.dim(), self.param.axis, self.param.tiles)
        return x.repeat(repeats)


@layer_type("Permute", reads="permute_param", from_fork=True)
class Permute(Layer):
    def order(self, shape: Shape) -> list[int]:
        given = list(self.proto.permute_param.order)
        require(len(set(given)) == len(given), "its order names an axis twice. Name each once.")
        first = [canonical_axis(axis, shape) for axis in given]
        return first + [axis for axis in range(len(shape)) if axis not in first]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape = bottoms[0]
        return [tuple(shape[axis] for axis in self.order(shape))]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order(x.shape))


@layer_type("ShuffleChannel", reads="shuffle_channel_param", from_fork=True)
class ShuffleChannel(Layer):
    def setup(self) -> None:
        self.group = self.proto.shuffle_channel_param.group
        require(self.group, "it needs a group of 1 or more.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape = bottoms[0]
        channels = shape[canonical_axis(1, shape)]
        require(
            channels % self.group == 0,
            f"group {self.group} does not divide its bottom's {channels} channels.",
        )
        return bottoms

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(1, (self.group, x.shape[1] // self.group))
        shuffled: Tensor = grouped.transpose(1, 2).flatten(1, 2)
        return shuffled
