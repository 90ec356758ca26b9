"""Sums a model's flat buffers over the trainers, whole or compressed."""

from dataclasses import dataclass

from torch import Tensor

from sparkdl.engine.step import FlatBuffers
from sparkdl.engine.strategies.compression import BucketAverager
from sparkdl.engine.world import World


class Reducer:
    def __init__(self, world: World, flat: FlatBuffers) -> None:
        self._world = world
        self._flat = flat
        self._loss_and_statistics = flat.exchanged[len(flat.gradients) :]

    def sum(self) -> None:
        self._world.sum(self._flat.exchanged)


class CompressingReducer(Reducer):
    """The loss and the statistics travel as they are."""

    def __init__(self, world: World, flat: FlatBuffers, compression: str) -> None:
        super().__init__(world, flat)
        self._averager = BucketAverager(world, compression)

    def sum(self) -> None:
        with self._world.waiting():
            mean = self._averager.start(_Bucket(self._flat)).wait()
        self._flat.gradients.copy_(mean).mul_(self._world.size)
        self._world.sum(self._loss_and_statistics)


def create_reducer(world: World, flat: FlatBuffers, compression: str) -> Reducer:
    if world.size > 1 and compression != "none" and flat.slots:
        return CompressingReducer(world, flat, compression)
    return Reducer(world, flat)


@dataclass(frozen=True)
class _Bucket:
    """All the gradients, with the methods of DDP's GradBucket that torch's hooks use."""

    flat: FlatBuffers

    def buffer(self) -> Tensor:
        return self.flat.gradients

    def gradients(self) -> list[Tensor]:
        return [each if each.dim() else each.view(1) for each in self.flat.slots]

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True
