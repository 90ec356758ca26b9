"""The Pooling and SPP layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import read_pair, require, require_images
from sparkdl.models.caffe.layers.pooling_windows import Pool
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("Pooling", reads="pooling_param")
class Pooling(Layer):
    top_can_be_overwritten = True

    def setup(self) -> None:
        param = self.proto.pooling_param
        self.param = param
        self.top_count = (1, 2 if param.pool == param.MAX else 1)
        self.kernel = read_pair(param, "kernel_size", "kernel")
        self.stride = read_pair(param, "stride", "stride")
        self.pad = read_pair(param, "pad", "pad")
        self.round_up = param.round_mode == param.CEIL and param.ceil_mode
        if param.HasField("round_mode") and param.HasField("ceil_mode"):
            require(
                param.ceil_mode == (param.round_mode == param.CEIL),
                "its round_mode and its ceil_mode disagree. Keep one.",
            )
        require(all(self.stride), "stride must be 1 or more.")
        if param.global_pooling:
            require(
                self.kernel == (0, 0) and self.stride == (1, 1) and self.pad == (0, 0),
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
        top = bottoms[0][:2] + self._pool(bottoms[0]).pair("count")
        return [top] * len(self.proto.top)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        pool = self._pool(x.shape)
        if len(self.proto.top) == 2:
            return pool.maximum_and_mask(x)
        return pool.apply(x, self.param.pool, self.in_training)


@layer_type("SPP", reads="spp_param")
class SPP(Layer):
    """Spatial pyramid pooling: pools into 1 x 1, 2 x 2, 4 x 4 and more bins, and joins them."""

    def setup(self) -> None:
        self.param = self.proto.spp_param
        height = self.param.pyramid_height
        require(1 <= height <= 16, f"pyramid_height is {height}. It must be 1 to 16.")
        if self.param.pool == self.param.STOCHASTIC:
            self.precision = Precision.FLOAT32

    def _pools(self, shape: Shape) -> list[Pool]:
        height, width = shape[2:4]
        sizes = (height, width)
        pools = []
        for level in range(self.param.pyramid_height):
            bins = 2**level
            kernel = ((height + bins - 1) // bins, (width + bins - 1) // bins)
            pad = ((kernel[0] * bins - height + 1) // 2, (kernel[1] * bins - width + 1) // 2)
            require(
                pad[0] < kernel[0] and pad[1] < kernel[1],
                f"its input of {format_shape(sizes)} is too small for {bins} x {bins} bins. Lower "
                "pyramid_height.",
            )
            require(
                self.param.pool != self.param.STOCHASTIC or not any(pad),
                f"STOCHASTIC needs {bins} to divide the sizes of its input, {format_shape(sizes)}.",
            )
            pools.append(Pool.over(sizes, kernel, stride=kernel, pad=pad))
        return pools

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        shape = bottoms[0]
        require_images(shape)
        counts = [pool.rows.count * pool.columns.count for pool in self._pools(shape)]
        if len(counts) == 1:
            return [(*shape[:2], 1, 1)]
        return [(shape[0], shape[1] * sum(counts))]

    def forward(self, x: Tensor) -> Tensor:
        levels = [pool.apply(x, self.param.pool, self.in_training) for pool in self._pools(x.shape)]
        if len(levels) == 1:
            return levels[0]
        return torch.cat([level.flatten(1) for level in levels], 1)
