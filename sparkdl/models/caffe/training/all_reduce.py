"""BSP for a Caffe solver: one all-reduce of its flat buffer, or several that start early."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from sparkdl.engine.strategies.base import StepResult, Strategy
from sparkdl.engine.strategies.reducers import Reducer, create_reducer
from sparkdl.engine.strategies.sync import Sync
from sparkdl.engine.world import World
from sparkdl.models.caffe.training.updater import Updater

if TYPE_CHECKING:
    from sparkdl.models.caffe.training.step import SolverStep

#: Smaller buckets cost more in latency than the overlap gains.
BUCKET_BYTES = 8 << 20


class FlatAllReduce(Strategy):
    """Gradients are averaged, and every trainer makes the same update."""

    step: "SolverStep"

    def __init__(self, step: "SolverStep", sync: Sync) -> None:
        super().__init__(step, sync)
        self._reducer = create_reducer(self.world, step.flat, sync.compression)
        self._on_gradient = None
        is_large = step.flat.gradients.nbytes > 2 * BUCKET_BYTES
        can_overlap = self.world.size > 1 and self.world.accelerator.has_plain_memory
        if can_overlap and sync.compression == "none" and is_large:
            self._reducer = OverlappingReducer(self.world, step.flat)
            self._on_gradient = self._reducer.note_gradient

    def advance(self, iteration: int, pause: int) -> StepResult:
        self.step.sum_gradients(self._on_gradient)
        if self.world.virtual_world_size > 1:
            self._average()
        return StepResult(iteration + 1, self.step.loss(), self.step.update(iteration))

    def _average(self) -> None:
        """The statistics are averaged at every step, so that a snapshot does not change them."""
        step = self.step
        step.read_model()
        if step.share != 1:
            step.flat.statistics.mul_(step.share)
        self._reducer.sum()
        step.flat.exchanged.div_(self.world.virtual_world_size)
        step.write_model()
        step.clock.lap("communication")


class OverlappingReducer(Reducer):
    """The last layers' gradients travel while the backward pass works on the first layers'."""

    def __init__(self, world: World, updater: Updater) -> None:
        super().__init__(world, updater)
        self._updater = updater
        self._buckets = _cut_into_buckets(updater)
        #: The trained tensors whose gradients are whole, and the all-reduces under way.
        self._ready: set[int] = set()
        self._started: list[Any] = []

    def note_gradient(self, index: int) -> None:
        self._ready.add(index)
        self._start_ready_buckets()

    def sum(self) -> None:
        self._ready.update(range(len(self._updater.trained)))
        self._start_ready_buckets()
        with self._world.waiting():
            for work in self._started:
                work.wait()
        self._ready = set()
        self._started = []
        self._world.count_all_reduce(self._updater.gradients.nbytes)
        self._world.sum(self._loss_and_statistics)

    def _start_ready_buckets(self) -> None:
        """Every rank starts the buckets in one order, whatever order their gradients come in."""
        updater = self._updater
        for bucket in self._buckets[len(self._started) :]:
            if not self._ready.issuperset(bucket):
                return
            start = updater.span(updater.trained[bucket[-1]]).start
            stop = updater.span(updater.trained[bucket[0]]).stop
            with self._world.host_waiting():
                self._started.append(dist.all_reduce(updater.gradients[start:stop], async_op=True))


def _cut_into_buckets(updater: Updater) -> list[list[int]]:
    """Runs of neighbours in `updater.trained`, each from last to first. Deep layers come first."""
    buckets: list[list[int]] = []
    for index in reversed(range(len(updater.trained))):
        last = buckets[-1] if buckets else []
        is_full = sum(updater.slots[each].nbytes for each in last) >= BUCKET_BYTES
        # A group of tensors with other multipliers begins again with the net's last layers.
        if not last or is_full or updater.depths[index] > updater.depths[last[-1]]:
            buckets.append([])
        buckets[-1].append(index)
    return sorted(buckets, key=lambda bucket: -updater.depths[bucket[-1]])
