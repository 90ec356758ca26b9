"""Layers that pick parts of a bottom."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import MANY, Layer, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require
from sparkdl.models.caffe.layers.labels import check_indices
from sparkdl.models.caffe.layers.shapes import read_axis, with_size


@layer_type("Slice", reads="slice_param")
class Slice(Layer):
    top_count = (1, MANY)

    def setup(self) -> None:
        self.axis = read_axis(self.proto.slice_param, "slice_dim")
        self.points = list(self.proto.slice_param.slice_point)
        tops = len(self.proto.top)
        require(
            len(self.points) in (0, tops - 1),
            f"it has {len(self.points)} slice_point for {tops} tops. Give one fewer than the tops.",
        )

    def sizes(self, shape: Shape) -> list[int]:
        """The size of each top along the axis."""
        size = shape[canonical_axis(self.axis, shape)]
        tops = len(self.proto.top)
        if not self.points:
            require(
                size % tops == 0,
                f"its {tops} tops do not divide axis {self.axis} of {format_shape(shape)} evenly. "
                "Give slice_point.",
            )
            return [size // tops] * tops
        sizes = [end - start for start, end in pairwise([0, *self.points, size])]
        require(
            min(sizes[:-1]) > 0 and sizes[-1] >= 0,
            f"slice_point must rise from above 0 to at most {size}, which is axis {self.axis} of "
            f"{format_shape(shape)}.",
        )
        return sizes

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [with_size(bottoms[0], self.axis, size) for size in self.sizes(bottoms[0])]

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return x.split_with_sizes(self.sizes(x.shape), self.axis)


@layer_type("Crop", reads="crop_param")
class Crop(Layer):
    bottom_count = (2, 2)

    def spans(self, shape: Shape, target: Shape) -> tuple[slice, ...]:
        """The slice of each axis of `shape`. From `axis` on, they have the sizes of `target`."""
        param = self.proto.crop_param
        axis = canonical_axis(param.axis, shape)
        offsets = list(param.offset) or [0]
        sizes = target[axis : len(shape)]
        require(
            len(target) >= len(shape),
            f"it cannot crop {format_shape(shape)} to {format_shape(target)}, with fewer axes.",
        )
        require(
            len(offsets) in (1, len(sizes)),
            f"it has {len(offsets)} offset for {len(sizes)} axes. Give one, or one for each.",
        )
        starts = offsets * len(sizes) if len(offsets) == 1 else offsets
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        require(
            all(span.stop <= size for span, size in zip(spans, shape[axis:], strict=True)),
            f"a crop of {format_shape(sizes)} at offset {format_shape(offsets)} does not fit in "
            f"{format_shape(shape[axis:])}. Check the order of the bottoms, and offset.",
        )
        return (*(slice(0, size) for size in shape[:axis]), *spans)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [tuple(span.stop - span.start for span in self.spans(*bottoms))]

    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        return x[self.spans(x.shape, like.shape)]


@layer_type("BatchReindex")
class BatchReindex(Layer):
    bottom_count = (2, 2)
    top_can_be_overwritten = True

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape, indices = bottoms
        canonical_axis(0, shape)  # This refuses a scalar.
        require(len(indices) == 1, f"its indices are {format_shape(indices)}, not a vector.")
        return [indices + shape[1:]]

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        rows = indices.detach().long()
        check_indices(rows, len(x), "index", "rows")
        return x.index_select(0, rows)


@layer_type("Filter")
class Filter(Layer):
    """Keeps the rows at which its last bottom is not 0.

    `top_shapes` gives the shapes for when every row is kept.
    """

    bottom_count = (2, MANY)
    reads_values = True

    def setup(self) -> None:
        tops = len(self.proto.bottom) - 1
        self.top_count = (tops, tops)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        *shapes, selector = bottoms
        require(
            selector and math.prod(selector[1:]) == 1,
            f"its last bottom is {format_shape(selector)}, but must have one value for each row.",
        )
        for shape in shapes:
            require(
                shape[:1] == selector[:1],
                f"it has a bottom of {format_shape(shape)}, but {selector[0]} selectors.",
            )
        return shapes

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        rows = bottoms[-1].detach().flatten().nonzero()[:, 0]
        return [x.index_select(0, rows) for x in bottoms[:-1]]
