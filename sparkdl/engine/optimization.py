"""A task's optimizer, its scheduler and the clipping of its gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from sparkdl import user_code
from sparkdl.config.training import TrainingOptions
from sparkdl.engine.sharding.parts import own_part
from sparkdl.engine.task import BuiltInTask, Task
from sparkdl.errors import SettingError, SparkdlError

_OPTIMIZER_OPTIONS = ("optimizer", "learningRate", "weightDecay", "schedule")

#: Gives the norm of some gradients together.
TotalNorm = Callable[[list[Tensor]], Tensor]


class Optimization:
    def __init__(self, task: Task, model: nn.Module, options: TrainingOptions, steps: int) -> None:
        """`steps` is the number of updates in the whole run."""
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        if not self._parameters:
            raise SparkdlError(
                "the model has no weights that require a gradient, so none can learn."
            )
        self._max_norm = options.clipGradNorm
        own = _tasks_own(task, model, options, steps)
        #: Whether the optimizer comes from the task's method, and not from the Params.
        self.is_tasks_own = own is not None
        self.optimizer, self._scheduler = own or _from_options(task, model, options, steps)
        #: The iteration whose rate the scheduler has set.
        self._iteration = 0

    @property
    def rate(self) -> float:
        """That of the first group of parameters."""
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    @property
    def kind(self) -> str | None:
        """It is "adam" for Adam and AdamW, "sgd" for SGD with momentum, and otherwise None."""
        optimizer = self.optimizer
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            return "adam"
        has_momentum = type(optimizer) is torch.optim.SGD and optimizer.defaults["momentum"]
        return "sgd" if has_momentum else None

    @property
    def plateau_mode(self) -> str | None:
        """Set if the scheduler watches a validation score: "min" or "max"."""
        return self._scheduler.mode if isinstance(self._scheduler, ReduceLROnPlateau) else None

    @property
    def has_hooks(self) -> bool:
        optimizer = self.optimizer
        return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)

    def advance_to(self, iteration: int) -> None:
        """Step the scheduler once for each iteration that has passed."""
        while self._iteration < iteration:
            self._iteration += 1
            if self._scheduler and not self.plateau_mode:
                with user_code.running("the scheduler"):
                    self._scheduler.step()

    def note_score(self, score: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(score)

    def apply(self, total_norm: TotalNorm = nn.utils.get_total_norm) -> None:
        """Update the weights from their gradients, and clear those."""
        is_fused = self.optimizer.defaults.get("fused") and not self.is_tasks_own
        if is_fused and not all(each.is_contiguous() for each in self._parameters):
            # The task has changed a weight's layout, and the fused kernel would mix up its values.
            for settings in (self.optimizer.defaults, *self.optimizer.param_groups):
                settings.update(fused=None, foreach=True)
            is_fused = False
        for parameter in self._parameters:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                sparse = gradient.coalesce()
                # Adam and weight decay take no sparse gradients.
                parameter.grad = sparse if self.is_tasks_own else sparse.to_dense()
            elif is_fused and not gradient.is_contiguous():
                # A hook may have set it, and it must have the layout of its weight too.
                parameter.grad = gradient.contiguous()
        if self._max_norm:
            self._clip(self._max_norm, total_norm)
        with user_code.running("the optimizer"):
            self.optimizer.step()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        """Its tensors are the optimizer's own, which the next update changes."""
        return {
            "iteration": self._iteration,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
        }

    def copied_state(self) -> dict[str, Any]:
        """A copy on the CPU."""
        copied: dict[str, Any] = tree_map_only(Tensor, _copy_to_cpu, self.state())
        return copied

    def numbered_parameters(self) -> list[Tensor]:
        """In the order in which the optimizer's state numbers them."""
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def load_state(self, state: dict[str, Any]) -> None:
        self._iteration = state["iteration"]
        self.optimizer.load_state_dict(self._with_own_kernel(state["optimizer"]))
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])

    def _with_own_kernel(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A state from another kind of device may name a fused kernel that this one lacks."""
        if self.optimizer.defaults.get("fused"):
            return saved
        groups = [
            each | {"fused": None} if each.get("fused") else each for each in saved["param_groups"]
        ]
        return saved | {"param_groups": groups}

    def _clip(self, max_norm: float, total_norm: TotalNorm) -> None:
        """As `clip_grad_norm_` does, which takes no sparse gradients."""
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        values = [each.values() if each.is_sparse else each for each in gradients]
        if values:
            factor = torch.clamp(max_norm / (total_norm(values) + 1e-6), max=1.0)
            torch._foreach_mul_([own_part(each) for each in values], factor)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _tasks_own(
    task: Task, model: nn.Module, options: TrainingOptions, steps: int
) -> tuple[Optimizer, LRScheduler | None] | None:
    method = f"{type(task).__name__}.optimizer"
    with user_code.running(method):
        result = task.optimizer(model, steps)
    if result is None:
        return None
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    optimizer, scheduler = result if is_pair else (result, None)
    if not (isinstance(optimizer, Optimizer) and isinstance(scheduler, LRScheduler | None)):
        raise SparkdlError(
            f"{method} returned {_kinds(result)}, but must return a torch Optimizer, or a pair of "
            "an Optimizer and an LRScheduler."
        )
    for name in options.given.intersection(_OPTIMIZER_OPTIONS):
        raise SettingError(f"{name} would have no effect, since {method} decides. Remove it.")
    known = set(map(id, model.parameters()))
    if any(id(each) not in known for group in optimizer.param_groups for each in group["params"]):
        raise SparkdlError(
            f"{method} is given weights that are not the model's. They would be neither shared "
            "between trainers nor saved. Make them part of the module that model() returns."
        )
    return optimizer, scheduler


def _kinds(result: object) -> str:
    parts = result if isinstance(result, tuple | list) else [result]
    return " and ".join(f"a {type(each).__name__}" for each in parts)


def _from_options(
    task: Task, model: nn.Module, options: TrainingOptions, steps: int
) -> tuple[Optimizer, LRScheduler | None]:
    rate = options.learningRate
    if rate is None:
        rate = 0.01 if options.optimizer == "sgd" else 0.001
    if isinstance(task, BuiltInTask):
        groups = task.parameter_groups(model, rate, options.weightDecay)
    else:
        groups = [{"params": [each for each in model.parameters() if each.requires_grad]}]
    kinds: dict[str, Any] = {
        "adamw": torch.optim.AdamW,
        "adam": torch.optim.Adam,
        "sgd": partial(torch.optim.SGD, momentum=0.9),
    }
    kind = kinds[options.optimizer]
    kernel = _fastest_kernel(model, options)
    optimizer = kind(groups, lr=rate, weight_decay=options.weightDecay, **kernel)
    if options.schedule == "constant":
        return optimizer, None
    return optimizer, LambdaLR(optimizer, lambda step: _warm_cosine(step, steps))


def _fastest_kernel(model: nn.Module, options: TrainingOptions) -> dict[str, bool]:
    """The optimizer's keywords that choose how it computes an update."""
    if options.sharding != "none":
        # Updating all tensors at once takes as much memory again as the weights.
        return {"foreach": False}
    # The fused kernel reads a weight, its gradient and its state as plain runs of memory.
    trained = [each for each in model.parameters() if each.requires_grad]
    if not all(each.is_cpu or each.is_cuda for each in trained):
        # XLA has neither kind of kernel, and fuses the update itself.
        return {"foreach": False}
    are_plain = all(map(_is_plain, trained))
    # Fused SGD fails if one parameter gets its first gradient later than another.
    if are_plain and options.optimizer != "sgd":
        return {"fused": True}
    return {"foreach": True}


def _is_plain(parameter: Tensor) -> bool:
    is_dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_dense and parameter.dtype == torch.float32 and parameter.is_contiguous()


def _warm_cosine(step: int, steps: int) -> float:
    """Rises in a line over the first twentieth of the steps, and then falls to 0."""
    warm_up = steps // 20
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
