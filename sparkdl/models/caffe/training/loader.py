"""The batches that one trainer trains on."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count

from torch import Tensor

from sparkdl.data.order import random_bits
from sparkdl.engine.world import World
from sparkdl.models.caffe.feeding import DeviceLoader, Draws
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.training.state import TrainingState


class TrainLoader:
    """`lanes` has the job as each planned trainer, of those that this one stands for, sees it."""

    def __init__(
        self,
        virtual_ranks: Mapping[int, TrainingJob],
        parts: TrainingState,
        world: World,
        on_skip: Callable[[Mapping[str, str]], object],
    ) -> None:
        self._virtual_ranks, self._parts, self._world, self._on_skip = (
            virtual_ranks,
            parts,
            world,
            on_skip,
        )
        self._job = virtual_ranks[world.rank]
        self._feeders: dict[int, DeviceLoader] = {}

    def next(self, virtual_rank: int, iteration: int) -> dict[str, Tensor]:
        """`iteration` matters only where the stream has to be opened."""
        if virtual_rank not in self._feeders:
            job, parts, world = self._virtual_ranks[virtual_rank], self._parts, self._world
            positions = partial(
                _positions,
                self.records_read(iteration),
                job.seed,
                virtual_rank,
                world.virtual_world_size,
            )
            draws, device = Draws(job.seed, parts.shuffle, virtual_rank), world.device
            ahead = job.cuda_graph and device.type == "cuda"
            self._feeders[virtual_rank] = DeviceLoader(
                parts.net, parts.route, job.train, device, positions, self._on_skip, draws, ahead
            )
        return next(self._feeders[virtual_rank])[0]

    def records_read(self, iteration: int) -> list[int]:
        """For each feed, by all trainers together. A run may resume with another batch size."""
        job, batches = self._job, self._job.solver.iter_size * self._world.virtual_world_size
        saved = job.resume.state.resume if job.resume else None
        if saved and len(saved.records_read) == len(job.train.feeds):
            starts, since = list(saved.records_read), iteration - self._parts.first_iteration
        else:
            starts, since = [0] * len(job.train.feeds), iteration
        pairs = zip(starts, job.train.feeds, strict=True)
        return [start + since * batches * feed.spec.batch_size for start, feed in pairs]

    def close(self) -> None:
        """Stop reading ahead, and let go of the data. The next batch opens it again."""
        while self._feeders:
            self._feeders.popitem()[1].close()


def _positions(
    starts: list[int], seed: int, virtual_rank: int, virtual_ranks: int, index: int, feed: NetInput
) -> Iterator[range]:
    size, start = feed.spec.batch_size, starts[index]
    if feed.spec.rand_skip:
        start += int(random_bits(1, seed, 2)[0]) % feed.spec.rand_skip
    firsts = (
        count(start + virtual_rank * size, virtual_ranks * size)
        if feed.whole is None
        else count(start // virtual_ranks, size)
    )
    return (range(first, first + size) for first in firsts)
