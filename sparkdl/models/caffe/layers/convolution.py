"""Convolution and its relatives, in any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.models.caffe.layers.base import MANY, BlobSpec, Layer, layer_type
from sparkdl.models.caffe.layers.checks import (
    canonical_axis,
    require,
    require_images,
    require_same_shapes,
)
from sparkdl.models.caffe.layers.convolution_windows import NEEDS_STRIDE, Window
from sparkdl.models.caffe.layers.operations import channels_last, sliding_windows
from sparkdl.models.caffe.layers.precision import Precision


def _sum_where_zero(x: Tensor, steps: Shape) -> Tensor:
    """Sums over each spatial axis whose step is 0, and leaves it with a size of 1."""
    axes = [axis for axis, step in enumerate(steps, 2) if step == 0]
    return x.sum(axes, keepdim=True, dtype=x.dtype)


def _at_least_1(steps: Shape) -> Shape:
    return tuple(max(1, step) for step in steps)


@layer_type("Convolution", reads="convolution_param")
class Convolution(Layer):
    bottom_count = (1, MANY)
    top_can_be_overwritten = True
    precision = Precision.AUTOCAST

    def setup(self) -> None:
        param = self.proto.convolution_param
        self.param = param
        self.top_count = (len(self.proto.bottom), len(self.proto.bottom))
        self.blob_count = 2 if param.bias_term else 1
        self._windows: dict[int, Window] = {}
        self.check_options()

    def check_options(self) -> None:
        param = self.param
        require(param.num_output, "it needs a num_output of 1 or more.")
        require(
            param.group and param.num_output % param.group == 0,
            f"group {param.group} does not divide num_output {param.num_output}.",
        )

    def groups(self, channels: int) -> int:
        """The number of groups, for a bottom with this many channels."""
        return self.param.group

    def outputs(self, channels: int) -> int:
        """The top's channels, for a bottom with this many."""
        return self.param.num_output

    def window(self, axes: int) -> Window:
        if axes not in self._windows:
            self._windows[axes] = Window.read(self.param, axes)
        return self._windows[axes]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_same_shapes(bottoms)
        shape = bottoms[0]
        axis = canonical_axis(self.param.axis, shape)
        channels = shape[axis]
        require(
            channels % self.groups(channels) == 0,
            f"group {self.param.group} does not divide its bottom's {channels} channels.",
        )
        sizes = self.top_sizes(shape[axis + 1 :])
        return [(*shape[:axis], self.outputs(channels), *sizes)] * len(bottoms)

    def top_sizes(self, sizes: Shape) -> Shape:
        return self.window(len(sizes)).output_sizes(sizes)

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        channels, *sizes = bottoms[0][self.param.axis :]
        return self.specs(channels, len(sizes))

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        # A weight is outputs x inputs of a group x kernel.
        weight = stored[0]
        per_group = weight[1] if len(weight) > 1 else 1
        return self.specs(per_group * self.param.group, len(weight[2:]))

    def specs(self, channels: int, axes: int) -> Sequence[BlobSpec]:
        weight = (*self.weight_channels(channels), *self.window(axes).kernel)
        specs = [BlobSpec(weight, self.param.weight_filler)]
        if self.param.bias_term:
            specs.append(BlobSpec((self.outputs(channels),), self.param.bias_filler))
        return specs

    def weight_channels(self, channels: int) -> tuple[int, int]:
        """The first two sizes of the weight, for a bottom with this many channels."""
        return self.outputs(channels), channels // self.groups(channels)

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        blobs = self.blobs
        weight = blobs[0]
        bias = blobs[1] if len(blobs) > 1 else None
        window = self.window(weight.dim() - 2)
        tops = []
        for x in bottoms:
            if x.dim() == weight.dim():
                tops.append(self.compute(x, weight, bias, window))
            else:
                # The axes before `axis`, however many, are the batch.
                batch_axes = x.dim() - weight.dim() + 1
                y = self.compute(x.reshape(-1, *x.shape[batch_axes:]), weight, bias, window)
                tops.append(y.reshape(*x.shape[:batch_axes], *y.shape[1:]))
        return tops

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        """Convolves `x`, which is batch x channels x any number of spatial axes."""
        axes = len(window.kernel)
        if axes == 0:
            point = Window(kernel=(1,), stride=(1,), pad=(0,), dilation=(1,))
            return self.compute(x[..., None], weight[..., None], bias, point)[..., 0]
        if 0 in window.dilation:
            # All the taps along such an axis fall on one place, so they act as their sum.
            weight = _sum_where_zero(weight, window.dilation)
            window = replace(window, kernel=weight.shape[2:], dilation=_at_least_1(window.dilation))
        if axes > 3:
            return self.compute_by_slices(x, weight, bias, window)
        if axes == 2:
            x = channels_last(x)
        return self.compute_in_torch(x, weight, bias, window)

    def compute_in_torch(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        """Calls torch's own function, for one, two or three spatial axes."""
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(window.kernel) - 1]
        return convolve(
            window.extended(x),
            weight,
            bias,
            stride=window.stride,
            padding=window.pad,
            dilation=window.dilation,
            groups=self.groups(x.shape[1]),
        )

    def compute_by_slices(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        """Convolves over more than the three spatial axes that torch takes.

        The first spatial axis joins the batch, and the results for the kernel's slices along that
        axis are summed.
        """
        count = window.output_sizes(tuple(x.shape[2:]))[0]
        pad = window.pad[0]
        # This is batch x first spatial axis x channels x other spatial axes.
        padded = F.pad(window.extended(x).movedim(2, -1), (pad, pad)).movedim(-1, 1)
        inner_window = window.without_first_axis()
        parts = []
        for tap in range(window.kernel[0]):
            start = tap * window.dilation[0]
            rows = padded[:, start :: window.stride[0]][:, :count].flatten(0, 1)
            # The bias is added to one slice only.
            slice_bias = bias if tap == 0 else None
            parts.append(self.compute(rows, weight[:, :, tap], slice_bias, inner_window))
        total = torch.stack(parts).sum(0, dtype=x.dtype)
        return total.reshape(len(x), count, *total.shape[1:]).movedim(1, 2)


@layer_type("DepthwiseConvolution", reads="convolution_param", from_fork=True)
@layer_type("ConvolutionDepthwise", reads="convolution_param", from_fork=True)
class ConvolutionDepthwise(Convolution):
    """A convolution with a group for each channel, whatever `group` says."""

    def check_options(self) -> None:
        require(self.param.axis == 1, "its channels are axis 1. Remove axis.")

    def groups(self, channels: int) -> int:
        return max(1, channels)

    def outputs(self, channels: int) -> int:
        """The fork keeps the number of channels. OpenCV also takes a multiple of it."""
        wanted = self.param.num_output
        is_multiple = wanted and wanted % self.groups(channels) == 0
        return wanted if is_multiple else channels

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_images(bottoms[0])
        channels = bottoms[0][1]
        used = {"group": self.groups(channels), "num_output": self.outputs(channels)}
        for field, given in self.param.ListFields():
            if field.name in used and given != used[field.name]:
                self.warn(
                    f"its {field.name} of {given} has no effect, here as in its fork of Caffe. It "
                    f"convolves each of its {channels} channels alone."
                )
        return super().top_shapes(*bottoms)

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        # A weight is outputs x 1 x kernel.
        return self.specs(math.prod(stored[0][:1]), axes=2)


@layer_type("Deconvolution", reads="convolution_param")
class Deconvolution(Convolution):
    def top_sizes(self, sizes: Shape) -> Shape:
        window = self.window(len(sizes))
        # Caffe's code for two axes divides by the stride, and its general code does not.
        require(all(window.stride) or self.param.force_nd_im2col, NEEDS_STRIDE)
        return window.transposed_sizes(sizes)

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        # A weight is inputs x outputs of a group x kernel.
        weight = stored[0]
        channels = weight[0] if weight else 1
        return self.specs(channels, len(weight[2:]))

    def weight_channels(self, channels: int) -> tuple[int, int]:
        return channels, self.param.num_output // self.param.group

    def compute_in_torch(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        if 0 in window.stride:
            # All the values along such an axis are spread onto one place.
            x = _sum_where_zero(x, window.stride)
            window = replace(window, stride=_at_least_1(window.stride))
        deconvolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
        y: Tensor = deconvolve(
            x,
            weight,
            bias,
            stride=window.stride,
            padding=window.pad,
            groups=self.param.group,
            dilation=window.dilation,
        )
        return y

    def compute_by_slices(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window
    ) -> Tensor:
        count, *sizes = window.transposed_sizes(tuple(x.shape[2:]))
        rows = x.movedim(2, 1).flatten(0, 1)
        pad = window.pad[0]
        starts = torch.arange(x.shape[2], device=x.device) * window.stride[0]
        total = x.new_zeros(len(x), count + 2 * pad, self.param.num_output, *sizes)
        for tap in range(window.kernel[0]):
            part = self.compute(rows, weight[:, :, tap], None, window.without_first_axis())
            part = part.reshape(len(x), x.shape[2], *part.shape[1:])
            total = total.index_add(1, starts + tap * window.dilation[0], part.to(total.dtype))
        y = total[:, pad : pad + count].movedim(1, 2)
        if bias is None:
            return y
        spatial_ones = [1] * len(window.kernel)
        return y + bias.view(-1, *spatial_ones)


@layer_type("Im2col", reads="convolution_param")
class Im2col(Layer):
    def geometry(self, shape: Shape) -> tuple[int, Window]:
        """Returns the axis of the channels, and the window over the axes after it."""
        axis = canonical_axis(self.proto.convolution_param.axis, shape)
        return axis, Window.read(self.proto.convolution_param, len(shape) - axis - 1)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape = bottoms[0]
        axis, window = self.geometry(shape)
        channels = shape[axis] * math.prod(window.kernel)
        return [(*shape[:axis], channels, *window.output_sizes(shape[axis + 1 :]))]

    def forward(self, x: Tensor) -> Tensor:
        axis, window = self.geometry(x.shape)
        axes = x.dim()
        edges = []
        for pad in reversed(window.pad):
            edges += [pad, pad]
        x = F.pad(window.extended(x), edges)
        steps = zip(window.kernel, window.stride, window.dilation, strict=True)
        for spatial_axis, (taps, stride, dilation) in enumerate(steps, axis + 1):
            x = sliding_windows(x, spatial_axis, taps, stride, dilation)
        # The kernel's axes are now last. They move behind the channels, and merge with them.
        order = [*range(axis + 1), *range(axes, x.dim()), *range(axis + 1, axes)]
        return x.permute(order).flatten(axis, axes - 1)
