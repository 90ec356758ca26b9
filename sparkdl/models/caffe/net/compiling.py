"""Compiles a function that runs a net, with torch.compile."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from sparkdl.engine.compiling import average_pool
from sparkdl.models.caffe.layers.base import Layer

T = TypeVar("T")
Function = Callable[[dict[str, Tensor]], T]


def is_repeatable(layer: Layer) -> bool:
    """Whether its work is a fixed series of operations on tensors, which can be recorded."""
    if layer.proto.type == "HDF5Output":
        return False
    return not (layer.reads_values or layer.carries_state or layer.traced)


def compile_function(function: Function[T], example: dict[str, Tensor]) -> Function[T]:
    """Returns a compiled `function`, which takes inputs of the example's shapes.

    It is traced first, because the compiler cannot follow Python through protobuf messages. Tracing
    calls `function` once.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    replacements = {torch.ops.aten.avg_pool2d.default: average_pool}
    # The lambda hides the `self` of a method, which the tracer would count as an argument.
    traced = make_fx(lambda given: function(given), replacements)(example)
    compiled: Function[T] = torch.compile(traced, dynamic=False)
    return compiled
