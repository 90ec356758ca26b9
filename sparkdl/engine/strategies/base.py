"""Strategy: how trainers share what they learn."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from sparkdl.engine.step import TrainStep
from sparkdl.engine.strategies.sync import Sync


class StepResult(NamedTuple):
    #: The iterations that the run has completed.
    iteration: int
    #: A scalar, still on the device.
    loss: Tensor
    rate: float


class Strategy(ABC):
    #: This trainer's pushes that came too late for a parameter server.
    dropped_pushes = 0
    #: Each rank has only a part of the state, so all of them take part in a checkpoint.
    is_sharded = False

    def __init__(self, step: TrainStep, sync: Sync) -> None:
        self.step = step
        self.world = step.world
        self.sync = sync

    @abstractmethod
    def advance(self, iteration: int, pause: int) -> StepResult:
        """Do some work, up to the iteration `pause` at most.

        Once it reaches `pause` on one rank, it does so on every rank, with the same weights.
        """

    def optimizer_state(self) -> Any:
        """On a rank that saves, what a checkpoint needs beside the weights."""
        return self.step.optimizer_state()
