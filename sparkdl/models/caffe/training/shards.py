"""Puts a trainer's own shards in the place of a net's DataFrames."""

from dataclasses import replace

from sparkdl.data.shards import Shard
from sparkdl.data.sources.columns import FrameDataset, ShardDataset
from sparkdl.data.sources.streamed import StreamedDataset
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob


def with_shards(job: TrainingJob, folder: str, virtual_rank: int) -> TrainingJob:
    """`folder` is where the trainer's task has written them."""
    train = _net_with_shards(job.train, folder, virtual_rank)
    tests = tuple(_net_with_shards(each, folder, virtual_rank) for each in job.tests)
    return replace(job, train=train, tests=tests)


def _net_with_shards(net: NetWithInputs, folder: str, virtual_rank: int) -> NetWithInputs:
    inputs: list[NetInput] = []
    for net_input in net.inputs:
        frame = net_input.dataset
        if isinstance(frame, FrameDataset) and not isinstance(frame, StreamedDataset):
            shard = ShardDataset.of(Shard.open(folder, frame.token, virtual_rank), frame.name)
            # Equally long shards stay paired only if they are shuffled in the same blocks.
            twin = next((each.dataset for each in inputs if len(each.dataset) == len(shard)), shard)
            net_input = NetInput(net_input.spec, shard.with_blocks(twin.blocks), whole=len(frame))
        inputs.append(net_input)
    return replace(net, inputs=tuple(inputs))
