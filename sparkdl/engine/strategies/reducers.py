"""Sums an updater's `exchanged` over the trainers: whole, in buckets, or compressed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.world import World
from sparkdl.models.caffe.training.updater import Updater

#: Smaller ones cost more in latency than the overlap gains.
BUCKET_BYTES = 8 << 20
_POWERSGD_RANK = 4


class Reducer:
    #: If set, it wants to hear of each gradient as soon as that is whole.
    on_gradient: Callable[[int], object] | None = None

    def __init__(self, world: World, updater: Updater) -> None:
        self._world, self._updater = world, updater
        #: The loss and the statistics.
        self._tail = updater.exchanged[len(updater.gradients) :]

    def sum(self) -> None:
        self._world.sum(self._updater.exchanged)


def create_reducer(world: World, updater: Updater, compression: str, overlaps: bool) -> Reducer:
    if world.size > 1 and compression != "none" and updater.trained:
        return Compressing(world, updater, compression)
    if world.size > 1 and overlaps and updater.gradients.nbytes > 2 * BUCKET_BYTES:
        return Overlapping(world, updater)
    return Reducer(world, updater)


class Overlapping(Reducer):
    """The last layers' gradients travel while the backward pass works on the first layers'."""

    def __init__(self, world: World, updater: Updater) -> None:
        super().__init__(world, updater)
        runs: list[list[int]] = [[]]
        for index in reversed(range(len(updater.trained))):
            filled = sum(updater.slots[each].nbytes for each in runs[-1]) >= BUCKET_BYTES
            # A group of other multipliers begins again with the net's last layers.
            if runs[-1] and (filled or updater.depths[index] > updater.depths[runs[-1][-1]]):
                runs.append([])
            runs[-1].append(index)
        # Every rank starts the buckets in this order, whatever order their gradients come in.
        self._buckets = sorted(runs, key=lambda run: -updater.depths[run[-1]])
        self._whole: set[int] = set()
        self._started: list[Any] = []
        self.on_gradient = self._note

    def sum(self) -> None:
        self._whole.update(range(len(self._updater.trained)))
        self._start_ready()
        with self._world.waiting():
            for work in self._started:
                work.wait()
        self._whole, self._started = set(), []
        self._world.count_ring(self._updater.gradients.nbytes)
        self._world.sum(self._tail)

    def _note(self, index: int) -> None:
        self._whole.add(index)
        self._start_ready()

    def _start_ready(self) -> None:
        updater = self._updater
        for run in self._buckets[len(self._started) :]:
            if not self._whole.issuperset(run):
                return
            first, last = (updater.span(updater.trained[index]) for index in (run[-1], run[0]))
            with self._world.waiting():
                self._started.append(
                    dist.all_reduce(updater.gradients[first.start : last.stop], async_op=True)
                )


@dataclass(frozen=True)
class _Bucket:
    """What torch's communication hooks use of DDP's GradBucket."""

    updater: Updater

    def buffer(self) -> Tensor:
        return self.updater.gradients

    def gradients(self) -> list[Tensor]:
        return [each if each.dim() else each.view(1) for each in self.updater.slots]

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class Compressing(Reducer):
    """The loss and the statistics travel as they are."""

    def __init__(self, world: World, updater: Updater, compression: str) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        super().__init__(world, updater)
        self._hook: Any = getattr(
            default_hooks, f"{compression}_compress_hook", powerSGD_hook.powerSGD_hook
        )
        self._state: Any = None
        if compression == "powersgd":
            # Two is the least that torch allows with error feedback.
            self._state = powerSGD_hook.PowerSGDState(None, _POWERSGD_RANK, start_powerSGD_iter=2)

    def sum(self) -> None:
        gradients, state = self._updater.gradients, self._state
        before = state.total_numel_after_compression if state else 0
        with self._world.waiting():
            mean = self._hook(state, _Bucket(self._updater)).wait()
        gradients.copy_(mean).mul_(self._world.size)
        compressed = state and 4 * (state.total_numel_after_compression - before)
        self._world.count_ring(compressed or gradients.nbytes // (1 if state else 2))
        self._world.sum(self._tail)
