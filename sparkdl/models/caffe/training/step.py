"""One trainer's own work, which a sync strategy puts together with the others'."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.clock import Clock
from sparkdl.engine.world import World
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.net.tracing import describe_totals
from sparkdl.models.caffe.training.loader import TrainLoader
from sparkdl.models.caffe.training.objective import Inputs, Objective
from sparkdl.models.caffe.training.state import TrainingState


class TrainStep:
    def __init__(
        self,
        virtual_ranks: Mapping[int, TrainingJob],
        parts: TrainingState,
        world: World,
        stream: TrainLoader,
        clock: Clock,
        debug_interval: int,
    ) -> None:
        self.job, self.world, self.clock = virtual_ranks[world.rank], world, clock
        self.updater, self.schedule, self._net = parts.updater, parts.schedule, parts.net
        self._objective = Objective(self.job, parts, world.device, parts.net.write)
        self._stream = stream
        self._debug_interval = (
            debug_interval if self.job.solver.debug_info or parts.net.debug else 0
        )
        #: The batches that it has computed, and its steps, counted on from the run's first
        #: iteration.
        self.batches, self._steps = 0, parts.first_iteration
        #: What each lane counts for, where an equal share is 1, and what they all do.
        self._weights = {
            virtual_rank: _weight(job, world.virtual_world_size)
            for virtual_rank, job in virtual_ranks.items()
        }
        self.share = sum(self._weights.values())

    def gradients(self, on_gradient: Callable[[int], object] | None = None) -> None:
        """Leaves the weighted sum over its lanes, of gradients and of the loss, in the updater.

        `on_gradient` may hear the index of a trained tensor as soon as its gradient is whole.
        """
        net, world, passes = self._net, self.world, self.job.solver.iter_size
        net.debug = bool(self._debug_interval) and self._steps % self._debug_interval == 0
        for virtual_rank, weight in self._weights.items():
            Accelerator.of(world.device).seed(self.job.seed, 1, self._steps, virtual_rank)
            for index in range(passes):
                inputs = self._stream.next(virtual_rank, self._steps)
                self.clock.lap("data")
                first, last = (
                    (virtual_rank, index) == (world.rank, 0),
                    (virtual_rank, index) == (world.virtual_ranks[-1], passes - 1),
                )
                if on_gradient and last and weight == 1 and self._objective.is_eager:
                    self._announcing(inputs, first, on_gradient)
                else:
                    loss, gradients = self._objective(inputs)
                    if weight != 1:
                        loss, gradients = (
                            loss * weight,
                            [None if each is None else each * weight for each in gradients],
                        )
                    self.updater.accumulate(loss, gradients, first)
                world.heartbeat.tick()
                self.batches += 1
                self.clock.lap("gradients")
        if net.debug:
            net.write(describe_totals(self.updater.weights, self.updater.gradients))
            net.debug = False
        self._steps += 1

    def rewind(self, iteration: int) -> None:
        self._steps = iteration

    def update(self, iteration: int) -> float:
        """Applies the gradients in the updater. Returns the rate."""
        rate = self.schedule.advance(iteration)
        self.updater.apply(rate, iteration + 1)
        self.clock.lap("updates")
        return rate

    def local_step(self, iteration: int) -> tuple[Tensor, float]:
        """An iteration on its own batches alone. Returns the loss and the rate."""
        self.gradients()
        if self.share != 1:
            self.updater.exchanged.div_(self.share)
        return self.loss(), self.update(iteration)

    def loss(self) -> Tensor:
        return self.updater.loss / self.job.solver.iter_size

    def gather_statistics(self) -> None:
        """From the net to `updater.statistics`."""
        if statistics := self._net.statistics():
            torch._foreach_copy_(self._places(statistics), statistics)

    def scatter_statistics(self) -> None:
        if statistics := self._net.statistics():
            torch._foreach_copy_(statistics, self._places(statistics))

    def _places(self, statistics: list[Tensor]) -> list[Tensor]:
        places = self.updater.statistics.split([each.numel() for each in statistics])
        return [place.view_as(each) for place, each in zip(places, statistics, strict=True)]

    def _announcing(
        self, inputs: Inputs, first: bool, on_gradient: Callable[[int], object]
    ) -> None:
        updater, taken = self.updater, set[int]()

        def take(index: int, gradient: Tensor | None) -> None:
            taken.add(index)
            updater.accumulate_one(index, gradient, first)
            on_gradient(index)

        with ExitStack() as hooks:
            for index, tensor in enumerate(updater.trained):
                hooks.enter_context(tensor.register_hook(partial(take, index)))
            loss, gradients = self._objective(inputs)
        for index in sorted(set(range(len(gradients))) - taken):
            take(index, gradients[index])
        updater.loss.copy_(loss) if first else updater.loss.add_(loss)


def _weight(job: TrainingJob, virtual_world_size: int) -> float:
    """Sources that are read in place have no shards, and all trainers count alike."""
    feed = job.train.feeds[0] if job.sync.weighted and job.train.feeds else None
    return (
        len(feed.dataset) * virtual_world_size / feed.whole
        if feed and feed.whole and feed.whole >= virtual_world_size
        else 1
    )
