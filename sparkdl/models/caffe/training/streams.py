"""Gives a trainer its share of the sources that are streamed, and keeps track of their order."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from sparkdl.data.sources.streamed import Cache, StreamedDataset
from sparkdl.data.streams.costs import warn_of_repeated_reading
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob


def shuffles_stream(job: TrainingJob, shuffle: bool) -> bool:
    """Only a shuffled stream has a cache, and an order of its own."""
    return shuffle and any(isinstance(each.dataset, StreamedDataset) for each in job.train.inputs)


def with_streams(
    job: TrainingJob,
    shuffle: bool,
    virtual_rank: int,
    virtual_world_size: int,
    cache: Cache,
    on_progress: Callable[[], None],
) -> TrainingJob:
    """A shuffled source is split among the ranks.

    Any other is read as an LMDB is: every rank passes over all of it, and takes batches in turn.
    """

    def own_input(net_input: NetInput, is_split: bool) -> NetInput:
        source = net_input.dataset
        if not isinstance(source, StreamedDataset):
            return net_input
        if is_split and len(source) >= virtual_world_size:
            end = job.solver.max_iter * job.solver.iter_size * net_input.spec.batch_size
            share = source.share(virtual_rank, virtual_world_size, cache, on_progress, end)
            return NetInput(net_input.spec, share, whole=len(source))
        return NetInput(net_input.spec, source.share(0, 1, cache, on_progress))

    def own_net(net: NetWithInputs, is_split: bool) -> NetWithInputs:
        return replace(net, inputs=tuple(own_input(each, is_split) for each in net.inputs))

    tests = tuple(own_net(each, is_split=False) for each in job.tests)
    return replace(job, train=own_net(job.train, is_split=shuffle), tests=tests)


def stream_order(job: TrainingJob, shuffle: bool, virtual_world_size: int) -> bytes:
    """For a snapshot: names the order of streamed records. It is empty if none are streamed."""
    sources = [each.dataset for each in job.train.inputs]
    digests = [
        source.order_digest(virtual_world_size, shuffle)
        for source in sources
        if isinstance(source, StreamedDataset)
    ]
    return hashlib.sha256(b"".join(digests)).hexdigest().encode() if digests else b""


def check_streams(job: TrainingJob, shuffle: bool, virtual_world_size: int) -> None:
    """Refuses what would part records that belong together, and warns of what may surprise."""
    if shuffles_stream(job, shuffle):
        _check_shuffled(job, virtual_world_size)
    _warn_of_another_order(job, stream_order(job, shuffle, virtual_world_size))


def _check_shuffled(job: TrainingJob, virtual_world_size: int) -> None:
    source, *others = (each.dataset for each in job.train.inputs)
    if others:
        raise SparkdlError(
            f"{job.train.net.definition.title} has several data layers, whose records would not "
            "stay paired in a shuffled stream. Read all the columns with one CoSData layer, add "
            "-noShuffle, or remove -stream."
        )
    assert isinstance(source, StreamedDataset)
    ranks = min(virtual_world_size, len(source))
    warn_of_repeated_reading(source.index, ranks, source.cache_bytes)


def _warn_of_another_order(job: TrainingJob, order: bytes) -> None:
    saved = job.resume.state.resume if job.resume else None
    if not (job.resume and saved) or saved.stream_order == order:
        return
    if not order:
        difference = "with -stream"
    elif not saved.stream_order:
        difference = "without -stream"
    else:
        difference = "with other files, another -cacheSize or shuffle, or other trainers"
    log.warning(
        "%s was made %s. Training goes on from its weights and its iteration, but the records may "
        "come in another order, so the current epoch may repeat some and miss others.",
        job.resume.name,
        difference,
    )
