"""frozenLayers: keeps parts of a module from learning."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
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


def recurrent_layers(parts: Iterable[nn.Module]) -> list[nn.RNNBase]:
    """torch's own recurrent layers in these submodules. Subclasses are left out."""
    found = {}
    for part in parts:
        for layer in part.modules():
            if isinstance(layer, nn.RNNBase) and type(layer) in (nn.RNN, nn.LSTM, nn.GRU):
                found[id(layer)] = layer
    return list(found.values())


@contextmanager
def training_without_dropout(layers: Sequence[nn.RNNBase]) -> Iterator[None]:
    """Inside, these frozen recurrent layers are in training mode, and have no dropout.

    Their outputs are those of evaluation mode. cuDNN has a backward pass only in training mode.
    """
    before = [(layer.training, layer.dropout) for layer in layers]
    for layer in layers:
        layer.training = True
        layer.dropout = 0.0
    try:
        yield
    finally:
        for layer, (training, dropout) in zip(layers, before, strict=True):
            layer.training = training
            layer.dropout = dropout


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _name_before_lora(name: str) -> str:
    """peft renames what it wraps. An adapter's matrices count as the weight that they change."""
    unwrapped = re.sub(r"\.(modules_to_save\.default|base_layer)\b", "", name)
    return re.sub(r"\.lora_\w+\..*", ".weight", unwrapped)


def _overlap(first: str, second: str) -> bool:
    """Whether two parts of a module are the same, or one is inside the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")
