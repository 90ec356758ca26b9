"""Layers that pool regions of a map: Fast R-CNN's ROIPooling and R-FCN's PSROIPooling.

A region is five values: its image's index in the batch, and then its left, top, right and bottom
in the image's pixels. The edges of its bins are computed in float32 and in the forks' own order,
since an edge that rounds another way takes in other cells.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import require, require_images
from sparkdl.models.caffe.layers.labels import check_indices

#: The most values that are gathered from a map at once.
_MAX_GATHERED = 1 << 24


class Spans(NamedTuple):
    """The bins along one axis of a map, as regions x bins. Each ends before its `end`."""

    start: Tensor
    end: Tensor

    def within(self, size: int) -> "Spans":
        return Spans(self.start.clamp(0, size).long(), self.end.clamp(0, size).long())


class RegionPooling(Layer):
    """A layer that reduces each bin of a grid over each region to one value for each channel."""

    bottom_count = (2, 2)
    reads_values = True

    def region_count(self, maps: Shape, regions: Shape) -> int:
        require_images(maps)
        require(
            math.prod(regions[1:]) == 5,
            f"its regions are {format_shape(regions)}, but each needs five values: its image's "
            "index in the batch, left, top, right and bottom.",
        )
        return regions[0]


@layer_type("ROIPooling", reads="roi_pooling_param", from_fork=True)
class ROIPooling(RegionPooling):
    def setup(self) -> None:
        self.param = self.proto.roi_pooling_param
        require(
            self.param.pooled_h and self.param.pooled_w,
            "it needs a pooled_h and a pooled_w of 1 or more.",
        )

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        count = self.region_count(*bottoms)
        return [(count, bottoms[0][1], self.param.pooled_h, self.param.pooled_w)]

    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        images, corners = _read_regions(regions, len(x))
        left, top, right, bottom = _round(corners * self.param.spatial_scale).unbind(1)
        rows = self._spans(top, bottom, self.param.pooled_h)
        columns = self._spans(left, right, self.param.pooled_w)
        maps = x.permute(0, 2, 3, 1)
        # Of equal values, `max` gives the gradient to the first, as the fork does.
        return _pool(maps, images[:, None, None], rows, columns, lambda cells: cells.max(1).values)

    @staticmethod
    def _spans(first: Tensor, last: Tensor, bins: int) -> Spans:
        length = (last - first + 1).clamp(min=1)
        edges = _edges(length, bins)
        origin = first[:, None]
        return Spans(edges[:, :-1].floor() + origin, edges[:, 1:].ceil() + origin)


@layer_type("PSROIPooling", reads="psroi_pooling_param", from_fork=True)
class PSROIPooling(RegionPooling):
    """Its bottom's channels are output_dim x group_size x group_size: a map for each bin."""

    def setup(self) -> None:
        param = self.proto.psroi_pooling_param
        self.param = param
        require(
            param.output_dim > 0 and param.group_size > 0 and param.spatial_scale > 0,
            "it needs an output_dim, a group_size and a spatial_scale above 0.",
        )

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        count = self.region_count(*bottoms)
        grid = (self.param.output_dim, self.param.group_size, self.param.group_size)
        require(
            bottoms[0][1] == math.prod(grid),
            f"its bottom has {bottoms[0][1]} channels, but it needs output_dim x group_size x "
            f"group_size, which is {math.prod(grid)}.",
        )
        return [(count, *grid)]

    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        side = self.param.group_size
        images, corners = _read_regions(regions, len(x))
        left, top, right, bottom = _round(corners).unbind(1)
        rows = self._spans(top, bottom)
        columns = self._spans(left, right)
        by_bin = x.unflatten(1, (self.param.output_dim, side * side))
        maps = by_bin.permute(0, 2, 3, 4, 1).flatten(0, 1)
        bins = torch.arange(side * side).view(side, side)
        map_of_bin = images[:, None, None] * side * side + bins
        return _pool(maps, map_of_bin, rows, columns, lambda cells: cells.mean(1))

    def _spans(self, first: Tensor, last: Tensor) -> Spans:
        start = first * self.param.spatial_scale
        end = (last + 1) * self.param.spatial_scale
        length = (end - start).clamp(min=0.1)
        edges = _edges(length, self.param.group_size) + start[:, None]
        return Spans(edges[:, :-1].floor(), edges[:, 1:].ceil())


def _read_regions(regions: Tensor, image_count: int) -> tuple[Tensor, Tensor]:
    """Returns each region's image, and its corners as regions x 4. Both are on the CPU."""
    table = regions.detach().reshape(-1, 5).float().cpu()
    require(table.isfinite().all(), "one of its regions is not a finite number.")
    images = table[:, 0].long()
    check_indices(images, image_count, "image index", "images")
    return images, table[:, 1:]


def _round(x: Tensor) -> Tensor:
    """Rounds halves away from zero, as C does. torch rounds them to even."""
    return (x.sign() * (x.double().abs() + 0.5).floor()).float()


def _edges(lengths: Tensor, bins: int) -> Tensor:
    """The edges of equal bins, from 0 to each length, as lengths x (bins + 1)."""
    # Dividing by a tensor keeps torch from multiplying by the reciprocal, which rounds otherwise.
    bin_sizes = lengths / torch.full_like(lengths, bins)
    return bin_sizes[:, None] * torch.arange(bins + 1)


def _pool(
    maps: Tensor,
    map_of_bin: Tensor,
    rows: Spans,
    columns: Spans,
    reduce: Callable[[Tensor], Tensor],
) -> Tensor:
    """Returns regions x channels x bin rows x bin columns, with 0 for a bin outside its map.

    `maps` is maps x height x width x channels, and `map_of_bin` broadcasts to regions x bin rows x
    bin columns. `reduce` turns bins x cells x channels into bins x channels.
    """
    _, height, width, channels = maps.shape
    cells = maps.flatten(0, 2)
    rows = rows.within(height)
    columns = columns.within(width)
    top_rows = map_of_bin * height + rows.start[:, :, None]
    first_cells = top_rows * width + columns.start[:, None, :]
    heights = (rows.end - rows.start)[:, :, None].expand_as(first_cells).flatten()
    widths = (columns.end - columns.start)[:, None, :].expand_as(first_cells).flatten()

    # All the bins of one size are reduced together.
    is_filled = (heights > 0) & (widths > 0)
    size_codes = torch.where(is_filled, heights * (width + 1) + widths, 0)
    # This empty first part keeps the result in autograd's graph if every bin is empty.
    parts = [cells[:0]]
    bins_of_parts = [size_codes[:0]]
    for code in size_codes[is_filled].unique().tolist():
        bin_height, bin_width = divmod(code, width + 1)
        offsets = (torch.arange(bin_height)[:, None] * width + torch.arange(bin_width)).flatten()
        bins_at_once = max(1, _MAX_GATHERED // max(1, len(offsets) * channels))
        for bins in (size_codes == code).nonzero()[:, 0].split(bins_at_once):
            wanted = first_cells.flatten()[bins, None] + offsets
            gathered = cells.index_select(0, wanted.flatten().to(cells.device))
            parts.append(reduce(gathered.unflatten(0, wanted.shape)))
            bins_of_parts.append(bins)
    pooled = cells.new_zeros(len(size_codes), channels)
    pooled = pooled.index_copy(0, torch.cat(bins_of_parts).to(cells.device), torch.cat(parts))
    return pooled.view(*first_cells.shape, channels).permute(0, 3, 1, 2)
