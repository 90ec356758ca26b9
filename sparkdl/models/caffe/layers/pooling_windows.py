"""Pools images with Caffe's windows: sizes round up, and averages count the padding."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import FLT_MAX
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.operations import sliding_windows

#: A value for the height, and one for the width.
Pair = tuple[int, int]


@dataclass(frozen=True)
class PoolingAxis:
    """Describes how the window moves along the height or the width."""

    size: int
    kernel: int
    stride: int
    pad: int
    #: The number of windows, which is the size of the output.
    count: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image. Negative if it stops short."""
        return (self.count - 1) * self.stride + self.kernel - self.pad - self.size

    def lengths(self, device: torch.device) -> Tensor:
        """The length of axis window within the padded image.

        It can be 0, and Caffe then divides by it all the same.
        """
        starts = torch.arange(self.count, device=device) * self.stride
        return (self.size + 2 * self.pad - starts).clamp(max=self.kernel)


@dataclass(frozen=True)
class Pool:
    """Pools N x C x H x W images of one height and width."""

    rows: PoolingAxis
    columns: PoolingAxis
    round_up: bool

    @staticmethod
    @lru_cache(maxsize=1024)
    def over(sizes: Pair, kernel: Pair, stride: Pair, pad: Pair, round_up: bool = True) -> "Pool":
        axes = []
        for size, width, step, padding in zip(sizes, kernel, stride, pad, strict=True):
            room = size + 2 * padding - width
            if round_up:
                room += step - 1
            count = room // step + 1
            # Caffe drops a last window that starts past the image, but only if there is padding.
            if any(pad) and (count - 1) * step >= size + padding:
                count -= 1
            axes.append(PoolingAxis(size, kernel=width, stride=step, pad=padding, count=count))
        require(
            all(axis.count > 0 for axis in axes),
            f"its kernel is {format_shape(kernel)}, but its input is only {format_shape(sizes)}. "
            "Use larger images, a smaller kernel, or global_pooling.",
        )
        return Pool(axes[0], axes[1], round_up)

    def pair(self, name: str) -> Pair:
        """Returns one field of PoolingAxis, for the height and for the width."""
        return getattr(self.rows, name), getattr(self.columns, name)

    @property
    def is_cut_short(self) -> bool:
        """Whether a last window reaches past the padding, because its count was rounded up."""
        return any(axis.overhang > axis.pad for axis in (self.rows, self.columns))

    @property
    def matches_torch(self) -> bool:
        """Whether torch's own padding and rounding give the same windows."""
        # Other runtimes round differently, so an export pads explicitly.
        if torch.compiler.is_exporting() and self.is_cut_short:
            return False
        return all(
            2 * axis.pad <= axis.kernel <= axis.size + 2 * axis.pad and axis.overhang < axis.kernel
            for axis in (self.rows, self.columns)
        )

    def padded(self, x: Tensor, value: float) -> Tensor:
        """Pads `x` with `value`, or crops it, so that the windows cover it exactly."""
        edges = (self.columns.pad, self.columns.overhang, self.rows.pad, self.rows.overhang)
        return F.pad(x, edges, value=value)

    def apply(self, x: Tensor, method: int, training: bool) -> Tensor:
        if method == pb.PoolingParameter.STOCHASTIC:
            return self.stochastic(x, training)
        if method == pb.PoolingParameter.AVE:
            return self.average(x)
        return self.maximum(x)

    def maximum(self, x: Tensor) -> Tensor:
        kernel = self.pair("kernel")
        stride = self.pair("stride")
        if self.matches_torch:
            return F.max_pool2d(x, kernel, stride, self.pair("pad"), ceil_mode=self.round_up)
        return F.max_pool2d(self.padded(x, _lowest(x)), kernel, stride)

    def maximum_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the maxima, and the index of each in its channel, or -1 for an empty window."""
        padded = self.padded(x, _lowest(x))
        y, indices = F.max_pool2d_with_indices(padded, self.pair("kernel"), self.pair("stride"))
        # torch's indices count the padding, and Caffe's do not.
        unpadded = torch.arange(x.shape[2] * x.shape[3], device=x.device, dtype=x.dtype)
        to_unpadded = self.padded(unpadded.view(x.shape[2:]), -1).flatten()
        return y, to_unpadded[indices]

    def average(self, x: Tensor) -> Tensor:
        """Averages each window, and avoids two forms of avg_pool2d whose gradients are wrong.

        CUDA's kernel for channels-last images misplaces the gradient if it is given padding. The
        compiler divides an overhanging window by the whole kernel if count_include_pad is set.
        """
        kernel = self.pair("kernel")
        stride = self.pair("stride")
        is_cut_short = self.is_cut_short
        if self.matches_torch and not any(self.pair("pad")):
            return F.avg_pool2d(x, kernel, stride, ceil_mode=is_cut_short, count_include_pad=False)
        means = F.avg_pool2d(self.padded(x, 0), kernel, stride)
        if not is_cut_short:
            return means
        # Caffe divides by the part of the window that lies within the padded image.
        areas = torch.outer(self.rows.lengths(x.device), self.columns.lengths(x.device))
        exact = torch.promote_types(x.dtype, torch.float32)
        shares = areas.to(exact) / (kernel[0] * kernel[1])
        return means / shares.to(x.dtype)

    def stochastic(self, x: Tensor, training: bool) -> Tensor:
        """Draws a value from each window, with a probability in proportion to the value.

        Outside training it returns the expectation of that draw.
        """
        windows = sliding_windows(self.padded(x, 0), 2, self.rows.kernel, self.rows.stride)
        windows = sliding_windows(windows, 3, self.columns.kernel, self.columns.stride).flatten(4)
        if not training:
            totals = windows.sum(4)
            return windows.square().sum(4) / totals.masked_fill(totals == 0, 1)
        running_sums = windows.detach().cumsum(4)
        draws = (1 - torch.rand_like(running_sums[..., :1])) * running_sums[..., -1:]
        chosen = (running_sums >= draws).byte().argmax(4, keepdim=True)
        return windows.gather(4, chosen)[..., 0]


def _lowest(x: Tensor) -> float:
    """Caffe's maximum of an empty window, or the nearest value that the type of `x` holds."""
    return max(-FLT_MAX, torch.finfo(x.dtype).min)
