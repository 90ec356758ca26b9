"""Pooling with Caffe's geometry: sizes round up, and averages count the padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import (
    FLT_MAX,
    Layer,
    layer_type,
    require,
    require_images,
    sliding_windows,
)
from sparkdl.models.caffe.layers.precision import Precision

Pair = tuple[int, int]


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    count: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image. Negative if it stops short."""
        return (self.count - 1) * self.stride + self.kernel - self.pad - self.size

    def lengths(self, device: torch.device) -> Tensor:
        """The length of each window within the padded image. Caffe divides even by 0."""
        starts = torch.arange(self.count, device=device) * self.stride
        return (self.size + 2 * self.pad - starts).clamp(max=self.kernel)


@dataclass(frozen=True)
class Pool:
    """A pooling of images of one size."""

    rows: Sweep
    columns: Sweep
    round_up: bool

    @staticmethod
    @lru_cache(maxsize=1024)
    def over(sizes: Pair, kernel: Pair, stride: Pair, pad: Pair, round_up: bool = True) -> "Pool":
        sweeps = []
        for n, k, s, p in zip(sizes, kernel, stride, pad, strict=True):
            count = (n + 2 * p - k + (s - 1) * round_up) // s + 1
            # Caffe drops a last window that starts past the image only if there is padding.
            count -= any(pad) and (count - 1) * s >= n + p
            sweeps.append(Sweep(n, k, s, p, count))
        require(
            all(sweep.count > 0 for sweep in sweeps),
            f"its kernel is {format_shape(kernel)}, but its input is only {format_shape(sizes)}. "
            "Use larger images, a smaller kernel, or global_pooling.",
        )
        return Pool(sweeps[0], sweeps[1], round_up)

    def pair(self, name: str) -> Pair:
        return getattr(self.rows, name), getattr(self.columns, name)

    @property
    def native(self) -> bool:
        """Whether torch's own padding and rounding give the same windows."""
        # Other runtimes round otherwise, so an export spells the padding out.
        if torch.compiler.is_exporting() and any(
            each.overhang > each.pad for each in (self.rows, self.columns)
        ):
            return False
        return all(
            2 * each.pad <= each.kernel <= each.size + 2 * each.pad and each.overhang < each.kernel
            for each in (self.rows, self.columns)
        )

    def padded(self, x: Tensor, value: float) -> Tensor:
        edges = (self.columns.pad, self.columns.overhang, self.rows.pad, self.rows.overhang)
        return F.pad(x, edges, value=value)

    def apply(self, x: Tensor, method: int, training: bool) -> Tensor:
        if method == pb.PoolingParameter.STOCHASTIC:
            return self.stochastic(x, training)
        return self.average(x) if method == pb.PoolingParameter.AVE else self.maximum(x)

    def maximum(self, x: Tensor) -> Tensor:
        kernel, stride = self.pair("kernel"), self.pair("stride")
        if self.native:
            return F.max_pool2d(x, kernel, stride, self.pair("pad"), ceil_mode=self.round_up)
        return F.max_pool2d(self.padded(x, _lowest(x)), kernel, stride)

    def maximum_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mask holds each maximum's place in its channel, or -1 for an empty window."""
        padded = self.padded(x, _lowest(x))
        y, at = F.max_pool2d_with_indices(padded, self.pair("kernel"), self.pair("stride"))
        places = torch.arange(x.shape[2] * x.shape[3], device=x.device, dtype=x.dtype)
        return y, self.padded(places.view(x.shape[2:]), -1).flatten()[at]

    def average(self, x: Tensor) -> Tensor:
        """Avoids two forms of avg_pool2d whose gradients are wrong.

        CUDA's kernel for channels-last images misplaces the gradient if it is given padding. The
        compiler divides an overhanging window by the whole kernel if count_include_pad is set.
        """
        kernel, stride = self.pair("kernel"), self.pair("stride")
        is_cut_short = any(each.overhang > each.pad for each in (self.rows, self.columns))
        if self.native and not any(self.pair("pad")):
            return F.avg_pool2d(x, kernel, stride, ceil_mode=is_cut_short, count_include_pad=False)
        means = F.avg_pool2d(self.padded(x, 0), kernel, stride)
        if not is_cut_short:
            return means
        areas = torch.outer(self.rows.lengths(x.device), self.columns.lengths(x.device))
        exact = torch.promote_types(x.dtype, torch.float32)
        shares = areas.to(exact) / (kernel[0] * kernel[1])
        return means / shares.to(x.dtype)

    def stochastic(self, x: Tensor, training: bool) -> Tensor:
        """Picks a value with probability in proportion to it. Out of training: the expectation."""
        windows = sliding_windows(self.padded(x, 0), 2, self.rows.kernel, self.rows.stride)
        windows = sliding_windows(windows, 3, self.columns.kernel, self.columns.stride).flatten(4)
        if not training:
            totals = windows.sum(4)
            return windows.square().sum(4) / totals.masked_fill(totals == 0, 1)
        running = windows.detach().cumsum(4)
        draws = (1 - torch.rand_like(running[..., :1])) * running[..., -1:]
        return windows.gather(4, (running >= draws).byte().argmax(4, keepdim=True))[..., 0]


@layer_type("Pooling", reads="pooling_param")
class Pooling(Layer):
    top_is_scratch = True

    def setup(self) -> None:
        self.param = param = self.proto.pooling_param
        self.top_count = (1, 2 if param.pool == param.MAX else 1)
        self.kernel = _read_pair(param, "kernel_size", "kernel")
        self.stride = _read_pair(param, "stride", "stride")
        self.pad = _read_pair(param, "pad", "pad")
        self.round_up = param.round_mode == param.CEIL and param.ceil_mode
        require(
            not (param.HasField("round_mode") and param.HasField("ceil_mode"))
            or param.ceil_mode == (param.round_mode == param.CEIL),
            "its round_mode and its ceil_mode disagree. Keep one.",
        )
        require(all(self.stride), "stride must be 1 or more.")
        if param.global_pooling:
            require(
                (self.kernel, self.stride, self.pad) == ((0, 0), (1, 1), (0, 0)),
                "global_pooling takes no kernel size, stride or pad. Remove them.",
            )
        else:
            require(all(self.kernel), "it needs kernel_size, or kernel_h and kernel_w.")
            require(
                all(pad < size for pad, size in zip(self.pad, self.kernel, strict=True)),
                "pad must be smaller than the kernel.",
            )
        require(param.pool != param.STOCHASTIC or not any(self.pad), "STOCHASTIC takes no pad.")
        has_mask = len(self.proto.top) == 2
        if has_mask or param.pool == param.STOCHASTIC:
            self.precision = Precision.FLOAT32

    def _pool(self, shape: Shape) -> Pool:
        sizes = (shape[2], shape[3])
        kernel = sizes if self.param.global_pooling else self.kernel
        return Pool.over(sizes, kernel, self.stride, self.pad, self.round_up)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_images(bottoms[0])
        return [bottoms[0][:2] + self._pool(bottoms[0]).pair("count")] * len(self.proto.top)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        pool = self._pool(x.shape)
        if len(self.proto.top) == 2:
            return pool.maximum_and_mask(x)
        return pool.apply(x, self.param.pool, self.in_training)


@layer_type("SPP", reads="spp_param")
class SPP(Layer):
    def setup(self) -> None:
        self.param = self.proto.spp_param
        height = self.param.pyramid_height
        require(1 <= height <= 16, f"pyramid_height is {height}. It must be 1 to 16.")
        if self.param.pool == self.param.STOCHASTIC:
            self.precision = Precision.FLOAT32

    def _pools(self, shape: Shape) -> list[Pool]:
        pools, sizes = [], (shape[2], shape[3])
        for bins in (1 << level for level in range(self.param.pyramid_height)):
            kernel = (-(-sizes[0] // bins), -(-sizes[1] // bins))
            pad = ((kernel[0] * bins - sizes[0] + 1) // 2, (kernel[1] * bins - sizes[1] + 1) // 2)
            require(
                pad[0] < kernel[0] and pad[1] < kernel[1],
                f"its input of {format_shape(sizes)} is too small for {bins} x {bins} bins. Lower "
                "pyramid_height.",
            )
            require(
                self.param.pool != self.param.STOCHASTIC or not any(pad),
                f"STOCHASTIC needs {bins} to divide the sizes of its input, {format_shape(sizes)}.",
            )
            pools.append(Pool.over(sizes, kernel, kernel, pad))
        return pools

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_images(shape := bottoms[0])
        counts = [each.rows.count * each.columns.count for each in self._pools(shape)]
        return [(shape[0], shape[1] * sum(counts)) if len(counts) > 1 else (*shape[:2], 1, 1)]

    def forward(self, x: Tensor) -> Tensor:
        levels = [each.apply(x, self.param.pool, self.in_training) for each in self._pools(x.shape)]
        return torch.cat([each.flatten(1) for each in levels], 1) if levels[1:] else levels[0]


def _lowest(x: Tensor) -> float:
    """Caffe's maximum of an empty window, or the nearest value that the type of `x` holds."""
    return max(-FLT_MAX, torch.finfo(x.dtype).min)


def _read_pair(param: pb.PoolingParameter, name: str, stem: str) -> Pair:
    given = {field.name for field, _ in param.ListFields()} & {name, f"{stem}_h", f"{stem}_w"}
    # Caffe passes over a lone kernel_h or kernel_w beside kernel_size.
    if given <= {name} or (name == "kernel_size" and name in given and len(given) == 2):
        return getattr(param, name), getattr(param, name)
    require(
        given == {f"{stem}_h", f"{stem}_w"}, f"give either {name}, or both {stem}_h and {stem}_w."
    )
    return getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")
