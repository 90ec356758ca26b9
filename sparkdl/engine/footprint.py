"""An estimate of what the fit of a task takes on its hosts."""

from contextlib import suppress
from dataclasses import replace
from weakref import WeakSet

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparkdl.data.streams.costs import memory_bytes
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.batches import make_batch, uses_global_generators
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.capacity import WeightSizes
from sparkdl.engine.job import TaskJob
from sparkdl.engine.losses import compute_loss
from sparkdl.engine.preparation import prepare_model
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SparkdlError
from sparkdl.gang.footprint import MEGABYTE, Footprint, Forks, Sizes
from sparkdl.gang.packages import Packages
from sparkdl.storage.large_files import LARGE_BYTES

#: What importing and using each adds to a process.
_LIBRARY_MB = {"transformers": 200, "timm": 100, "peft": 50, "torchmetrics": 100}
#: The backward pass adds the gradients of a few of them at a time.
_ACTIVATION_FACTOR = 1.25
#: Of a sharded model's gathered weights: as they arrive, in place, their gradients, and the sum.
_GATHERED_COPIES = 4
#: The driver has the model as it was given, and the copies that it tries out.
_TRIAL_COPIES = 3


def estimate(
    job: TaskJob,
    weights: WeightSizes,
    job_bytes: int,
    activation_bytes: int,
    packages: Packages,
    on_gpu: bool,
    gathered_bytes: int | None,
) -> Footprint:
    """It takes the optimizer to keep two values for each weight, as Adam does.

    `gathered_bytes` is set for a sharded model.
    """
    if gathered_bytes is None:
        # Beside the optimizer's two: the gradient, DDP's bucket, and two while the update is made.
        computing = weights.total + 6 * weights.trained
    else:
        trainers = len(job.training.shard_sizes)
        computing = (weights.total + 3 * weights.trained) // trainers
        computing += _GATHERED_COPIES * gathered_bytes
    sizes = Sizes(
        model=weights.saved,
        job=job_bytes,
        # Only the small files of a checkpoint are ever in memory.
        checkpoint=sum(min(size, LARGE_BYTES) for size in (weights.saved, 2 * weights.trained)),
        computing=computing + int(_ACTIVATION_FACTOR * activation_bytes),
        trial=_TRIAL_COPIES * weights.total if gathered_bytes is None else gathered_bytes,
        reading=memory_bytes(job.streamed.training) if job.streamed else 0,
        libraries=sum(_LIBRARY_MB.get(name, 0) for name in packages.needed) * MEGABYTE,
    )
    footprint = Footprint.of(sizes, on_gpu, loading_cores=1)
    if uses_global_generators(job.task):
        loaders = 2 if job.validation else 1
        forks = Forks.of(sizes, on_gpu, loaders, job.collate_workers)
        footprint = replace(footprint, forks=forks)
    return replace(footprint, packages=packages)


def measure_activations(job: TaskJob, rows: pa.RecordBatch) -> int:
    """The bytes that the loss of these rows keeps for its backward pass. None are kept here.

    It runs the loss in this process, which only sparkdl's own tasks are known to allow.
    """
    task, model = TaskBundle(job.task, job.options.seed).build_copy()
    prepare_model(replace(job, task=task), model, CPU)
    seen = WeakSet(each.untyped_storage() for each in model.parameters() if _is_dense(each))
    sizes = []

    def count(tensor: Tensor) -> None:
        if _is_dense(tensor) and tensor.untyped_storage() not in seen:
            seen.add(tensor.untyped_storage())
            sizes.append(tensor.untyped_storage().nbytes())

    # A fault in the rows or the model is for the trainers to report.
    with suppress(SparkdlError), seeded(job.options.seed), torch.enable_grad():
        batch = make_batch(task, rows, True, job.options.seed)
        if batch.kept:
            with saved_tensors_hooks(count, lambda nothing: nothing):
                compute_loss(task, model.train(), CPU.upload(batch.values))
    return sum(sizes)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
