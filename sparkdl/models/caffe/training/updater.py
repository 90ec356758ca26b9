"""Holds a net's weights, gradients and history in flat buffers, and applies the update."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.engine.accelerator import Accelerator
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.net.parameters import Learnable
from sparkdl.models.caffe.training.rules import Numbers, add_scaled, create_rule

#: Each tensor begins on a cache line.
_ALIGNMENT = 16
#: Below it, 1 - rate is not exact enough in a double.
_LEAST_FUSED_RATE = 1e-8


@dataclass(frozen=True)
class _Group:
    """Tensors with the same multipliers. They lie side by side, and are updated as one."""

    lr_mult: float
    decay_mult: float
    weights: Tensor
    gradients: Tensor
    history: Sequence[Tensor]


def _fused_sgd(group: _Group, rate: float, decay: float, momentum: float) -> None:
    """One pass over the memory. With the rate as 1 - dampening, torch's history is Caffe's."""
    torch._fused_sgd_(
        [group.weights],
        [group.gradients],
        list(group.history),
        weight_decay=decay,
        momentum=momentum,
        lr=1.0,
        dampening=1 - rate,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )


class Updater:
    """Moves the net's trained tensors into its own buffer. They stay the net's live tensors.

    Where a tensor cannot be a view of the buffer, `read_weights` and `write_weights` copy it.
    """

    def __init__(
        self,
        solver: pb.SolverParameter,
        learnables: Sequence[Learnable],
        accelerator: Accelerator,
        statistics: int = 0,
    ) -> None:
        """`statistics` is how many values of the net's statistics travel with the gradients."""
        device = accelerator.device
        self._has_views = accelerator.has_plain_memory
        self._solver = solver
        self._rule = create_rule(solver)
        self._learnables = learnables
        #: How many values of history the rule keeps for each weight.
        self.buffers = self._rule.buffers
        self._spans: dict[int, slice] = {}
        by_multipliers: dict[tuple[float, float], list[Tensor]] = {}
        for each in learnables:
            if each.tensor.requires_grad:
                key = (each.lr_mult, each.rules.decay_mult)
                by_multipliers.setdefault(key, []).append(each.tensor)
        extents = {}
        end = 0
        for key, tensors in by_multipliers.items():
            start = end
            for tensor in tensors:
                self._spans[id(tensor)] = slice(end, end + tensor.numel())
                end += math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT
            extents[key] = slice(start, end)
        self.weights = torch.zeros(end, device=device)
        self._history = torch.zeros(self._rule.buffers, end, device=device)
        #: The gradients, the loss and the statistics, so that one all-reduce carries them all.
        self.exchanged = torch.zeros(end + 1 + statistics, device=device)
        self.gradients = self.exchanged[:end]
        self.loss = self.exchanged[end]
        self.statistics = self.exchanged[end + 1 :]
        self.trained = [tensor for tensors in by_multipliers.values() for tensor in tensors]
        order = {id(each.tensor): index for index, each in enumerate(learnables)}
        #: The place of each of `trained` in the net.
        self.depths = [order[id(tensor)] for tensor in self.trained]
        self.slots = [self._view(self.gradients, tensor) for tensor in self.trained]
        self._weight_views = [self._view(self.weights, tensor) for tensor in self.trained]
        self.collect_weights()
        self._extents = extents
        self._fuses = (
            device.type == "cpu"
            and (solver.type, solver.regularization_type) == ("SGD", "L2")
            and solver.momentum > 0
            and not solver.snapshot_diff
        )
        self._groups = self._make_groups()

    def collect_weights(self) -> None:
        """Move each trained tensor into the buffer, unless it is there.

        A user's module may move its weights out as it runs, and they would then never learn. On a
        GPU, a recurrent module's `flatten_parameters` does.
        """
        if not self._has_views:
            return
        for tensor, view in zip(self.trained, self._weight_views, strict=True):
            if tensor.data_ptr() != view.data_ptr():
                tensor.data = view.copy_(tensor.detach())

    def read_weights(self) -> None:
        """Bring `weights` up to date with the net."""
        if not self._has_views:
            for tensor, view in zip(self.trained, self._weight_views, strict=True):
                view.copy_(tensor.detach())

    def write_weights(self) -> None:
        """Give the net `weights`."""
        if not self._has_views:
            with torch.no_grad():
                for tensor, view in zip(self.trained, self._weight_views, strict=True):
                    tensor.copy_(view)

    def copy_to_cpu(self) -> "Updater":
        """An updater with buffers of its own, which no net uses."""
        copied = copy.copy(self)
        copied.weights = self.weights.to("cpu", copy=True)
        copied.gradients = self.gradients.to("cpu", copy=True)
        copied._history = self._history.to("cpu", copy=True)
        copied._groups = copied._make_groups()
        return copied

    def span(self, tensor: Tensor) -> slice:
        return self._spans[id(tensor)]

    def accumulate_one(self, index: int, gradient: Tensor | None, first: bool) -> None:
        slot = self.slots[index]
        if gradient is None:
            if first:
                slot.zero_()
        elif first:
            slot.copy_(gradient)
        else:
            slot.add_(gradient)

    def accumulate(self, loss: Tensor, gradients: Sequence[Tensor | None], first: bool) -> None:
        """Take one batch's loss, and its gradient for each of `trained`."""
        slots = [self.loss]
        values = [loss.detach()]
        for slot, gradient in zip(self.slots, gradients, strict=True):
            if gradient is not None:
                slots.append(slot)
                values.append(gradient)
            elif first:
                slot.zero_()
        if first:
            torch._foreach_copy_(slots, values)
        else:
            torch._foreach_add_(slots, values)

    def numbers(self, rate: float, step: int) -> Numbers:
        """What `apply` needs for the update `step`, which counts from 1."""
        return self._rule.numbers(rate, step)

    def apply(self, numbers: Numbers) -> None:
        solver = self._solver
        # Caffe clips the sum over iter_size, and only then divides.
        if solver.clip_gradients >= 0:
            norm = self.gradients.square().sum().sqrt()
            limit = solver.clip_gradients
            self.gradients.mul_(torch.where(norm > limit, limit / norm, 1.0))
        if solver.iter_size > 1:
            self.gradients.div_(solver.iter_size)
        for group in self._groups:
            decay = solver.weight_decay * group.decay_mult
            rate = numbers.rate if group.lr_mult == 1 else numbers.rate * group.lr_mult
            if self._fuses and not isinstance(rate, Tensor) and abs(rate) > _LEAST_FUSED_RATE:
                _fused_sgd(group, rate, decay, solver.momentum)
                continue
            if decay:
                pull = group.weights.sign() if solver.regularization_type == "L1" else group.weights
                if self._rule.decouples_decay:
                    add_scaled(group.weights, pull, -decay * numbers.rate * group.lr_mult)
                else:
                    group.gradients.add_(pull, alpha=decay)
            change = self._rule.change(group.gradients, group.history, numbers._replace(rate=rate))
            group.weights.sub_(change)
            if solver.snapshot_diff:
                group.gradients.copy_(change)

    def coast(self, weights: Tensor, steps: int) -> None:
        """Moves a copy of the weights as far as momentum alone would in that many updates."""
        if self._solver.type in ("SGD", "Nesterov"):
            reach = sum(self._solver.momentum**step for step in range(1, steps + 1))
            weights.sub_(self._history[0], alpha=reach)

    def last_change(self, tensor: Tensor) -> Tensor:
        """What Caffe calls a tensor's diff, after an update. Kept only under `snapshot_diff`."""
        return self._view(self.gradients, tensor)

    def history(self) -> list[Tensor]:
        """In a solver state's order: the first buffer of every tensor, then the second."""
        return [self._view(row, each.tensor) for row in self._history for each in self._learnables]

    def restore(self, history: Sequence[Array]) -> None:
        own = self.history()
        if len(history) != len(own):
            raise SparkdlError(
                f"it has {len(history)} history blobs, but this net under {self._solver.type} has "
                f"{len(own)}. Resume with the net and the solver type that wrote it, or start "
                "from its model with -weights."
            )
        for index, (array, tensor) in enumerate(zip(history, own, strict=True)):
            # As in Caffe, only the number of values must agree.
            if array.size != tensor.numel():
                layer = self._learnables[index % len(self._learnables)].layer
                raise SparkdlError(
                    f'its history for layer "{layer}" is {format_shape(array.shape)}, but the '
                    f"layer needs {format_shape(tensor.shape)}. Resume with the net that wrote it."
                )
            tensor.copy_(torch.from_numpy(array).reshape(tensor.shape))

    def _make_groups(self) -> list[_Group]:
        return [
            _Group(*key, self.weights[at], self.gradients[at], self._history[:, at].unbind())
            for key, at in self._extents.items()
        ]

    def _view(self, flat: Tensor, tensor: Tensor) -> Tensor:
        """The part of `flat` for `tensor`. One that is not trained has none, and gets zeros."""
        span = self._spans.get(id(tensor))
        return torch.zeros(tensor.shape) if span is None else flat[span].view(tensor.shape)
