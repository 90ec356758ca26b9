"""activationCheckpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from sparkdl.engine.blocks import find_blocks
from sparkdl.engine.buffer_state import BufferState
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
    # torch repeats the draws only of those GPUs that a tensor among its own arguments is on.
    known = tree_leaves((args, kwargs, list(block.parameters())))
    devices = {each.device for each in known if isinstance(each, torch.Tensor)}
    markers = [torch.empty(0, device=device) for device in devices]
    return checkpoint(
        lambda *given: forward(*given[: len(args)], **kwargs),
        *args,
        *markers,
        use_reentrant=False,
        context_fn=partial(_contexts, block),
    )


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
        self._before_first_run = (HostGenerators(), BufferState(block))

    def __enter__(self) -> None:
        self._present = (HostGenerators(), BufferState(self._block))
        for state in self._before_first_run:
            state.restore()

    def __exit__(self, *_: object) -> None:
        for state in self._present:
            state.restore()
