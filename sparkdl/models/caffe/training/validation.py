"""Scores a test net during training, as Caffe does."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from sparkdl.engine.evaluation import Evaluator
from sparkdl.engine.world import World
from sparkdl.errors import SparkdlError
from sparkdl.gang.protocol import Emit
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.models.caffe.loading import DeviceLoader, ReadOrder, check_inputs
from sparkdl.models.caffe.net.detections import refuse_mean_of_detections
from sparkdl.models.caffe.net.net import Net
from sparkdl.report.events import Validation

OnSkip = Callable[[Mapping[str, str]], object]


class Validator:
    """The trainers share out the `test_iter` batches, so the scores do not depend on how many."""

    def __init__(self, job: TrainingJob, index: int, net: Net) -> None:
        self._job = job
        #: Which of the solver's test nets it is.
        self.index = index
        self.net = net
        self._loss_weights = net.graph.loss_weights if job.solver.test_compute_loss else {}
        self._slots = (*map(net.graph.find, net.graph.outputs), *self._loss_weights)
        self._route = net.route(self._slots, with_effects=True)
        #: How many virtual ranks take part, or None for all. They take the batches in turn.
        self.readers = 1 if self._route.carries_state else None
        check_inputs(net, self._route, job.tests[index])
        refuse_mean_of_detections(net.graph)

    def run(
        self, iteration: int, jobs: Mapping[int, TrainingJob], world: World, on_skip: OnSkip
    ) -> Validation:
        """Every rank must call this at the same iteration."""
        net = self.net
        readers = self.readers or world.virtual_world_size
        evaluator = Evaluator(world.accelerator, world.heartbeat.tick)
        sizes = [math.prod(net.shapes[slot]) for slot in self._slots]
        # One all-reduce carries the total of each blob, and then the sum of the batches' weights.
        sums = torch.zeros(sum(sizes) + 1, dtype=torch.float64, device=world.device)
        *totals, total_weight = sums.split([*sizes, 1])
        for virtual_rank, job in jobs.items():
            test = job.tests[self.index]
            batches = self._batches(iteration, test)
            own_batches = [batch for batch in batches if batch % readers == virtual_rank]
            weight = _batch_weight(test, readers)
            positions = partial(_positions, own_batches, readers)
            order = ReadOrder(job.seed, False, 0)
            loader = DeviceLoader(
                net, self._route, test, world.accelerator, positions, on_skip, order
            )
            with closing(loader):
                for batch in own_batches:
                    inputs, _ = next(loader)
                    add = partial(self._add, inputs, totals, weight)
                    evaluator.run((job.seed, 2, self.index, batch), add)
                    total_weight += weight
        world.sum(sums)
        return self._result(iteration, [(total / total_weight).tolist() for total in totals])

    def _result(self, iteration: int, means: list[list[float]]) -> Validation:
        outputs = self.net.graph.outputs
        scores = dict(zip(outputs, means, strict=False))
        losses = zip(self._loss_weights.values(), means[len(outputs) :], strict=True)
        loss = sum(weight * sum(values) for weight, values in losses)
        return Validation(iteration, self.index, scores, loss if self._loss_weights else None)

    def _batches(self, iteration: int, test: NetWithInputs) -> Sequence[int]:
        """Each validation reads on from where the last one stopped."""
        solver = self._job.solver
        count = solver.test_iter[self.index]
        earlier = iteration // solver.test_interval
        if not solver.test_initialization:
            earlier -= 1
        batches = range(count * earlier, count * (earlier + 1))
        if test.inputs and (records := test.inputs[0].whole):
            batches_per_epoch = math.ceil(records / test.inputs[0].spec.batch_size)
            return [batch % batches_per_epoch for batch in batches]
        return batches

    def _add(self, inputs: Mapping[str, Tensor], totals: Sequence[Tensor], weight: float) -> None:
        values = self.net.run(inputs, self._slots, with_effects=True)
        for slot, total, value in zip(self._slots, totals, values, strict=True):
            if value.numel() != len(total):
                raise SparkdlError(
                    f"{self.net.graph.producers[slot].place}: the size of its top changes from "
                    "batch to batch, so it has no mean. End it with a Silence layer."
                )
            total.add_(value.flatten(), alpha=weight)


def validate_all(
    validators: Sequence[Validator],
    jobs: Mapping[int, TrainingJob],
    world: World,
    on_skip: OnSkip,
    emit: Emit,
    iteration: int,
) -> bool:
    """Returns False, since a solver never ends its training for a score."""
    for validator in validators:
        emit(validator.run(iteration, jobs, world, on_skip))
    return False


def _batch_weight(test: NetWithInputs, readers: int) -> float:
    """A batch that only repeats the few rows of a small shard counts for those rows."""
    if readers == 1 or not test.inputs or test.inputs[0].whole is None:
        return 1
    first = test.inputs[0]
    return min(1, len(first.dataset) / first.spec.batch_size)


def _positions(
    batches: Sequence[int], readers: int, _: int, net_input: NetInput
) -> Iterator[range]:
    size = net_input.spec.batch_size
    # A shard holds only its own reader's batches.
    stride = 1 if net_input.whole is None else readers
    firsts = (batch // stride * size for batch in batches)
    return (range(first, first + size) for first in firsts)
