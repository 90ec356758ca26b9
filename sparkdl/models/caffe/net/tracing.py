"""Logs the mean magnitude of every blob and gradient, in the lines of Caffe's `debug_info`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparkdl.models.caffe.net.graph import Node


def watch_bottoms(
    node: Node, bottoms: Sequence[Tensor], write: Callable[[str], object]
) -> list[Tensor]:
    """Returns views of the bottoms, which log the gradients that this layer alone gives them."""
    aliases = [bottom.view_as(bottom) for bottom in bottoms]
    for name, alias in zip(node.layer.proto.bottom, aliases, strict=True):
        _on_gradient(alias, f"Layer {node.name}, bottom blob {name}", write)
    return aliases


def report_layer(node: Node, tops: Sequence[Tensor], write: Callable[[str], object]) -> None:
    """Logs the layer's tops and weights now, and its weights' gradients when they come."""
    for name, top in zip(node.layer.proto.top or [node.name], tops, strict=False):
        write(f"[Forward] Layer {node.name}, top blob {name} data: {_magnitude(top)}")
    for index, blob in enumerate(node.layer.stored_blobs):
        write(f"[Forward] Layer {node.name}, param blob {index} data: {_magnitude(blob)}")
        _on_gradient(blob, f"Layer {node.name}, param blob {index}", write)


def describe_totals(weights: Tensor, gradients: Tensor) -> str:
    def norms(order: int) -> str:
        return f"{float(weights.norm(order)):.6g}, {float(gradients.norm(order)):.6g}"

    return f"[Backward] All net params (data, diff): L1 norm = ({norms(1)}); L2 norm = ({norms(2)})"


def _on_gradient(tensor: Tensor, what: str, write: Callable[[str], object]) -> None:
    """Logs the tensor's next gradient, and no later one."""

    def report(gradient: Tensor) -> None:
        handle.remove()
        write(f"[Backward] {what} diff: {_magnitude(gradient)}")

    if tensor.requires_grad and torch.is_grad_enabled():
        handle = tensor.register_hook(report)


def _magnitude(tensor: Tensor) -> str:
    return f"{float(tensor.detach().float().abs().mean()):.6g}"
