"""BSP for a task whose model is sharded."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication

from sparkdl.engine.buffer_state import BufferState
from sparkdl.engine.loader import LoadedBatch
from sparkdl.engine.sharding.checks import check_optimizer_state
from sparkdl.engine.sharding.model import ShardedModel
from sparkdl.engine.strategies.base import StepResult, Strategy
from sparkdl.engine.strategies.sync import Sync

if TYPE_CHECKING:
    from sparkdl.engine.task_step import TaskStep


class ShardedDataParallel(Strategy):
    """Every trainer updates its own part, by the mean loss over all trainers' rows."""

    step: "TaskStep"
    is_sharded = True

    def __init__(self, step: "TaskStep", sync: Sync, sharded: ShardedModel) -> None:
        super().__init__(step, sync)
        self._sharded = sharded

    def advance(self, iteration: int, pause: int) -> StepResult:
        step = self.step
        batches = step.next_batches()
        exchanging_s = self.world.traffic.seconds
        weights = self.world.gather([batch.weight for batch in batches])
        weight = sum(map(sum, weights))
        loss = self._backward(batches, weight)
        # Each backward pass exchanges its gradients, so all trainers need as many of them.
        for _ in range(max(map(len, weights)) - len(batches)):
            self._backward_of_filler()
        self._sharded.end_backward_passes()
        step.clock.lap("gradients")
        # The exchanges were made in the midst of the computing.
        exchanging_s = self.world.traffic.seconds - exchanging_s
        step.clock.seconds["gradients"] -= exchanging_s
        step.clock.seconds["communication"] += exchanging_s
        self.world.sum(loss)
        if weight:
            step.last_loss = loss
        step.share_buffers()
        step.clock.lap("communication")
        return StepResult(iteration + 1, step.last_loss, self._update(iteration))

    def _update(self, iteration: int) -> float:
        try:
            # The model's scalars are ordinary tensors, which an optimizer may mix with the rest.
            with implicit_replication():
                return self.step.update(iteration)
        finally:
            # If such an optimizer has failed, this is the better message.
            check_optimizer_state(self.step.optimization.optimizer)

    def _backward(self, batches: Sequence[LoadedBatch], weight: int) -> Tensor:
        """Returns this trainer's part of the loss."""
        total = torch.zeros((), device=self.world.device)
        for batch in batches:
            compute = partial(self.step.weighted_loss, batch, 1 / weight)
            loss = self._sharded.loss(compute, is_filler=False)
            self.step.backward(loss)
            total += loss.detach()
        return total

    def _backward_of_filler(self) -> None:
        buffers = BufferState(self.step.model)
        self.step.backward(self._sharded.loss(self.step.filler_loss, is_filler=True))
        buffers.restore()
