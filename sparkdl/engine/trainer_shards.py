"""One trainer's rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sparkdl.data.shards import Shard
from sparkdl.engine.job import TaskJob
from sparkdl.gang.program import Worker

#: The rows of one virtual rank.
RankRows = Shard


@dataclass(frozen=True)
class TrainerShards:
    """One trainer's rows, by virtual rank."""

    training: Mapping[int, RankRows]
    validation: Mapping[int, RankRows]


@contextmanager
def opened_shards(job: TaskJob, worker: Worker) -> Iterator[TrainerShards]:
    folder = worker.shards
    assert folder
    ranks = range(worker.rank, worker.virtual_world_size, worker.size)
    validating_ranks = ranks if job.validation else ()
    yield TrainerShards(
        training={rank: Shard.open(folder, "train", rank) for rank in ranks},
        validation={rank: Shard.open(folder, "validation", rank) for rank in validating_ranks},
    )
