"""One trainer's rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sparkdl.data.shards import Shard
from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.rank_stream import NumberedIndex, RankStream
from sparkdl.engine.job import TaskJob
from sparkdl.gang.program import Worker
from sparkdl.gang.scratch import scratch_space, temporary_folder

#: The rows of one virtual rank.
RankRows = Shard | RankStream


@dataclass(frozen=True)
class TrainerShards:
    """One trainer's rows, by virtual rank."""

    training: Mapping[int, RankRows]
    validation: Mapping[int, RankRows]


@contextmanager
def opened_shards(job: TaskJob, worker: Worker) -> Iterator[TrainerShards]:
    ranks = range(worker.rank, worker.virtual_world_size, worker.size)
    if job.streamed:
        with opened_streams(job, ranks, worker.heartbeat.tick) as streams:
            yield streams
        return
    folder = worker.shards
    assert folder
    validating_ranks = ranks if job.validation else ()
    yield TrainerShards(
        training={rank: Shard.open(folder, "train", rank) for rank in ranks},
        validation={rank: Shard.open(folder, "validation", rank) for rank in validating_ranks},
    )


@contextmanager
def opened_streams(
    job: TaskJob, ranks: Sequence[int], on_progress: Callable[[], None] = lambda: None
) -> Iterator[TrainerShards]:
    """The virtual ranks of one trainer share its cache, which does not outlive the process."""
    rows = job.streamed
    assert rows

    def streams(stored: RowIndex, seed: int | None, folder: str) -> dict[int, RankRows]:
        index = NumberedIndex.of(stored)
        order = StreamOrder(index.groups, len(job.training.shard_sizes), seed, rows.cache_bytes)
        cache_bytes = rows.cache_bytes // max(1, len(ranks))
        return {
            rank: RankStream(
                index,
                order,
                rank,
                rows.projection,
                folder,
                cache_bytes,
                on_progress,
                end=math.ceil(job.options.epochs * order.sizes[rank]),
            )
            for rank in ranks
        }

    with temporary_folder(scratch_space(), "sparkdl-cache-") as folder:
        yield TrainerShards(
            training=streams(rows.training, job.options.seed, folder),
            validation=streams(rows.validation, None, folder) if rows.validation else {},
        )
