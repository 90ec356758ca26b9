"""What can be sharded, and into which units."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparkdl.engine.blocks import find_blocks
from sparkdl.engine.capacity import Need
from sparkdl.engine.checkpoint.tensor_file import fits_tensor_file
from sparkdl.engine.flat import sparse_parameters
from sparkdl.engine.sharding.parts import is_sharded
from sparkdl.engine.strategies.sync import Sync
from sparkdl.engine.task import Task
from sparkdl.errors import SettingError, format_bytes, format_count, format_names

_REMEDY = 'or set sharding="none"'


def check_settings(sync: Sync, compiles: bool) -> None:
    if not sync.exchanges_plain_gradients:
        raise SettingError(
            f'sharding="full" exchanges plain gradients at every step, so it cannot go with '
            f"{sync}. Remove those settings, {_REMEDY}."
        )
    if compiles:
        raise SettingError(f'sharding="full" cannot go with compile. Remove that, {_REMEDY}.')


def check_model(model: nn.Module) -> None:
    if sparse_parameters(model):
        raise SettingError(
            f"sparse gradients cannot be sharded. Make the embedding with sparse=False, {_REMEDY}."
        )
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise SettingError(
                f'the parameter "{name}" has a gradient hook, which sharding would lose. Remove '
                f"it, {_REMEDY}."
            )
        if type(parameter) is not nn.Parameter or not fits_tensor_file(parameter):
            raise SettingError(
                f'the parameter "{name}" is not an ordinary tensor of real numbers, so it cannot '
                f"be sharded. Replace it, {_REMEDY}."
            )


def sharded_blocks(task: Task, model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that are gathered on their own. One that shares a weight with the rest is not."""
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[id(parameter)].append(name)
    paths_of = defaultdict(list)
    for path, part in model.named_modules(remove_duplicate=False):
        paths_of[id(part)].append(f"{path}.")

    def owns_its_weights(block: nn.Module) -> bool:
        names = [name for each in block.parameters() for name in names_of[id(each)]]
        return all(name.startswith(tuple(paths_of[id(block)])) for name in names)

    return {name: each for name, each in find_blocks(task, model).items() if owns_its_weights(each)}


def gathered_bytes(model: nn.Module, blocks: Iterable[nn.Module]) -> int:
    """The weights that a trainer has whole at one time: all outside the blocks, and one block."""
    sizes = [{id(each): each.nbytes for each in block.parameters()} for block in blocks]
    inside = {key for block in sizes for key in block}
    outside = sum(each.nbytes for each in model.parameters() if id(each) not in inside)
    return outside + max((sum(block.values()) for block in sizes), default=0)


def describe_sharding(blocks: Mapping[str, nn.Module], need: Need, trainers: int) -> str:
    """A note for the plan."""
    if trainers == 1:
        return "There is one trainer, so it holds the whole model in spite of sharding."
    if not blocks:
        return (
            "Warning: sharding finds no blocks, so each trainer gathers the whole model in every "
            "step. Put its layers in a Sequential or a ModuleList, or name them in model_blocks."
        )
    kinds = format_names(dict.fromkeys(type(each).__name__ for each in blocks.values()), 4)
    return (
        f"Sharded in {format_count(len(blocks), 'block')} ({kinds}). Of the weights' "
        f"{format_bytes(need.weights)}, a trainer gathers {format_bytes(need.gathered)} at a time."
    )


def check_optimizer_state(optimizer: Optimizer) -> None:
    """A checkpoint can hold only numbers, and tensors that are sharded as their weights are."""
    states: Mapping[Any, Any] = optimizer.state
    for parameter, state in states.items():
        for key, value in state.items() if is_sharded(parameter) else ():
            if not _is_saveable(value, parameter):
                raise SettingError(
                    f'{type(optimizer).__name__} keeps "{key}" in another shape than its weights, '
                    f"so it cannot be sharded. Use an optimizer such as AdamW, {_REMEDY}."
                )


def _is_saveable(value: Any, parameter: Any) -> bool:
    if is_sharded(value):
        return bool(value.shape == parameter.shape and value.placements == parameter.placements)
    if isinstance(value, Tensor):
        return value.ndim == 0
    return isinstance(value, int | float | str | None)
