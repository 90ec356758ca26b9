"""Joins neighbouring layers where one pass over the memory gives the same values as several."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.models.caffe.layers.activations import ReLU
from sparkdl.models.caffe.layers.arithmetic import Scale
from sparkdl.models.caffe.layers.base import Layer
from sparkdl.models.caffe.layers.convolution import Convolution
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.normalization import BatchNorm
from sparkdl.models.caffe.layers.operations import channels_last
from sparkdl.models.caffe.layers.pooling import Pooling
from sparkdl.models.caffe.layers.precision import at_least_float32, without_autocast
from sparkdl.models.caffe.net.folding import faster_twin
from sparkdl.models.caffe.net.graph import Node, Slot
from sparkdl.user_code import running


def fuse(nodes: Sequence[Node], kept: set[Slot], final: bool) -> list[Node]:
    """`final` says that the weights will not change, and that no gradient is wanted."""
    readers = Counter(slot for node in nodes for slot in node.bottoms)
    fused: list[Node] = []
    for node in nodes:
        last = fused[-1] if fused else node
        chained = last.tops == node.bottoms and len(last.tops) == len(node.tops) == 1
        private = chained and readers[last.tops[0]] == 1 and last.tops[0] not in kept
        if (
            private
            and not (_is_special(last) or _is_special(node))
            and (layer := _joined(last.layer, node.layer))
        ):
            fused[-1] = replace(last, layer=layer, tops=node.tops)
            continue
        plain = type(node.layer) is Convolution and len(node.tops) == 1 and not _is_special(node)
        if (
            final
            and plain
            and isinstance(node.layer, Convolution)
            and node.layer.blobs[0].dim() == 4
            and all(node.layer.param.dilation)
        ):
            weight, *bias = node.layer.blobs
            node = replace(
                node, layer=FinalConvolution(node.layer, weight, bias[0] if bias else None)
            )
        elif final and isinstance(node.layer, ModuleLayer) and not node.layer.in_training:
            node = replace(node, layer=FinalModule(node.layer))
        fused.append(node)
    return fused


def _is_special(node: Node) -> bool:
    return bool(node.layer.proto.propagate_down) or node.layer.traced


def _joined(first: Layer, second: Layer) -> Layer | None:
    plain_relu = isinstance(second, ReLU) and not second.slope
    if isinstance(first, FinalConvolution) and not first.rectifies and first.source.param.axis == 1:
        if isinstance(second, BatchNorm) and not second.uses_batch:
            mean, variance = second.moments()
            factor = (variance + second.param.eps).rsqrt()
            return first.scaled(factor, -mean * factor)
        if isinstance(second, Scale) and _is_per_channel(second):
            return first.scaled(*second.blobs)
        if plain_relu:
            return FinalConvolution(first.source, first.weight, first.bias, rectifies=True)
    if isinstance(first, BatchNorm) and isinstance(second, Scale) and _is_per_channel(second):
        return ScaledNorm(first, second)
    if (
        isinstance(first, ReLU)
        and not first.slope
        and isinstance(second, Pooling)
        and second.param.pool == second.param.MAX
        and not _may_have_empty_windows(second)
    ):
        return PoolThenRectify(first, second)
    return None


def _may_have_empty_windows(pooling: Pooling) -> bool:
    """The maximum of an empty window is negative even after a ReLU."""
    if pooling.param.global_pooling:
        return False
    return any(step > size for step, size in zip(pooling.stride, pooling.kernel, strict=True))


def _is_per_channel(scale: Scale) -> bool:
    return scale.param.axis == 1 and scale.param.num_axes == 1 and len(scale.proto.bottom) == 1


class Fused(Layer):
    """It stands in the place of its first layer, and owns no tensors."""

    top_can_be_overwritten = True

    def __init__(self, first: Layer) -> None:
        torch.nn.Module.__init__(self)
        self.precision = first.precision
        self.proto, self.blob_shapes, self.top_shapes = first.proto, [], first.top_shapes  # type: ignore[method-assign]


class ScaledNorm(Fused):
    def __init__(self, norm: BatchNorm, scale: Scale) -> None:
        super().__init__(norm)
        self.norm, self.scale = norm, scale

    def forward(self, x: Tensor) -> Tensor:
        scale, *bias = self.scale.blobs
        return self.norm.normalize(x, scale, bias[0] if bias else None)


class PoolThenRectify(Fused):
    """The two commute, and there are fewer values after the pooling."""

    top_can_be_overwritten = False

    def __init__(self, relu: ReLU, pooling: Pooling) -> None:
        super().__init__(relu)
        self.pooling = pooling

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.pooling(x), inplace=True)


class FinalModule(Fused):
    top_can_be_overwritten = False

    def __init__(self, source: ModuleLayer) -> None:
        super().__init__(source)
        self.source, self._tried = source, False
        self.twin: torch.nn.Module | None = None

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        source = self.source
        if not self._tried and all(x.dim() == 4 for x in bottoms):
            # Noise, since real images might be blank. The twin is then the same for every
            # partition.
            draws = torch.Generator().manual_seed(0)
            noise = [torch.randn(2, *x.shape[1:], generator=draws) for x in bottoms]
            trial = [each.to(at_least_float32(x)) for each, x in zip(noise, bottoms, strict=True)]
            source.set_mode()
            # Rounding to bfloat16 would make every twin look wrong.
            with without_autocast(bottoms[0].device):
                self.twin = faster_twin(source.module, trial, source.tops)
            self._tried = True
        if self.twin is None:
            return source.forward(*bottoms)
        with running(source.label):
            return source.tops(
                self.twin(*(x.clone(memory_format=torch.channels_last) for x in bottoms))
            )


class FinalConvolution(Fused):
    """With any BatchNorm, Scale and ReLU folded in, and its weights in the kernel's own layout."""

    def __init__(
        self,
        source: Convolution,
        weight: Tensor,
        bias: Tensor | None = None,
        rectifies: bool = False,
    ) -> None:
        super().__init__(source)
        self.source, self.rectifies = source, rectifies
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._packed: Tensor | None = None

    def scaled(self, factor: Tensor, offset: Tensor | None = None) -> "FinalConvolution":
        bias = torch.zeros_like(factor) if self.bias is None else self.bias * factor
        return FinalConvolution(
            self.source,
            self.weight * factor.view(-1, 1, 1, 1),
            bias if offset is None else bias + offset,
        )

    def forward(self, x: Tensor) -> Tensor:
        window = self.source.window(2)
        if x.dim() != 4:
            lead = x.shape[:-3]
            y = self.forward(x.reshape(-1, *x.shape[-3:]))
            return y.reshape(*lead, *y.shape[1:])
        if not (
            x.is_cpu and x.numel() and torch.backends.mkldnn.is_available()
        ) or torch.is_autocast_enabled("cpu"):
            y = self.source.compute(x, self.weight, self.bias, window)
            return F.relu(y, inplace=True) if self.rectifies else y
        # The operators that torch.compile uses for the same purpose.
        x, ops = channels_last(window.extended(x)), torch.ops.mkldnn
        geometry = (window.pad, window.stride, window.dilation, self.source.param.group)
        if self._packed is None:
            self._packed = ops._reorder_convolution_weight(self.weight, *geometry, x.shape)
        after = "relu" if self.rectifies else "none"
        top: Tensor = ops._convolution_pointwise(
            x, self._packed, self.bias, *geometry, after, [], ""
        )
        return top
