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
    with user_code.running(method):
        result = (function or task.loss)(model, batch)
    parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in parts:
        names = format_names(map(str, parts))
        raise SparkdlError(f'{method} returned a dict without the key "loss". It has {names}.')
    value = parts.pop("loss")
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise SparkdlError(
            f"{method} returned {_describe(value)}, but must return a tensor with one value. "
            "Take the mean over the batch."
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


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {format_shape(value.shape)}"
    return f"a {type(value).__name__}"
