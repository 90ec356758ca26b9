"""Local SGD: each trainer steps by itself, and from time to time all take their mean."""

import torch
from torch import Tensor

from sparkdl.engine.step import TrainStep
from sparkdl.engine.strategies.base import StepResult, Strategy
from sparkdl.engine.strategies.reducers import create_reducer
from sparkdl.engine.strategies.sync import Sync


class LocalSteps(Strategy):
    """The trainers exchange what they have changed, which compresses far better than weights.

    They all begin from the same weights, so the mean change gives the mean of their models.
    """

    def __init__(self, step: TrainStep, sync: Sync) -> None:
        super().__init__(step, sync)
        self._reducer = create_reducer(self.world, step.flat, sync.compression)
        step.read_model()
        self._common_weights = step.flat.weights.clone()

    def advance(self, iteration: int, pause: int) -> StepResult:
        loss, rate = self.step.local_step(iteration)
        iteration += 1
        if iteration % self.sync.period == 0 or iteration == pause:
            loss = self._average(loss)
        return StepResult(iteration, loss, rate)

    def _average(self, loss: Tensor) -> Tensor:
        """Returns the mean of the trainers' losses."""
        step = self.step
        flat = step.flat
        step.read_model()
        torch.sub(flat.weights, self._common_weights, out=flat.gradients)
        flat.loss.copy_(loss)
        if step.share != 1:
            flat.exchanged.mul_(step.share)
        self._reducer.sum()
        flat.exchanged.div_(self.world.virtual_world_size)
        self._common_weights.add_(flat.gradients)
        flat.weights.copy_(self._common_weights)
        step.write_model()
        step.clock.lap("communication")
        return flat.loss.clone()
