"""Finds a model's blocks, which sharding gathers and activationCheckpointing repeats."""

from collections.abc import Iterable, Iterator

from torch import nn

from sparkdl import user_code
from sparkdl.engine.task import Task
from sparkdl.errors import SparkdlError

#: These only hold other modules.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_blocks(task: Task, model: nn.Module) -> dict[str, nn.Module]:
    """By name, in the model's order."""
    method = f"{type(task).__name__}.model_blocks"
    with user_code.running(method):
        named = task.model_blocks(model)
        chosen = None if named is None else _listed(named)
    if chosen is None:
        chosen = _declared_blocks(model) or list(_listed_layers(model))
    known = set(map(id, model.modules()))
    for block in chosen:
        if id(block) not in known or block is model:
            raise SparkdlError(
                f"{method} gave a {type(block).__name__}, but must give submodules of its model."
            )
        if type(block).forward is nn.Module.forward:
            raise SparkdlError(
                f"{method} gave a {type(block).__name__}, which has no forward. Give its members."
            )
    ids = set(map(id, chosen))
    return {name: part for name, part in model.named_modules() if id(part) in ids}


def _listed(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    return list(blocks.values() if isinstance(blocks, nn.ModuleDict) else blocks)


def _declared_blocks(model: nn.Module) -> list[nn.Module]:
    """A model of transformers names the classes of its blocks."""
    classes = {
        name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()
    }
    return list(_outermost(model, classes))


def _outermost(module: nn.Module, classes: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__name__ in classes:
            yield child
        else:
            yield from _outermost(child, classes)


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members, with weights, of the outermost lists of layers."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if isinstance(module, _CONTAINERS) and is_callable and not _is_stack(child):
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from _listed_layers(child)


def _is_stack(module: nn.Module) -> bool:
    """Whether it has several composite layers of one class in a list, as an encoder has."""
    for part in module.modules():
        if isinstance(part, _CONTAINERS):
            layers = [each for each in part.children() if next(each.children(), None) is not None]
            if len(layers) > 1 and len(set(map(type, layers))) == 1:
                return True
    return False
