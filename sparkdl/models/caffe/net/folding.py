"""Speeds up a user's module whose weights are final, and checks that its results stay the same."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def optimized_copy(
    module: nn.Module, inputs: Sequence[Tensor], tops: Callable[[object], Sequence[Tensor]]
) -> nn.Module | None:
    """Returns a channels-last copy, with each BatchNorm folded into the convolution before it.

    Folding is wrong if anything else reads the convolution's output, and a module has no graph to
    tell that. So the copy is tried on `inputs`, and the result is None if it fails or gives other
    values. `tops` turns what the module returns into tensors.
    """
    with suppress(Exception), torch.no_grad():
        expected = tops(module(*map(torch.clone, inputs)))
        optimized = copy.deepcopy(module)
        pairs = _foldable_pairs(optimized, inputs)
        for convolution, norm in pairs:
            parts: list[Any] = [optimized.get_submodule(convolution), optimized.get_submodule(norm)]
            optimized.set_submodule(convolution, fuse_conv_bn_eval(*parts))
            optimized.set_submodule(norm, nn.Identity())
        optimized.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        channels_last_inputs = [x.clone(memory_format=torch.channels_last) for x in inputs]
        found = tops(optimized(*channels_last_inputs))
        if all(_is_close(*pair) for pair in zip(expected, found, strict=True)):
            return optimized
    return None


def _is_close(expected: Tensor, found: Tensor) -> bool:
    return bool((expected - found).abs().max() <= 1e-4 * expected.abs().max())


class _Call(NamedTuple):
    """One call of a submodule in a forward pass."""

    module: nn.Module
    input: Tensor
    output: Tensor


def _foldable_pairs(module: nn.Module, inputs: Sequence[Tensor]) -> list[tuple[str, str]]:
    """Runs the module, and names each Conv2d whose output goes straight into a BatchNorm2d."""
    names = {
        part: name
        for name, part in module.named_modules()
        if type(part) in (nn.Conv2d, nn.BatchNorm2d)
    }
    calls: list[_Call] = []

    def record(part: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_Call(part, arguments[0], output))

    hooks = [part.register_forward_hook(record) for part in names]
    module(*map(torch.clone, inputs))
    for hook in hooks:
        hook.remove()

    call_counts = Counter(call.module for call in calls)
    pairs = []
    for first, second in pairwise(calls):
        if (
            first.output is second.input
            and isinstance(first.module, nn.Conv2d)
            and isinstance(second.module, nn.BatchNorm2d)
            and call_counts[first.module] == call_counts[second.module] == 1
            and second.module.track_running_stats
        ):
            pairs.append((names[first.module], names[second.module]))
    return pairs
