"""Joins neighbouring layers where one pass over the memory gives the same values as several."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sparkdl.models.caffe.layers.activations import ReLU
from sparkdl.models.caffe.layers.arithmetic import Scale
from sparkdl.models.caffe.layers.base import Layer
from sparkdl.models.caffe.layers.bn import BN
from sparkdl.models.caffe.layers.convolution import Convolution, Deconvolution
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.normalization import BatchNorm
from sparkdl.models.caffe.layers.pooling import Pooling
from sparkdl.models.caffe.net.fused_layers import (
    FinalConvolution,
    FinalModule,
    PoolThenRectify,
    ScaledNorm,
)
from sparkdl.models.caffe.net.graph import Node, Slot


def fuse(nodes: Sequence[Node], kept: set[Slot], final: bool) -> list[Node]:
    """Returns nodes that give the same values in the slots `kept`, with some layers joined.

    `final` says that the weights will not change, and that no gradient is wanted.
    """
    readers = Counter(slot for node in nodes for slot in node.bottoms)
    fused: list[Node] = []
    for node in nodes:
        if fused and _may_join(fused[-1], node, readers, kept):
            joined = _joined(fused[-1].layer, node.layer)
            if joined is not None:
                fused[-1] = replace(fused[-1], layer=joined, tops=node.tops)
                continue
        fused.append(_for_final_weights(node) if final else node)
    return fused


def _may_join(first: Node, second: Node, readers: Counter[Slot], kept: set[Slot]) -> bool:
    """Whether one value passes from `first` to `second`, and nothing else needs that value."""
    if first.tops != second.bottoms or len(first.tops) != 1 or len(second.tops) != 1:
        return False
    (between,) = first.tops
    if readers[between] != 1 or between in kept:
        return False
    return not (_must_run_as_written(first) or _must_run_as_written(second))


def _for_final_weights(node: Node) -> Node:
    """Replaces the node's layer if it has a faster form for weights that do not change."""
    layer = node.layer
    if isinstance(layer, ModuleLayer) and not layer.in_training:
        return replace(node, layer=FinalModule(layer))
    if not isinstance(layer, Convolution) or isinstance(layer, Deconvolution):
        return node
    if len(node.tops) != 1 or _must_run_as_written(node):
        return node
    weight, *bias = layer.blobs
    if weight.dim() != 4 or not all(layer.param.dilation):
        return node
    return replace(node, layer=FinalConvolution(layer, weight, bias[0] if bias else None))


def _must_run_as_written(node: Node) -> bool:
    """A fused layer would lose the layer's `propagate_down` and its lines of `debug_info`."""
    return bool(node.layer.proto.propagate_down) or node.layer.traced


def _joined(first: Layer, second: Layer) -> Layer | None:
    """Returns one layer that does the work of both, or None if there is no such layer."""
    if isinstance(first, FinalConvolution) and not first.rectifies and first.source.param.axis == 1:
        if isinstance(second, BatchNorm) and not second.uses_batch:
            mean, variance = second.moments()
            factor = (variance + second.param.eps).rsqrt()
            return first.scaled(factor, -mean * factor)
        if isinstance(second, BN) and not second.uses_batch:
            return first.scaled(*second.factor_and_offset())
        if isinstance(second, Scale) and _is_per_channel(second):
            return first.scaled(*second.blobs)
        if isinstance(second, ReLU) and not second.slope:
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
