"""Convolution and its relatives, in any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import (
    MANY,
    BlobSpec,
    Layer,
    canonical_axis,
    channels_last,
    layer_type,
    require,
    require_same_shapes,
    sliding_windows,
)
from sparkdl.models.caffe.layers.precision import Precision

_NEEDS_STRIDE = "stride must be 1 or more. With stride_h or stride_w, give both."


@dataclass(frozen=True)
class Window:
    """A kernel's geometry, with one value for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @classmethod
    def read(cls, param: pb.ConvolutionParameter, axes: int) -> "Window":
        window = cls(
            kernel=_per_axis(param, "kernel_size", "kernel", axes, 0),
            stride=_per_axis(param, "stride", "stride", axes, 1),
            pad=_per_axis(param, "pad", "pad", axes, 0),
            dilation=_per_axis(param, "dilation", None, axes, 1),
        )
        require(all(window.kernel), "it needs kernel_size, or kernel_h and kernel_w, of 1 or more.")
        return window

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def positions(self, sizes: Shape) -> Shape:
        """How many times the kernel fits along each axis."""
        require(all(self.stride), _NEEDS_STRIDE)
        spans = self._spans(sizes)
        require(
            all(span > -s for span, s in zip(spans, self.stride, strict=True)),
            f"its kernel covers {format_shape(self.extent)}, but its input is only "
            f"{format_shape(sizes)}. Use larger images, a smaller kernel, or more pad.",
        )
        return tuple(max(0, span) // s + 1 for span, s in zip(spans, self.stride, strict=True))

    def extended(self, x: Tensor) -> Tensor:
        """Caffe rounds towards zero, so a kernel may overhang by less than a stride, onto zeros."""
        spans = self._spans(x.shape[x.dim() - len(self.kernel) :])
        if min(spans, default=0) >= 0:
            return x
        return F.pad(x, [edge for span in reversed(spans) for edge in (0, max(0, -span))])

    def _spans(self, sizes: Shape) -> list[int]:
        return [n + 2 * p - e for n, p, e in zip(sizes, self.pad, self.extent, strict=True)]

    def reach(self, positions: Shape) -> Shape:
        """The reverse: the sizes that the kernel covers from this many positions."""
        parts = zip(positions, self.stride, self.extent, self.pad, strict=True)
        sizes = tuple(s * (n - 1) + e - 2 * p for n, s, e, p in parts)
        require(
            min(sizes, default=1) > 0,
            f"its pad of {format_shape(self.pad)} leaves nothing of its output. Lower it.",
        )
        return sizes

    def inner(self) -> "Window":
        """Without the first axis."""
        return Window(self.kernel[1:], self.stride[1:], self.pad[1:], self.dilation[1:])


def _per_axis(
    param: pb.ConvolutionParameter, name: str, stem: str | None, axes: int, default: int
) -> Shape:
    values = tuple(getattr(param, name))
    pair = (f"{stem}_h", f"{stem}_w")
    if stem and any(field.name in pair for field, _ in param.ListFields()):
        require(not values, f"it sets both {name} and {' or '.join(pair)}. Keep one form.")
        require(axes == 2, f"{' and '.join(pair)} need 2 spatial axes, not {axes}. Use {name}.")
        return tuple(getattr(param, each) for each in pair)
    require(
        len(values) in (0, 1, axes),
        f"it has {len(values)} {name} for {axes} spatial axes. Give one, or one for each.",
    )
    return values if len(values) == axes else (values or (default,)) * axes


def _sum_where_zero(x: Tensor, steps: Shape) -> Tensor:
    """Sums over each spatial axis whose step is 0, and leaves it with a size of 1."""
    axes = [axis for axis, step in enumerate(steps, 2) if step == 0]
    return x.sum(axes, keepdim=True, dtype=x.dtype)


def _at_least_1(steps: Shape) -> Shape:
    return tuple(max(1, step) for step in steps)


@layer_type("Convolution", reads="convolution_param")
class Convolution(Layer):
    bottom_count = (1, MANY)
    top_is_scratch = True
    precision = Precision.AUTOCAST

    def setup(self) -> None:
        self.param = param = self.proto.convolution_param
        self.top_count = (len(self.proto.bottom),) * 2
        self.blob_count = 1 + param.bias_term
        self._windows: dict[int, Window] = {}
        require(param.num_output, "it needs a num_output of 1 or more.")
        require(
            param.group and param.num_output % param.group == 0,
            f"group {param.group} does not divide num_output {param.num_output}.",
        )

    def window(self, axes: int) -> Window:
        if axes not in self._windows:
            self._windows[axes] = Window.read(self.param, axes)
        return self._windows[axes]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_same_shapes(bottoms)
        shape, axis = bottoms[0], canonical_axis(self.param.axis, bottoms[0])
        require(
            shape[axis] % self.param.group == 0,
            f"group {self.param.group} does not divide its bottom's {shape[axis]} channels.",
        )
        sizes = self.top_sizes(shape[axis + 1 :])
        return [(*shape[:axis], self.param.num_output, *sizes)] * len(bottoms)

    def top_sizes(self, sizes: Shape) -> Shape:
        return self.window(len(sizes)).positions(sizes)

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        channels, *sizes = bottoms[0][self.param.axis :]
        return self.specs(channels, len(sizes))

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        _, per_group, *kernel = (*stored[0], 1, 1)[: max(2, len(stored[0]))]
        return self.specs(per_group * self.param.group, len(kernel))

    def specs(self, channels: int, axes: int) -> Sequence[BlobSpec]:
        weight = (*self.weight_channels(channels), *self.window(axes).kernel)
        bias = BlobSpec((self.param.num_output,), self.param.bias_filler)
        return [BlobSpec(weight, self.param.weight_filler), bias][: self.blob_count]

    def weight_channels(self, channels: int) -> tuple[int, int]:
        return self.param.num_output, channels // self.param.group

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        weight, bias = (*self.blobs, None)[:2]
        assert weight is not None
        window, tops = self.window(weight.dim() - 2), []
        for x in bottoms:
            if x.dim() == weight.dim():
                tops.append(self.compute(x, weight, bias, window))
            else:
                # The axes before `axis`, however many, are the batch.
                lead = x.dim() - weight.dim() + 1
                y = self.compute(x.reshape(-1, *x.shape[lead:]), weight, bias, window)
                tops.append(y.reshape(*x.shape[:lead], *y.shape[1:]))
        return tops

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        """Over batch x channels x spatial axes."""
        axes = len(window.kernel)
        if axes == 0:
            point = Window((1,), (1,), (0,), (1,))
            return self.compute(x[..., None], weight[..., None], bias, point)[..., 0]
        if 0 in window.dilation:
            # All the taps along such an axis fall on one place, so they act as their sum.
            weight = _sum_where_zero(weight, window.dilation)
            window = replace(window, kernel=weight.shape[2:], dilation=_at_least_1(window.dilation))
        if axes > 3:
            return self.compute_by_slices(x, weight, bias, window)
        return self.kernel(channels_last(x) if axes == 2 else x, weight, bias, window)

    def kernel(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(window.kernel) - 1]
        return convolve(
            window.extended(x),
            weight,
            bias,
            window.stride,
            window.pad,
            window.dilation,
            self.param.group,
        )

    def compute_by_slices(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        """torch stops at three axes. Each further one is a sum over the kernel's slices."""
        (count, *_), stride = window.positions(tuple(x.shape[2:])), window.stride[0]
        padded = F.pad(window.extended(x).movedim(2, -1), (window.pad[0],) * 2).movedim(-1, 1)
        parts = []
        for tap in range(window.kernel[0]):
            rows = padded[:, tap * window.dilation[0] :: stride][:, :count].flatten(0, 1)
            parts.append(
                self.compute(rows, weight[:, :, tap], None if tap else bias, window.inner())
            )
        total = torch.stack(parts).sum(0, dtype=x.dtype)
        return total.reshape(len(x), count, *total.shape[1:]).movedim(1, 2)


@layer_type("Deconvolution", reads="convolution_param")
class Deconvolution(Convolution):
    def top_sizes(self, sizes: Shape) -> Shape:
        window = self.window(len(sizes))
        # Caffe's code for two axes divides by the stride, and its general code does not.
        require(all(window.stride) or self.param.force_nd_im2col, _NEEDS_STRIDE)
        return window.reach(sizes)

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        return self.specs(math.prod(stored[0][:1]), max(0, len(stored[0]) - 2))

    def weight_channels(self, channels: int) -> tuple[int, int]:
        return channels, self.param.num_output // self.param.group

    def kernel(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        if 0 in window.stride:
            # All the values along such an axis are spread onto one place.
            x = _sum_where_zero(x, window.stride)
            window = replace(window, stride=_at_least_1(window.stride))
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
        y: Tensor = spread(
            x, weight, bias, window.stride, window.pad, 0, self.param.group, window.dilation
        )
        return y

    def compute_by_slices(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        count, *sizes = window.reach(tuple(x.shape[2:]))
        rows, pad = x.movedim(2, 1).flatten(0, 1), window.pad[0]
        starts = torch.arange(x.shape[2], device=x.device) * window.stride[0]
        total = x.new_zeros(len(x), count + 2 * pad, self.param.num_output, *sizes)
        for tap in range(window.kernel[0]):
            part = self.compute(rows, weight[:, :, tap], None, window.inner())
            part = part.reshape(len(x), x.shape[2], *part.shape[1:])
            total = total.index_add(1, starts + tap * window.dilation[0], part.to(total.dtype))
        y = total[:, pad : pad + count].movedim(1, 2)
        return y if bias is None else y + bias.view(-1, *[1] * len(window.kernel))


@layer_type("Im2col", reads="convolution_param")
class Im2col(Layer):
    def geometry(self, shape: Shape) -> tuple[int, Window]:
        axis = canonical_axis(self.proto.convolution_param.axis, shape)
        return axis, Window.read(self.proto.convolution_param, len(shape) - axis - 1)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape, (axis, window) = bottoms[0], self.geometry(bottoms[0])
        channels = shape[axis] * math.prod(window.kernel)
        return [(*shape[:axis], channels, *window.positions(shape[axis + 1 :]))]

    def forward(self, x: Tensor) -> Tensor:
        (axis, window), axes = self.geometry(x.shape), x.dim()
        x = F.pad(window.extended(x), [edge for pad in reversed(window.pad) for edge in (pad, pad)])
        steps = zip(window.kernel, window.stride, window.dilation, strict=True)
        for at, (taps, stride, dilation) in enumerate(steps, axis + 1):
            x = sliding_windows(x, at, taps, stride, dilation)
        order = [*range(axis + 1), *range(axes, x.dim()), *range(axis + 1, axes)]
        return x.permute(order).flatten(axis, axes - 1)
