"""activationCheckpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparkdl.engine.blocks import find_blocks
from sparkdl.engine.seeds import HostGenerators
from sparkdl.engine.task import Task
from sparkdl.errors import SettingError


def require_blocks(task: Task, model: nn.Module) -> list[nn.Module]:
    blocks = list(find_blocks(task, model).values())
    if not blocks:
        raise SettingError(
            "activationCheckpointing finds no blocks in the model. Put its layers in a Sequential "
            "or a ModuleList, or name them in a task's model_blocks."
        )
    return blocks


def recompute_blocks(task: Task, model: nn.Module) -> None:
    """The names of the weights stay as they are."""
    for block in require_blocks(task, model):
        block.forward = partial(_checkpointed, block, block.forward)
    for part in model.modules():
        # A language model of transformers would add each block's keys to its cache twice.
        config: Any = getattr(part, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = partial(_contexts, block)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def _contexts(
    block: nn.Module,
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Those of the first run and of the second. It is called before the first."""
    return nullcontext(), _SecondRun(block)


class _SecondRun(AbstractContextManager[None]):
    """The block finds the buffers and the generators as its first run did, and leaves no trace.

    So BatchNorm counts each batch once. torch takes care of a GPU's generator.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._before_first_run = _State(block)

    def __enter__(self) -> None:
        self._present = _State(self._block)
        self._before_first_run.restore()

    def __exit__(self, *_: object) -> None:
        self._present.restore()


class _State:
    def __init__(self, block: nn.Module) -> None:
        self._generators = HostGenerators()
        self._buffers = [(each, each.clone()) for each in block.buffers()]

    def restore(self) -> None:
        self._generators.restore()
        for buffer, values in self._buffers:
            # Through `data`, autograd does not take this for a change of what it has saved.
            buffer.data.copy_(values)
