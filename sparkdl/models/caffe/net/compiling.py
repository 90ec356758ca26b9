"""Compiles a function that runs a net, with torch.compile."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.models.caffe.layers.base import Layer

T = TypeVar("T")
Function = Callable[[dict[str, Tensor]], T]


def is_repeatable(layer: Layer) -> bool:
    """Whether its work is a fixed series of operations on tensors, which can be recorded."""
    if layer.proto.type in ("Python", "Filter", "HDF5Output"):
        return False
    return not (layer.carries_state or layer.traced)


def compile_function(function: Function[T], example: dict[str, Tensor]) -> Function[T]:
    """Returns a compiled `function`, which takes inputs of the example's shapes.

    It is traced first, because the compiler cannot follow Python through protobuf messages. Tracing
    calls `function` once.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    replacements = {torch.ops.aten.avg_pool2d.default: _average_pool}
    # The lambda hides the `self` of a method, which the tracer would count as an argument.
    traced = make_fx(lambda given: function(given), replacements)(example)
    compiled: Function[T] = torch.compile(traced, dynamic=False)
    return compiled


def _average_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Replaces avg_pool2d, which a user's module may call, with a form that compiles correctly.

    With both ceil_mode and count_include_pad, the compiled backward pass divides an overhanging
    window by the whole kernel. For large windows it calls CUDA's channels-last kernel, which is
    wrong if it pads. Padding beforehand gives the same means and avoids both.
    """
    is_at_risk = count_include_pad and (ceil_mode or any(padding))
    if divisor_override or not is_at_risk:
        return NotImplemented
    stride = stride or kernel
    padded = F.pad(x, (padding[-1], padding[-1], padding[0], padding[0]))
    means = torch.ops.aten.avg_pool2d(
        padded, kernel, stride, padding=[0, 0], ceil_mode=ceil_mode, count_include_pad=False
    )
    # When torch pads, it drops a window that starts in the padding at the far end.
    rows = math.ceil((x.shape[-2] + padding[0]) / stride[0])
    columns = math.ceil((x.shape[-1] + padding[-1]) / stride[-1])
    return means[..., :rows, :columns]
