"""Speeds up a user's module whose weights are final, and checks that its results stay the same."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def faster_twin(
    module: nn.Module, inputs: Sequence[Tensor], tops: Callable[[object], Sequence[Tensor]]
) -> nn.Module | None:
    """A copy for channels-last images, with each BatchNorm folded into the convolution before it.

    No graph says whether anything else reads a convolution's output, so a trial on `inputs` does.
    """
    with suppress(Exception), torch.no_grad():
        expected = tops(module(*map(torch.clone, inputs)))
        twin = copy.deepcopy(module)
        pairs = _adjacent(twin, inputs)
        for convolution, norm in pairs:
            parts: list[Any] = [twin.get_submodule(convolution), twin.get_submodule(norm)]
            twin.set_submodule(convolution, fuse_conv_bn_eval(*parts))
            twin.set_submodule(norm, nn.Identity())
        twin.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        found = tops(twin(*(x.clone(memory_format=torch.channels_last) for x in inputs)))
        if all(
            (a - b).abs().max() <= 1e-4 * a.abs().max()
            for a, b in zip(expected, found, strict=True)
        ):
            return twin
    return None


def _adjacent(module: nn.Module, inputs: Sequence[Tensor]) -> list[tuple[str, str]]:
    names = {
        each: name
        for name, each in module.named_modules()
        if type(each) in (nn.Conv2d, nn.BatchNorm2d)
    }
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    hooks = [
        each.register_forward_hook(lambda part, given, made: calls.append((part, given[0], made)))
        for each in names
    ]
    module(*map(torch.clone, inputs))
    for hook in hooks:
        hook.remove()
    counts = Counter(part for part, _, _ in calls)
    return [
        (names[first], names[second])
        for (first, _, made), (second, given, _) in pairwise(calls)
        if made is given
        and isinstance(first, nn.Conv2d)
        and isinstance(second, nn.BatchNorm2d)
        and counts[first] == counts[second] == 1
        and second.track_running_stats
    ]
