"""Scores a test net during training, as Caffe does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.world import World
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.feeding import DeviceLoader, Draws, check_fed
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.models.caffe.net.net import Net
from sparkdl.report.events import Validation


class Validator:
    """The trainers share out the `test_iter` batches, so the scores do not depend on how many."""

    def __init__(self, job: TrainingJob, index: int, net: Net) -> None:
        self._job, self.index, self.net = job, index, net
        self._losses = net.graph.loss_weights if job.solver.test_compute_loss else {}
        self._wanted = (*map(net.graph.find, net.graph.outputs), *self._losses)
        self._route = net.route(self._wanted, with_effects=True)
        #: How many trainers take part, or None for all. Batch b goes to rank b modulo that.
        self.readers = 1 if self._route.carries_state else None
        check_fed(net, self._route, job.tests[index])

    @torch.no_grad()
    def run(
        self,
        iteration: int,
        virtual_ranks: Mapping[int, TrainingJob],
        world: World,
        on_skip: Callable[[Mapping[str, str]], object],
    ) -> Validation:
        """Every rank must call this at the same iteration."""
        net, readers = self.net, self.readers or world.virtual_world_size
        sizes = [torch.Size(net.shapes[slot]).numel() for slot in self._wanted]
        # The last is the sum of the batches' weights.
        sums = torch.zeros(sum(sizes) + 1, dtype=torch.float64, device=world.device)
        *totals, count = sums.split([*sizes, 1])
        draws = Draws(self._job.seed, False, 0)
        for virtual_rank, job in virtual_ranks.items():
            fed = job.tests[self.index]
            batches = [
                batch for batch in self._batches(iteration, fed) if batch % readers == virtual_rank
            ]
            positions, share = partial(_positions, batches, readers), _share(fed, readers)
            with closing(
                DeviceLoader(net, self._route, fed, world.device, positions, on_skip, draws)
            ) as feeder:
                for batch in batches:
                    Accelerator.of(world.device).seed(job.seed, 2, self.index, batch)
                    inputs = next(feeder)[0]
                    with Accelerator.of(world.device, job.devices.precision).autocast():
                        self._add(inputs, totals, share)
                    count += share
                    world.heartbeat.tick()
        world.sum(sums)
        means = [(total / count).tolist() for total in totals]
        losses = zip(self._losses.values(), means[len(net.graph.outputs) :], strict=True)
        loss = sum(weight * sum(values) for weight, values in losses)
        scores = dict(zip(net.graph.outputs, means, strict=False))
        return Validation(iteration, self.index, scores, loss if self._losses else None)

    def _batches(self, iteration: int, fed: NetWithInputs) -> Sequence[int]:
        """Each validation reads on from where the last one stopped."""
        solver = self._job.solver
        count = solver.test_iter[self.index]
        first = count * (iteration // solver.test_interval - (not solver.test_initialization))
        batches = range(first, first + count)
        if fed.feeds and (whole := fed.feeds[0].whole):
            return [batch % -(-whole // fed.feeds[0].spec.batch_size) for batch in batches]
        return batches

    def _add(self, inputs: Mapping[str, Tensor], totals: Sequence[Tensor], share: float) -> None:
        values = self.net.run(inputs, self._wanted, with_effects=True)
        for slot, total, value in zip(self._wanted, totals, values, strict=True):
            if value.numel() != len(total):
                raise SparkdlError(
                    f"{self.net.graph.producers[slot].place}: the size of its top changes from "
                    "batch to batch, so it has no mean. End it with a Silence layer."
                )
            total.add_(value.flatten(), alpha=share)


def _share(fed: NetWithInputs, readers: int) -> float:
    """What a trainer's batches count for. One that only repeats a few rows counts for those."""
    if readers == 1 or not fed.feeds or fed.feeds[0].whole is None:
        return 1
    return min(1, len(fed.feeds[0].dataset) / fed.feeds[0].spec.batch_size)


def _positions(batches: Sequence[int], readers: int, _: int, feed: NetInput) -> Iterator[range]:
    size, share = feed.spec.batch_size, 1 if feed.whole is None else readers
    return (range(batch // share * size, (batch // share + 1) * size) for batch in batches)
