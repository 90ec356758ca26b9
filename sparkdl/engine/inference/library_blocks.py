"""Speeds up the convolutional parts of a module whose calls are made by the user's code.

The user's code cannot be run twice, and may rely on a tensor's layout. So only those parts go the
fast way that consist wholly of libraries' layers, and their outputs get the usual layout back.
"""

from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from sparkdl.engine.inference.fast_pass import FastPass, Forward, may_gain
from sparkdl.engine.seeds import host_generators_restored

#: torchvision's transforms are left out, since one such as Lambda calls the user's code.
_LIBRARIES = (
    "torch.nn.modules.",
    "torchvision.models.",
    "torchvision.ops.",
    "timm.",
    "transformers.models.",
    "transformers.activations",
)
#: With fewer batch norms to fold, or fewer values in the input, the fast way is the slower one.
#: Each call changes the layout and back, folds the weights, and runs Python for every operation.
_LEAST_NORMS = 10
_LEAST_VALUES = 2_000_000


def speed_up_library_blocks(module: nn.Module) -> None:
    """Give each largest such part a faster `forward`. Its submodules and weights stay the same."""
    if isinstance(vars(module).get("forward"), _FastForward) or not may_gain(module):
        return
    has_forward = type(module).forward is not nn.Module.forward
    if not (has_forward and _is_library_code(module)):
        for child in module.children():
            speed_up_library_blocks(child)
    elif sum(isinstance(each, nn.BatchNorm2d) for each in module.modules()) >= _LEAST_NORMS:
        forward = _FastForward(module)
        # torch.jit.script compiles only a true method, and calls this before it looks for one.
        vars(module).update(forward=forward, __prepare_scriptable__=forward.remove)


def _is_library_code(block: nn.Module) -> bool:
    """Whether a call runs no code of the user's, and changes no state. The block's hooks aside."""
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return False
    for part in block.modules():
        if part.training or not type(part).__module__.startswith(_LIBRARIES):
            return False
        if part is not block and (part._forward_hooks or part._forward_pre_hooks):
            return False
        own_forward = vars(part).get("forward")
        if own_forward is not None and not isinstance(own_forward, _FastForward):
            return False
    return True


class _FastForward:
    def __init__(self, block: nn.Module) -> None:
        # The user's code may ask for the signature.
        update_wrapper(self, block.forward, updated=())
        # torch.export reads the names of the arguments from this.
        self.__code__ = type(block).forward.__code__
        self._block = block
        # No weights are kept, since the user's code may change them through `data`, unnoticed.
        self.fast_pass = FastPass(most_kept_bytes=0)
        self._is_simple: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if len(values) != 1 or not self._suits(values[0]):
            return self._plain(*args, **kwargs)

        def forward(images: Tensor) -> Any:
            return self._plain(images) if args else self._plain(**dict.fromkeys(kwargs, images))

        (images,) = values
        if self._is_simple is None:
            self._is_simple = _is_simple(forward, images)
        if not self._is_simple:
            return forward(images)
        return tree_map_only(Tensor, Tensor.contiguous, self.fast_pass.run(forward, images))

    def remove(self) -> nn.Module:
        """The block, with its own `forward` again."""
        del vars(self._block)["forward"]
        del vars(self._block)["__prepare_scriptable__"]
        return self._block

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._block).forward(self._block, *args, **kwargs)

    def _suits(self, images: object) -> bool:
        """The user's code may add a hook, or turn on training or gradients, at any time."""
        if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_grad_enabled():
            return False
        if type(images) is not Tensor or images.dim() != 4 or not images.is_floating_point():
            return False
        is_usual = images.is_cpu and images.layout == torch.strided and images.is_contiguous()
        return is_usual and images.numel() >= _LEAST_VALUES and _is_library_code(self._block)


def _is_simple(forward: Forward, images: Tensor) -> bool:
    """Whether a plain call leaves its input alone, and gives new and contiguous tensors."""
    with host_generators_restored(), torch.inference_mode(False), torch.no_grad():
        sample = images[:2].clone()
        try:
            result = forward(sample)
        except Exception:
            return False
    outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    is_returned = any(each is sample or each._base is sample for each in outputs)
    return not (sample._version or is_returned) and all(each.is_contiguous() for each in outputs)
