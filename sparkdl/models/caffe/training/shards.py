"""Puts a trainer's own shards in the place of a net's DataFrames."""

import os
from dataclasses import replace

from sparkdl.data.sources.columns import FrameDataset, dataset_of, map_store
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob


def with_shards(job: TrainingJob, spool: str, virtual_rank: int) -> TrainingJob:
    """`spool` is the folder in which the trainer's task has put them."""

    def localized(fed: NetWithInputs) -> NetWithInputs:
        feeds: list[NetInput] = []
        for feed in fed.feeds:
            if isinstance(frame := feed.dataset, FrameDataset):
                folder = frame.shard_folder(spool, virtual_rank)
                shard = dataset_of(map_store(folder) if os.path.isdir(folder) else {}, frame.name)
                twin = next(
                    (each.dataset for each in feeds if len(each.dataset) == len(shard)), shard
                )
                feed = NetInput(feed.spec, shard.with_blocks(twin.blocks), whole=len(frame))
            feeds.append(feed)
        return replace(fed, feeds=tuple(feeds))

    job = replace(job, train=localized(job.train), tests=tuple(map(localized, job.tests)))
    for feed in job.train.feeds:
        if not len(feed.dataset):
            raise SparkdlError(
                f"{feed.spec.source} gave other rows than when it was counted, and none for this "
                "trainer. Persist it, or write it to parquet first."
            )
    return job
