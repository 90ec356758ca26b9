"""Makes a task's fresh module ready for its optimizer."""

from typing import Any

from torch import nn

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.batches import bad_row_error, describe_row, make_batch
from sparkdl.engine.evaluation import Evaluator
from sparkdl.engine.job import TaskJob
from sparkdl.engine.losses import compute_loss
from sparkdl.engine.seeds import seeded
from sparkdl.engine.task import freeze_layers


def prepare_model(job: TaskJob, model: nn.Module, accelerator: Accelerator) -> list[nn.Module]:
    """Returns the submodules that stay in evaluation mode.

    Those are the ones of frozenLayers, and those that `model()` has both frozen and put in it.
    """
    frozen = [part for part in model.modules() if not part.training and _is_frozen(part)]
    if is_lazy(model):
        _make_lazy_weights(job, model, accelerator)
    return frozen + freeze_layers(job.task, model, job.options.frozenLayers)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _is_frozen(part: nn.Module) -> bool:
    learns = [each.requires_grad for each in part.parameters()]
    return bool(learns) and not any(learns)


def sample_batch(job: TaskJob, training: bool) -> Any:
    """A new batch of the job's sample rows, on the host."""
    seed = job.options.seed
    with seeded(seed):
        batch = make_batch(job.task, job.sample, training, seed)
    if not batch.kept:
        raise bad_row_error(describe_row(job.sample, 0), batch.errors[0])
    return batch.values


def _make_lazy_weights(job: TaskJob, model: nn.Module, accelerator: Accelerator) -> None:
    """A lazy module makes its weights when it sees its first batch."""
    seed = job.options.seed
    values = accelerator.upload(sample_batch(job, training=True))
    with seeded(seed):
        Evaluator(accelerator).run([seed], lambda: compute_loss(job.task, model.eval(), values))
