"""Runs a convolutional model the fast way for as long as that gives what the plain way gives."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparkdl.engine.inference.convolution import Convolver
from sparkdl.engine.inference.deferral import Deferral, computed
from sparkdl.engine.inference.limits import MOST_PRIVATE_BYTES
from sparkdl.engine.seeds import host_generators_restored
from sparkdl.engine.tf32 import tf32_allowed

#: How far the trial's two results may lie apart, as a share of their length. The first is for
#: float32, and the second for autocast.
_EXACT_TOLERANCE = 1e-4
_ROUGH_TOLERANCE = 0.2

#: It takes N x C x H x W images, and gives a tensor or a nest of tensors.
Forward = Callable[[Tensor], Any]


def may_gain(module: nn.Module) -> bool:
    """Whether it has convolutions, and no part that torch.compile works on already."""
    parts = list(module.modules())
    return any(isinstance(each, nn.Conv2d) for each in parts) and not any(map(_is_compiled, parts))


def _is_compiled(part: nn.Module) -> bool:
    """torch.compile may have been given the module or its `forward`."""
    if hasattr(part, "_orig_mod") or part._compiled_call_impl:
        return True
    return hasattr(getattr(part, "forward", None), "_torchdynamo_orig_callable")


class FastPass:
    """Convolutions run channels-last, with their batch norms folded in and their weights packed.

    A pass that fails, as one that calls `view` may, or that meets a hazard, is repeated the plain
    way, and so are all later ones. So `forward` must bear being called again.
    """

    def __init__(self, most_kept_bytes: int = MOST_PRIVATE_BYTES) -> None:
        self._most_kept_bytes = most_kept_bytes
        self._convolver = Convolver(most_kept_bytes)
        self._immediate: set[int] = set()
        #: It is None until the trial.
        self.is_in_use: bool | None = None

    def run(self, forward: Forward, images: Tensor) -> Any:
        """`forward` is the same function in each call. Gradients must be off."""
        if self.is_in_use is None:
            self.is_in_use = images.device.type in ("cpu", "cuda") and self._try(forward, images)
        if not self.is_in_use:
            return forward(images)
        result = _attempt(forward, images, Deferral(self._convolver, self._immediate))
        if result is None:
            # If this fails too, the batch is at fault, and the next one may go the fast way.
            result = forward(images)
            self.is_in_use = False
            self._convolver = Convolver(0)
        return result

    def _try(self, forward: Forward, images: Tensor) -> bool:
        """The trial is on noise, since real images might be blank, and differ by partition."""
        draws = torch.Generator().manual_seed(0)
        noise = torch.randn(images[:2].shape, generator=draws).to(images)
        devices = [images.device] if images.is_cuda else []
        with host_generators_restored(), torch.random.fork_rng(devices):
            # Rounding to fewer bits would hide a true difference, so float32 is tried first.
            no_tf32 = tf32_allowed(False) if images.is_cuda else nullcontext()
            with no_tf32, torch.autocast(images.device.type, enabled=False):
                agrees = self._agrees(forward, noise, _EXACT_TOLERANCE)
            # A model whose weights are kept in bfloat16 runs only under autocast.
            if agrees is not False and torch.is_autocast_enabled(images.device.type):
                agrees = self._agrees(forward, noise, _ROUGH_TOLERANCE)
        return bool(agrees)

    def _agrees(self, forward: Forward, noise: Tensor, tolerance: float) -> bool | None:
        """Whether both ways give the same, or None if even the plain way fails."""
        try:
            expected = forward(noise.clone())
        except Exception:
            return None
        # These weights are not kept, since oneDNN packs them for one size of batch.
        convolver = Convolver(self._most_kept_bytes)
        deferral = Deferral(convolver, immediate=())
        found = _attempt(forward, noise, deferral)
        self._immediate = deferral.ill_suited
        if self._immediate:
            found = _attempt(forward, noise, Deferral(convolver, self._immediate))
        if found is None or not deferral.convolution_count:
            return False
        return _are_close(expected, found, tolerance)


def _attempt(forward: Forward, images: Tensor, deferral: Deferral) -> Any:
    """What `forward` gives the fast way, or None if that cannot be relied on."""
    # Tensors that are made in inference mode have no versions.
    with torch.inference_mode(False), torch.no_grad():
        # The model may overwrite its input, which the plain way may still need.
        copy = images.clone()
        try:
            with deferral:
                result = forward(copy)
            result = computed(result)
        except Exception:
            return None
    return None if deferral.hazards.found else result


def _are_close(expected: Any, found: Any, tolerance: float) -> bool:
    expected_values = tree_leaves(expected)
    found_values = tree_leaves(found)
    if len(expected_values) != len(found_values):
        return False
    for one, other in zip(expected_values, found_values, strict=True):
        if one is None and other is None:
            continue
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            return False
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        distance = (one.float() - other.float()).norm()
        if not distance <= tolerance * one.float().norm():
            return False
    return True
