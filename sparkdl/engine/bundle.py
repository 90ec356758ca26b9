"""A task together with the weights that a fit has given it."""

from dataclasses import dataclass, field

from torch import nn

from sparkdl import user_code
from sparkdl.engine.checkpoint.weights import load_weights
from sparkdl.engine.seeds import seeded
from sparkdl.engine.task import Task
from sparkdl.errors import SparkdlError


@dataclass(frozen=True, eq=False)
class TaskBundle:
    task: Task
    #: The seed of `task.model()`. It decides what the weights do not hold.
    seed: int = 0
    #: As `serialize_weights` gives them. None keeps those that `task.model()` makes.
    weights: bytes | None = field(default=None, repr=False)

    def build(self) -> nn.Module:
        """The module, with the weights. If `model()` returns the task's own, that one changes."""
        with seeded(self.seed), user_code.running(f"{type(self.task).__name__}.model"):
            module: object = self.task.model()
        if not isinstance(module, nn.Module):
            raise SparkdlError(
                f"{type(self.task).__name__}.model returned a {type(module).__name__}, but must "
                "return a torch module."
            )
        if self.weights is not None:
            load_weights(module, self.weights)
        return module
