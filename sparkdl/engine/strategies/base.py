"""What the training loop asks of a way to exchange."""

from typing import NamedTuple

from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.models.caffe.training.snapshots import to_array
from sparkdl.models.caffe.training.step import TrainStep


class Advance(NamedTuple):
    #: The iterations that the run has completed.
    iteration: int
    #: Still on the device.
    loss: Tensor
    rate: float


class Strategy:
    #: This trainer's pushes that came too late.
    dropped = 0

    def __init__(self, stepper: TrainStep) -> None:
        self.stepper, self.world, self.sync = stepper, stepper.world, stepper.job.sync

    def advance(self, iteration: int, pause: int) -> Advance:
        """Does some work. Once it returns `pause`, it will on every rank, with the same weights."""
        raise NotImplementedError

    def solver_state(self) -> tuple[list[Array], int]:
        """On rank 0: the history, and the schedule's step."""
        history = list(map(to_array, self.stepper.updater.history()))
        return history, self.stepper.schedule.current_step
