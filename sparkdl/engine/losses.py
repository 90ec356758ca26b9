"""Calls a task's loss, and checks what it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparkdl import user_code
from sparkdl.engine.sharding.parts import is_sharded
from sparkdl.engine.task import Task
from sparkdl.errors import SparkdlError, format_names, format_shape

OUTSIDE_BLOCK_ADVICE = (
    "Under sharding, a block's weights can be used only while its forward runs. Name blocks that "
    "are only called in the task's model_blocks. For a penalty on all weights, use weightDecay."
)


class Loss(NamedTuple):
    #: A scalar.
    value: Tensor
    #: The further values that the task logs, detached.
    logged: dict[str, Tensor | float]


def compute_loss(
    task: Task, model: nn.Module, batch: Any, function: Callable[[Any, Any], Any] | None = None
) -> Loss:
    """`function` stands in for `task.loss`, as its compiled form does."""
    method = f"{type(task).__name__}.loss"
    try:
        with user_code.running(method):
            result = (function or task.loss)(model, batch)
    except SparkdlError as error:
        if isinstance(error.__cause__, KeyError) and isinstance(batch, dict):
            hint = (
                f"The batch has {format_names(map(str, batch))}. A label is one of inputCols too."
            )
            raise SparkdlError(f"{error}\n{hint}") from error.__cause__
        raise
    parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in parts:
        names = format_names(map(str, parts))
        raise SparkdlError(f'{method} returned a dict without the key "loss". It has {names}.')
    if any(map(is_sharded, parts.values())):
        raise SparkdlError(f"{method} computes with sharded weights. {OUTSIDE_BLOCK_ADVICE}")
    value = parts.pop("loss")
    if not (isinstance(value, Tensor) and value.numel() == 1):
        fix = "Take the mean over the batch" if isinstance(value, Tensor) else "Leave out item()"
        raise SparkdlError(
            f"{method} returned {_describe(value)}, but must return a tensor with one value. {fix}."
        )
    logged: dict[str, Tensor | float] = {}
    for name, part in parts.items():
        if isinstance(part, Real):
            logged[str(name)] = float(part)
        elif isinstance(part, Tensor) and part.numel() == 1:
            logged[str(name)] = part.detach().reshape(()).float()
        else:
            raise SparkdlError(
                f'{method} returned {_describe(part)} as "{name}", but only single numbers can be '
                "logged. Take its mean, or leave it out."
            )
    return Loss(value.reshape(()) if value.ndim else value, logged)


def count_outside_weights(loss: Tensor, own: Iterable[Tensor]) -> int:
    """How many parameters get a gradient from `loss`, and are not among the model's `own`."""
    known = set(map(id, own))
    return sum(isinstance(each, nn.Parameter) and id(each) not in known for each in leaves_of(loss))


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that get a gradient from `loss`."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        waiting.extend(parent for parent, _ in node.next_functions)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {format_shape(value.shape)}"
    return f"a {type(value).__name__}"
