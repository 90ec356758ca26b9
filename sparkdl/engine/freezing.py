"""frozenLayers: keeps parts of a module from learning."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from sparkdl.errors import SparkdlError, suggest_or_list


def matching_parts(module: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The submodules and parameters that match a pattern, and all that are inside them."""
    submodules = [name for name, _ in module.named_modules() if name]
    parameters = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    has_lora = any(type(each).__module__.startswith("peft.") for each in module.modules())
    found: dict[str, None] = {}
    for pattern in patterns:
        matches = [
            name
            for name in submodules + parameters
            if _matches(name, pattern) or (has_lora and _matches(_name_before_lora(name), pattern))
        ]
        if not matches:
            hint = suggest_or_list(pattern, submodules)
            raise SparkdlError(f'the module has no submodule "{pattern}".{hint}')
        found |= dict.fromkeys(matches)
    return list(found)


def freeze(
    module: nn.Module, patterns: Sequence[str], head: Collection[str] = ()
) -> list[nn.Module]:
    """Stop the matching parts from learning. Returns those that are submodules.

    A pattern with a wildcard spares the submodules that `head` names.
    """
    frozen: set[str] = set()
    for pattern in patterns:
        spared = head if "*" in pattern else ()
        for name in matching_parts(module, [pattern]):
            if not any(_overlap(name, other) for other in spared):
                frozen.add(name)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in frozen:
            parameter.requires_grad_(False)
    if frozen and not any(each.requires_grad for each in module.parameters()):
        raise SparkdlError("frozenLayers leaves nothing to train. Freeze fewer layers.")
    return [part for name, part in module.named_modules() if name in frozen]


def allow_backward_pass(frozen: nn.Module) -> None:
    """Call it on a frozen submodule that is in evaluation mode, before a training step.

    cuDNN passes gradients through a recurrent layer only in training mode. Without its dropout,
    such a layer computes the same in both modes. A subclass might not, so it is left alone.
    """
    for part in frozen.modules():
        if isinstance(part, nn.RNNBase) and type(part) in (nn.RNN, nn.LSTM, nn.GRU):
            part.training = True
            part.dropout = 0.0


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _name_before_lora(name: str) -> str:
    """peft renames what it wraps. An adapter's matrices count as the weight that they change."""
    unwrapped = re.sub(r"\.(modules_to_save\.default|base_layer)\b", "", name)
    return re.sub(r"\.lora_\w+\..*", ".weight", unwrapped)


def _overlap(first: str, second: str) -> bool:
    """Whether two parts of a module are the same, or one is inside the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")
