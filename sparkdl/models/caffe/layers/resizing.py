"""Layers from forks of Caffe that change the height and the width of maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_names, format_shape
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import (
    given_fields,
    read_pair,
    require,
    require_images,
    require_same_shapes,
)
from sparkdl.models.caffe.layers.labels import check_indices
from sparkdl.models.caffe.layers.operations import with_value


@layer_type("Interp", reads="interp_param", from_fork=True)
class Interp(Layer):
    """DeepLab's and PSPNet's bilinear resizing."""

    def setup(self) -> None:
        require(
            len(self.proto.bottom) != 2,
            "an Interp that takes its size from a second bottom comes from later forks of Caffe, "
            "and sparkdl has only DeepLab's. Remove that bottom, and give height and width.",
        )
        param = self.proto.interp_param
        self.param = param
        require(
            param.pad_beg <= 0 and param.pad_end <= 0,
            "pad_beg and pad_end can only crop. Make them 0 or less.",
        )
        require(
            param.zoom_factor >= 1 and param.shrink_factor >= 1,
            "zoom_factor and shrink_factor must be 1 or more.",
        )
        given = given_fields(param) - {"pad_beg", "pad_end"}
        factors = given & {"zoom_factor", "shrink_factor"}
        has_size = given >= {"height", "width"}
        # This is the fork's order: one factor, then a size, and then both factors.
        self.uses_size = has_size and len(factors) != 1
        require(has_size or factors, "it needs zoom_factor, shrink_factor, or height and width.")
        require(
            not self.uses_size or min(param.height, param.width) >= 1,
            "height and width must be 1 or more.",
        )
        unused = factors if self.uses_size else given - factors
        if unused:
            self.warn(
                f"it has a size and a factor, so {format_names(sorted(unused))} has no effect, "
                "here as in its fork of Caffe."
            )

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param = self.param
        shape = bottoms[0]
        require_images(shape)
        cropped = [size + param.pad_beg + param.pad_end for size in shape[2:]]
        require(
            min(cropped) > 0,
            f"pad_beg and pad_end leave nothing of its bottom of {format_shape(shape)}.",
        )
        if self.uses_size:
            return [(*shape[:2], param.height, param.width)]
        # The factors apply to the steps between the first pixel and the last.
        steps = [(size - 1) // param.shrink_factor * param.zoom_factor for size in cropped]
        return [(*shape[:2], *(count + 1 for count in steps))]

    def forward(self, x: Tensor) -> Tensor:
        (shape,) = self.top_shapes(tuple(x.shape))
        rows, columns = (
            slice(-self.param.pad_beg, size + self.param.pad_end) for size in x.shape[2:]
        )
        cropped = x[:, :, rows, columns]
        y: Tensor = F.interpolate(cropped, shape[2:], mode="bilinear", align_corners=True)
        return y


@layer_type("Upsample", reads="upsample_param", from_fork=True)
class Upsample(Layer):
    """SegNet's unpooling. Its second bottom is the mask of a max pooling."""

    bottom_count = (2, 2)

    def setup(self) -> None:
        if len(self.proto.bottom) == 1:
            raise SparkdlError(
                "an Upsample with one bottom comes from the forks of Caffe for YOLO, such as "
                "eric612/MobileNet-YOLO, and sparkdl has only SegNet's, which takes a pooling's "
                "mask too. Supply yours with sparkdl.register_layer."
            )
        param = self.proto.upsample_param
        self.param = param
        given = given_fields(param)
        self.has_size = given >= {"upsample_h", "upsample_w"}
        if self.has_size:
            require(param.upsample_h and param.upsample_w, "its sizes must be 1 or more.")
            return
        self.scales = read_pair(param, "scale", "scale")
        if lone := given & {"upsample_h", "upsample_w"}:
            self.warn(f"{min(lone)} has no effect alone, here as in SegNet. Give both sizes.")
        self.trims = (param.pad_out_h, param.pad_out_w)
        require(all(self.scales), "its scale must be 1 or more.")
        for scale, trims in zip(self.scales, self.trims, strict=True):
            require(scale == 2 or not trims, "pad_out_h and pad_out_w need a scale of 2.")

    def sizes(self, shape: Shape) -> Shape:
        """The top's height and width."""
        if self.has_size:
            return self.param.upsample_h, self.param.upsample_w
        steps = zip(shape[2:], self.scales, self.trims, strict=True)
        return tuple(size * scale - int(trims) for size, scale, trims in steps)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_same_shapes(bottoms)
        require_images(bottoms[0])
        return [bottoms[0][:2] + self.sizes(bottoms[0])]

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        sizes = self.sizes(x.shape)
        area = math.prod(sizes)
        values = x.flatten(2)
        places = mask.detach().flatten(2).long()
        check_indices(places, area, "mask value", f"places in its top of {format_shape(sizes)}")
        # Overlapping windows can name one place twice. The fork then keeps the last value, and
        # gives the gradient to all.
        positions = torch.arange(values.shape[2], device=x.device).expand_as(places)
        unwritten = places.new_full((*x.shape[:2], area), -1)
        last = unwritten.scatter_reduce(2, places, positions, "amax")
        y = torch.where(last >= 0, values.gather(2, last.clamp(min=0)), 0)
        if x.requires_grad:
            y = with_value(torch.zeros_like(y).scatter_add(2, places, values), y)
        return y.reshape(*x.shape[:2], *sizes)
