"""A task together with the weights that a fit has given it."""

import gc
from dataclasses import dataclass, field, replace

from torch import nn

from sparkdl import pickling, user_code
from sparkdl.engine.checkpoint.weights import load_weights
from sparkdl.engine.seeds import seeded
from sparkdl.engine.task import Task, fixed_weights
from sparkdl.errors import SparkdlError


@dataclass(frozen=True, eq=False)
class TaskBundle:
    task: Task
    #: The seed of `task.model()`. It decides what the weights do not hold.
    seed: int = 0
    #: As `serialize_weights` gives them, without the task's fixed ones. None keeps those that
    #: `task.model()` makes.
    weights: bytes | None = field(default=None, repr=False)

    def build(self) -> nn.Module:
        """The module, with the weights. A module that `model()` only hands on is changed."""
        with seeded(self.seed), user_code.running(f"{type(self.task).__name__}.model"):
            module: object = self.task.model()
        if not isinstance(module, nn.Module):
            raise SparkdlError(
                f"{type(self.task).__name__}.model returned a {type(module).__name__}, but must "
                "return a torch module."
            )
        if self.weights is not None:
            load_weights(module, self.weights, fixed_weights(self.task, module))
        return module

    def build_copy(self) -> tuple[Task, nn.Module]:
        """A copy of the task, and its module. Changing them changes nothing that the user has."""
        # Holding these also keeps their ids from being used again.
        existing = {id(each): each for each in gc.get_objects() if _has_state(each)}
        task = pickling.deep_copy(self.task, "the task")
        module = replace(self, task=task, weights=None).build()
        if any(id(each) in existing for each in (*module.modules(), *module.parameters())):
            # model() has used a layer from outside the task, such as a notebook's variable.
            module = pickling.deep_copy(module, "the model")
        if self.weights is not None:
            load_weights(module, self.weights, fixed_weights(self.task, module))
        return task, module


def _has_state(value: object) -> bool:
    """`isinstance` would run code of arbitrary objects, such as proxies."""
    return issubclass(type(value), nn.Module | nn.Parameter)
