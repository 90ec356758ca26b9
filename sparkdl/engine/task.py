"""Task: what is learned. The engine does everything else."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from torch import Tensor, nn

from sparkdl.data.collate import default_collate
from sparkdl.engine.freezing import freeze
from sparkdl.errors import SparkdlError

_METHODS = {
    "model": "model(self), which returns a torch module",
    "loss": "loss(self, model, batch), which returns the batch's mean loss",
    "predict": "predict(self, model, batch), which returns a dict of output columns",
    "evaluate": "evaluate(self, model, batch, metrics), which updates its metrics",
}


class Task:
    """A model, with its loss and its predictions. Subclass it, and override what you need.

    class Regression(sparkdl.Task):
        def model(self):
            return torch.nn.Linear(3, 1)

        def loss(self, model, batch):
            return (model(batch["features"])[:, 0] - batch["price"]).square().mean()

        def predict(self, model, batch):
            return {"estimate": model(batch["features"])[:, 0]}
    """

    # A saved subclass names its base class, and must do so by the public name.
    __module__ = "sparkdl"

    def model(self) -> nn.Module:
        """Make the module. This runs on the driver and on each trainer, with the same seed."""
        raise _lacks(self, "model")

    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Any]:
        """The mean loss of the batch's rows, or a dict of that as "loss" and more to log."""
        raise _lacks(self, "loss")

    def predict(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """For each output column, a tensor or a list with one entry for each row."""
        raise _lacks(self, "predict")

    def collate(self, rows: pa.RecordBatch, training: bool) -> Any:
        """Turn rows into a batch, which is any nest of tensors and other values."""
        return default_collate(rows)

    def optimizer(self, model: Any, steps: int) -> Any:
        """An Optimizer, or one and an LRScheduler, for a run of `steps` updates.

        None leaves the choice to the Params.
        """
        return None

    def model_blocks(self, model: Any) -> Iterable[nn.Module] | None:
        """The submodules that sharding gathers, and activationCheckpointing repeats, one at a time.

        None takes a transformer's blocks, or the members of the model's lists of layers.
        """
        return None

    def metrics(self) -> Mapping[str, Any]:
        """New torchmetrics, by name. Their states are merged over the trainers."""
        return {}

    def evaluate(self, model: Any, batch: Any, metrics: Mapping[str, Any]) -> None:
        """Update the metrics from one validation batch."""


class BuiltInTask(Task):
    """A task of sparkdl's own stages. It has a few more hooks, which are not public."""

    @property
    def uses_global_generators(self) -> bool:
        """Whether `make_batch` calls the user's code, and so must run as a user's collate does."""
        return False

    @property
    def counts_tokens(self) -> bool:
        """Whether its loss is a mean over tokens and not over rows. It then has `token_count`."""
        return False

    @property
    def determines_model(self) -> bool:
        """Whether its attributes hold all of its model, so that a fingerprint needs only them."""
        return False

    @property
    def has_hub_model(self) -> bool:
        """Whether all of its model is code of transformers or timm, which takes bfloat16 weights.

        The user's own code may read a weight's type, or turn autocast off.
        """
        return False

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> Any:
        """Stands in for `collate`, and raises BadRecord for a row that it cannot use.

        Unless `uses_global_generators`, it runs in a thread beside the model, so it draws from
        `seed` and never from a global generator.
        """
        return default_collate(rows)

    def token_count(self, batch: Any) -> int:
        """The number of tokens, above 0, that the batch's loss is the mean of."""
        raise NotImplementedError

    def truncated_count(self, batch: Any) -> int:
        """How many of the batch's rows were too long, and have been cut."""
        return 0

    def fixed_weights(self, model: Any) -> Collection[str]:
        """The names in the state_dict of what never changes, and what `model()` always gives.

        Those are neither exchanged nor checkpointed. It gets the module as `model()` returns it.
        """
        return ()

    def set_rank(self, rank: int, size: int) -> None:
        """A trainer's process calls this before `model`, with the number of trainers as `size`."""

    def freeze(self, model: Any, patterns: Sequence[str]) -> list[nn.Module]:
        """Apply frozenLayers. Returns the submodules that stay in evaluation mode."""
        return freeze(model, patterns)

    def parameter_groups(self, model: Any, rate: float, decay: float) -> list[dict[str, Any]]:
        """What the optimizer of the Params is given."""
        return [{"params": [each for each in model.parameters() if each.requires_grad]}]

    def title(self, model: Any) -> str:
        """What progress lines and the report call the run."""
        return type(model).__name__


def overrides(task: Task, method: str) -> bool:
    """Whether the task has its own version of one of Task's methods."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def require_method(task: Task, method: str) -> None:
    if not overrides(task, method):
        raise _lacks(task, method)


def freeze_layers(task: Task, model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Apply frozenLayers. Returns the submodules that stay in evaluation mode."""
    return (
        task.freeze(model, patterns) if isinstance(task, BuiltInTask) else freeze(model, patterns)
    )


def fixed_weights(task: Task, model: nn.Module) -> frozenset[str]:
    return frozenset(task.fixed_weights(model) if isinstance(task, BuiltInTask) else ())


def counts_tokens(task: Task) -> bool:
    return isinstance(task, BuiltInTask) and task.counts_tokens


def _lacks(task: Task, method: str) -> SparkdlError:
    return SparkdlError(f"{type(task).__name__} needs a method {_METHODS[method]}.")


def require_task(value: object) -> Task:
    if isinstance(value, type) and issubclass(value, Task):
        raise SparkdlError(f"task is the class {value.__name__}. Give {value.__name__}().")
    if not isinstance(value, Task):
        raise SparkdlError(
            f"task must be an instance of a subclass of sparkdl.Task, not a {type(value).__name__}."
        )
    for method in (
        "model",
        "loss",
        "predict",
        "collate",
        "optimizer",
        "model_blocks",
        "metrics",
        "evaluate",
    ):
        _check_signature(value, method)
    return value


def _check_signature(task: Task, method: str) -> None:
    name = f"{type(task).__name__}.{method}"
    found = getattr(task, method)
    if isinstance(found, nn.Module) or not callable(found):
        raise SparkdlError(
            f"{name} is a {type(found).__name__}, which hides the task's method of that name. "
            "Give the attribute another name."
        )
    arguments = list(inspect.signature(getattr(Task, method)).parameters)
    try:
        inspect.signature(found).bind(*arguments[1:])
    except TypeError:
        raise SparkdlError(f"{name} must take the arguments ({', '.join(arguments)}).") from None
