"""Calls a task's loss, and checks what it returns."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparkdl import user_code
from sparkdl.engine.task import Task
from sparkdl.errors import SparkdlError, format_names, format_shape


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
    return Loss(value.reshape(()), logged)


def count_outside_weights(loss: Tensor, model: nn.Module) -> int:
    """How many parameters get a gradient from `loss`, and are not the model's."""
    own = set(map(id, model.parameters()))
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    count = 0
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            count += 1
        waiting.extend(parent for parent, _ in node.next_functions)
    return count


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {format_shape(value.shape)}"
    return f"a {type(value).__name__}"
