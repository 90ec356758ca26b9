"""Passes a task's loss through torch's compiler."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.errors import first_line


def compile_loss(function: Callable[..., Any], note: Callable[[str], object]) -> Callable[..., Any]:
    """A part that cannot be compiled runs eagerly, after a `note` that says why."""

    def compile_graph(graph: torch.fx.GraphModule, example: list[Any]) -> Any:
        for node in graph.graph.find_nodes(op="call_function", target=F.avg_pool2d):
            node.target = _average_pool_or_torchs
        graph.recompile()
        try:
            return torch._inductor.compile(graph, example)
        except Exception as error:
            note(f"The step runs eagerly: it could not be compiled ({first_line(error)[:200]}).")
            return graph.forward

    return torch.compile(function, backend=compile_graph)


def _average_pool_or_torchs(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """It has the arguments of `F.avg_pool2d`."""
    sizes = [_as_list(each) for each in (kernel_size, stride or kernel_size, padding)]
    arguments: Any = (input, *sizes, ceil_mode, count_include_pad, divisor_override)
    means = average_pool(*arguments)
    return F.avg_pool2d(*arguments) if means is NotImplemented else means


def _as_list(size: int | Sequence[int]) -> list[int]:
    return list(size) if isinstance(size, Sequence) else [size]


def average_pool(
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
    # One size may stand for both axes, but the compiler's backward pass needs two.
    kernel = [kernel[0], kernel[-1]]
    stride = [stride[0], stride[-1]] if stride else kernel
    padded = F.pad(x, (padding[-1], padding[-1], padding[0], padding[0]))
    means = torch.ops.aten.avg_pool2d(
        padded, kernel, stride, padding=[0, 0], ceil_mode=ceil_mode, count_include_pad=False
    )
    # When torch pads, it drops a window that starts in the padding at the far end.
    rows = math.ceil((x.shape[-2] + padding[0]) / stride[0])
    columns = math.ceil((x.shape[-1] + padding[-1]) / stride[-1])
    return means[..., :rows, :columns]
