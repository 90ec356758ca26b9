"""Takes the output of one part of a module."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from sparkdl.errors import SparkdlError


class _SubmoduleFinished(Exception):
    """Ends a module's forward pass once the submodule's output is known."""


def submodule_output(module: nn.Module, name: str, *inputs: Tensor) -> Tensor:
    """Runs the module as far as the submodule `name`, and returns that one's first tensor."""
    outputs: list[Any] = []

    def keep(_module: nn.Module, _inputs: object, output: Any) -> None:
        outputs.append(output)
        raise _SubmoduleFinished

    with module.get_submodule(name).register_forward_hook(keep), suppress(_SubmoduleFinished):
        module(*inputs)
    if not outputs:
        raise SparkdlError(f'the submodule "{name}" is never called. Name one that is inside it.')
    (output,) = outputs
    while isinstance(output, Mapping | list | tuple) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, Tensor):
        raise SparkdlError(f'the submodule "{name}" returns no tensor.')
    return output
