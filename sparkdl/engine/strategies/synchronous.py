"""BSP: all trainers in step, by all-reduce."""

import torch

from sparkdl.engine.strategies.base import Advance, Strategy
from sparkdl.engine.strategies.reducers import create_reducer
from sparkdl.models.caffe.training.step import TrainStep


class Lockstep(Strategy):
    """Gradients are averaged, and every trainer makes the same update."""

    def __init__(self, stepper: TrainStep) -> None:
        super().__init__(stepper)
        self._reducer = create_reducer(
            self.world, stepper.updater, self.sync.compression, overlaps=not self.sync.steps_locally
        )

    def advance(self, iteration: int, pause: int) -> Advance:
        stepper = self.stepper
        stepper.gradients(self._reducer.on_gradient)
        if self.world.virtual_world_size > 1:
            self._average()
        return Advance(iteration + 1, stepper.loss(), stepper.update(iteration))

    def _average(self) -> None:
        """The statistics are averaged at every exchange, so snapshots do not change them."""
        stepper, world, updater = self.stepper, self.world, self.stepper.updater
        stepper.gather_statistics()
        if stepper.share != 1:
            updater.statistics.mul_(stepper.share)
        self._reducer.sum()
        updater.exchanged.div_(world.virtual_world_size)
        stepper.scatter_statistics()
        stepper.clock.lap("communication")


class LocalSteps(Lockstep):
    """Each trainer steps by itself, and then all take the mean of what they have changed.

    From common weights, that is the mean of their models too, and changes compress far better.
    """

    def __init__(self, stepper: TrainStep) -> None:
        super().__init__(stepper)
        self._common = stepper.updater.weights.clone()

    def advance(self, iteration: int, pause: int) -> Advance:
        stepper, updater = self.stepper, self.stepper.updater
        loss, rate = stepper.local_step(iteration)
        if (iteration + 1) % self.sync.period == 0 or iteration + 1 == pause:
            torch.sub(updater.weights, self._common, out=updater.gradients)
            if stepper.share != 1:
                updater.exchanged.mul_(stepper.share)
            self._average()
            updater.weights.copy_(self._common.add_(updater.gradients))
            loss = stepper.loss()
        return Advance(iteration + 1, loss, rate)
