"""Notices state that training changes, but that no checkpoint or fitted model holds."""

from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.engine.task import Task
from sparkdl.errors import format_names


class UnsavedState:
    """The numbers that a task and its module keep as attributes, and non-persistent buffers."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task = task
        self._model = model
        self._at_start = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in self._values().items()
        }

    def warning(self) -> str | None:
        """A text for the user, if any of it has changed."""
        now = self._values()
        changed = [name for name, old in self._at_start.items() if _differ(old, now.get(name))]
        if not changed:
            return None
        return (
            f"Warning: the training has changed {format_names(changed)}, which the module's "
            "state_dict does not hold. The fitted model has the starting values, and so has a run "
            "after a restart. To keep a value, make it a buffer with register_buffer."
        )

    def _values(self) -> dict[str, Any]:
        values = _numbers_of(self._task, "task")
        for path, part in self._model.named_modules(prefix="model"):
            values |= _numbers_of(part, path)
            for name in part._non_persistent_buffers_set:
                values[f"{path}.{name}"] = getattr(part, name, None)
        return values


def _numbers_of(owner: object, path: str) -> dict[str, Any]:
    attributes = vars(owner).items()
    return {f"{path}.{name}": value for name, value in attributes if type(value) in (int, float)}


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return not torch.equal(old, new)
    return old is not new and repr(old) != repr(new)
