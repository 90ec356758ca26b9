"""What a task's checkpoint holds, and how a trainer takes it up again."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import nn

from sparkdl import pickling
from sparkdl.engine.checkpoint.base import Checkpointer
from sparkdl.engine.checkpoint.weights import copy_state_dict, load_weights, serialize_state_dict
from sparkdl.engine.early_stopping import EarlyStopping
from sparkdl.engine.meter import diverged
from sparkdl.engine.task_step import DIVERGENCE_ADVICE, TaskStep
from sparkdl.gang.protocol import Emit, Saved


class TaskCheckpointer(Checkpointer):
    """The weights, the optimizer, the scheduler and the best epoch so far.

    The order of the rows and every draw follow from the iteration. A checkpoint is taken before
    the validation of its iteration, which a resumed run therefore repeats.
    """

    def __init__(self, step: TaskStep, early_stopping: EarlyStopping, emit: Emit) -> None:
        super().__init__(emit, step.job.recovery_interval_s)
        self._step = step
        self._early_stopping = early_stopping

    def capture(self, iteration: int, optimizer_state: Any, temporary: bool) -> Callable[[], Saved]:
        check_weights(self._step.model, iteration)
        weights = copy_state_dict(self._step.model, self._step.fixed)
        state = {"optimization": optimizer_state, "best": self._early_stopping.state()}
        return lambda: Saved(
            iteration=iteration,
            format="safetensors",
            model=serialize_state_dict(weights),
            state=pickling.dumps(state, "the optimizer's state"),
            temporary=temporary,
        )

    def restore(self, saved: Saved) -> None:
        assert saved.state
        state = pickle.loads(saved.state)
        load_weights(self._step.model, saved.model, self._step.fixed)
        self._step.optimization.load_state(state["optimization"])
        self._early_stopping.load_state(state["best"])


def check_weights(model: nn.Module, iteration: int) -> None:
    """The last update can ruin the weights before any loss has shown it."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.isnan().any():
            raise diverged(f'the weights "{name}" became NaN', iteration, DIVERGENCE_ADVICE)
