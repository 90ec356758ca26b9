"""How a task's trainers save their state, and take it up again."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from sparkdl import pickling
from sparkdl.engine.checkpoint.base import Checkpointer
from sparkdl.engine.checkpoint.files import (
    OPTIMIZER,
    STATE,
    WEIGHTS,
    Checkpoint,
    split_optimization,
)
from sparkdl.engine.checkpoint.sending import PendingParts
from sparkdl.engine.checkpoint.tensor_file import TensorFile, TensorLayout
from sparkdl.engine.checkpoint.weights import load_weights, weight_tensors
from sparkdl.engine.early_stopping import EarlyStopping
from sparkdl.engine.meter import diverged
from sparkdl.engine.sharding.parts import own_part
from sparkdl.engine.task_step import DIVERGENCE_ADVICE, TaskStep
from sparkdl.gang.protocol import BEST_EPOCH, CHECKPOINT, FINAL, Emit, PartSaved


class TaskCheckpointer(Checkpointer):
    """The weights, the optimizer, the scheduler and the best epoch so far.

    The order of the rows and every draw follow from the iteration. A checkpoint is taken before
    the validation of its iteration, which a resumed run therefore repeats.

    Rank 0 saves a model that is not sharded. Each rank saves its part of one that is.
    """

    def __init__(self, step: TaskStep, early_stopping: EarlyStopping, emit: Emit) -> None:
        super().__init__(emit, step.job.recovery_interval_s, step.world.rank)
        self._step = step
        self._early_stopping = early_stopping
        self._saving_ranks = step.world.size if step.sharded else 1

    def capture(
        self, iteration: int, optimizer_state: Any, temporary: bool
    ) -> Callable[[], PartSaved]:
        self._check_weights(iteration)
        parts = self._parts_with_weights(CHECKPOINT, iteration)
        optimization, tensors = split_optimization(optimizer_state)
        self._add_tensors(parts, OPTIMIZER, tensors)
        if self.rank == 0:
            state = {"optimization": optimization, "best": self._early_stopping.state()}
            pickled = pickling.dumps(state, "the optimizer's state")
            parts.add(STATE, len(pickled), [(0, pickled)])
        return partial(parts.send, self.emit)

    def keep_best(self, iteration: int) -> None:
        """Gives the driver the present weights, as those of the best epoch. Every rank calls it."""
        if self.rank < self._saving_ranks:
            parts = self._parts_with_weights(BEST_EPOCH, iteration)
            self.send_later(partial(parts.send, self.emit))

    def send_final(self, iteration: int) -> None:
        """The model is that of the best epoch, if there is one. Every rank calls it."""
        if self.rank >= self._saving_ranks:
            return
        best_iteration = self._early_stopping.best_iteration
        if best_iteration is None:
            self._check_weights(iteration)
            parts = self._parts_with_weights(FINAL, iteration)
        else:
            parts = PendingParts(FINAL, best_iteration, self.rank, self._saving_ranks)
        self.send_later(partial(parts.send, self.emit))
        self.wait()

    def restore(self, checkpoint: Checkpoint) -> None:
        step = self._step
        load_weights(step.model, checkpoint.files[WEIGHTS], step.fixed)
        state = pickle.loads(bytes(checkpoint.files[STATE]))
        file = TensorFile(checkpoint.files[OPTIMIZER])
        parameters = step.optimization.numbered_parameters()
        values = state["optimization"]["optimizer"]["state"]
        for name in file.entries:
            number, _, key = name.partition(".")
            values[int(number)][key] = file.read_like(name, parameters[int(number)])
        step.optimization.load_state(state["optimization"])
        self._early_stopping.load_state(state["best"])

    def _parts_with_weights(self, purpose: str, iteration: int) -> PendingParts:
        parts = PendingParts(purpose, iteration, self.rank, self._saving_ranks)
        self._add_tensors(parts, WEIGHTS, weight_tensors(self._step.model, self._step.fixed))
        return parts

    def _add_tensors(self, parts: PendingParts, name: str, tensors: Mapping[str, Tensor]) -> None:
        addressable = self._step.world.accelerator.addressable
        tensors = {key: addressable(tensor) for key, tensor in tensors.items()}
        layout = TensorLayout.of(tensors)
        if self._step.sharded:
            # A module's extra state may have another size on each rank.
            layout = self._step.world.gather(layout if self.rank == 0 else None)[0] or layout
        parts.add(name, layout.size, layout.pieces(tensors, self.rank))
        self._step.world.heartbeat.tick()

    def _check_weights(self, iteration: int) -> None:
        """The last update can ruin the weights before any loss has shown it."""
        named = self._step.model.named_parameters()
        ruined = [
            name for name, each in named if each.requires_grad and own_part(each).isnan().any()
        ]
        if self._step.sharded:
            ruined = [name for names in self._step.world.gather(ruined) for name in names]
        if ruined:
            raise diverged(f'the weights "{ruined[0]}" became NaN', iteration, DIVERGENCE_ADVICE)
