"""An estimate of what the fit of a task takes on its hosts."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakSet

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sparkdl.engine.accelerator import CPU
from sparkdl.engine.batches import make_batch, uses_global_generators
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.job import TaskJob
from sparkdl.engine.losses import compute_loss
from sparkdl.engine.preparation import prepare_model
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SparkdlError
from sparkdl.gang.footprint import MEGABYTE, Footprint, Forks, Sizes
from sparkdl.gang.packages import Packages

#: What importing and using each adds to a process.
_LIBRARY_MB = {"transformers": 200, "timm": 100, "peft": 50, "torchmetrics": 100}
#: The backward pass adds the gradients of a few of them at a time.
_ACTIVATION_FACTOR = 1.25


@dataclass(frozen=True)
class WeightSizes:
    """In bytes."""

    #: Those that are checkpointed, and those of them that learn.
    saved: int
    trained: int
    #: Those that are neither, such as the base model's under LoRA.
    fixed: int

    @staticmethod
    def of(model: nn.Module, fixed: Collection[str]) -> "WeightSizes":
        """A lazy layer that the loss never calls still has no size, and is left out."""
        named = (*model.named_parameters(), *model.named_buffers())
        tensors = {name: each for name, each in named if not nn.parameter.is_lazy(each)}
        sizes = {name: each.numel() * each.element_size() for name, each in tensors.items()}
        return WeightSizes(
            saved=sum(size for name, size in sizes.items() if name not in fixed),
            trained=sum(size for name, size in sizes.items() if tensors[name].requires_grad),
            fixed=sum(size for name, size in sizes.items() if name in fixed),
        )


def estimate(
    job: TaskJob,
    weights: WeightSizes,
    job_bytes: int,
    activation_bytes: int,
    packages: Packages,
    on_gpu: bool,
) -> Footprint:
    """It takes the optimizer to keep two values for each weight, as Adam does."""
    best = weights.saved if job.options.watched_score else 0
    # Beside the optimizer's two: the gradient, DDP's bucket, and two while the update is made.
    training = 6 * weights.trained
    training += int(_ACTIVATION_FACTOR * activation_bytes)
    sizes = Sizes(
        model=weights.saved,
        job=job_bytes,
        checkpoint=weights.saved + 2 * weights.trained + best,
        computing=weights.saved + weights.fixed + training,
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
