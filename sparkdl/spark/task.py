"""One Spark task, which is a slot of a gang. It runs in Spark's worker, and loads no torch."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from pyspark import SparkFiles, TaskContext

from sparkdl.engine.devices import granted_gpus
from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.gang.packages import Packages
from sparkdl.gang.scratch import scratch_space, temporary_folder
from sparkdl.gang.slot import Slot, SlotSpec
from sparkdl.spark.sharding import write_shards


@dataclass(frozen=True)
class SlotTask:
    """It ends, and ends its trainers, when the driver hangs up."""

    spec: SlotSpec
    #: Gives the pickled program, which the task only passes on.
    read_program: Callable[[], bytes]
    #: What the trainers import. A survey may not have seen this executor.
    packages: Packages

    def __call__(self, batches: Iterable[Any] | None) -> Iterator[Any]:
        """`batches` is this task's partition of the job's rows, if the job has any."""
        context = TaskContext.get()
        assert context
        with closing(Slot(self.spec, context.partitionId())) as slot, ExitStack() as shards:
            if not slot.wait_for_gang():
                return iter(())
            folder = None
            if batches is not None:
                folder = shards.enter_context(temporary_folder(scratch_space()))
            try:
                self.packages.require()
                slot.start(
                    program=self.read_program(),
                    shards=folder,
                    staged=SparkFiles.getRootDirectory(),
                    environment=_gpu_environment(context),
                )
                if batches is not None and folder:
                    _write_shards(batches, folder)
            except SparkdlError as error:
                slot.fail(error)
            else:
                # A shard that a trainer has mapped needs no name, and then goes with the trainer.
                slot.relay(release_shards=shards.close)
        return iter(())


def _gpu_environment(context: TaskContext) -> dict[str, str]:
    if "gpu" not in context.resources():
        return {}
    granted = granted_gpus(
        context.resources()["gpu"].addresses, os.environ.get("CUDA_VISIBLE_DEVICES")
    )
    return {"CUDA_VISIBLE_DEVICES": ",".join(granted)}


def _write_shards(batches: Iterable[Any], folder: str) -> None:
    try:
        write_shards(batches, folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFull(
            f"{folder} has no room for this task's shard. Raise clusterSize, or move "
            "spark.local.dir."
        ) from None
