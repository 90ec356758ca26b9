"""Keeps the trainers of a sharded model in step.

FSDP pairs the trainers' exchanges by their order alone. If one skipped a block, or had no gradient
for a parameter, it would mix up the weights of different layers in silence.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.losses import leaves_of
from sparkdl.engine.sharding.unit import Unit
from sparkdl.engine.world import COLLECTIVE_TIMEOUT, World
from sparkdl.errors import SettingError

_REMEDY = (
    "Under sharding, every batch must go through the same blocks in the same order. Name larger "
    'blocks in the task\'s model_blocks, or set sharding="none".'
)
#: The number that stands for the end of a batch.
_END = -1


class Lockstep:
    def __init__(self, units: Sequence[Unit], world: World) -> None:
        """The last unit is the one that has all the others inside it."""
        self._units = units
        self._world = world
        # On the CPU, so that no GPU has to wait for the answers.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        #: For each parameter, whether a batch with real rows has used it in this step.
        self._is_used = torch.zeros(sum(len(unit.names) for unit in units), dtype=torch.bool)

    def enter(self, number: int) -> None:
        """Raises unless every trainer is about to run that unit."""
        highest, negated_lowest = self._maximum(torch.tensor([number, -number])).tolist()
        if highest != -negated_lowest:
            raise SettingError(
                f"one trainer came to {self._describe(highest)} while another came to "
                f"{self._describe(-negated_lowest)}. {_REMEDY}"
            )

    def end_batch(self) -> None:
        self.enter(_END)

    def with_same_gradients(self, loss: Tensor, is_filler: bool) -> Tensor:
        """The loss, with a gradient of zero for each parameter that only other trainers use."""
        reached = set(map(id, leaves_of(loss)))
        gathered: list[Tensor] = []
        flags = []
        for unit in self._units:
            # A block that has never run is in no loss.
            parameters = unit.gathered or unit.parameters()
            uses = [id(each) in reached for each in parameters]
            is_unreached = not any(uses) and unit is not self._units[-1]
            gathered += parameters
            flags += [(used, used and not is_filler, is_unreached) for used in uses]
        own = torch.tensor(flags, dtype=torch.uint8)
        used, used_by_rows, unreached = self._maximum(own.clone()).bool().unbind(1)
        if (used & unreached).any():
            owners = [unit.name for unit in self._units for _ in unit.names]
            name = owners[int((used & unreached).nonzero()[0])]
            raise SettingError(f'the loss depends on "{name}" only on some trainers. {_REMEDY}')
        self._is_used |= used_by_rows
        lacking = [gathered[place] for place in (used & ~own[:, 0].bool()).nonzero()[:, 0].tolist()]
        result: Tensor = _ZeroGradients.apply(loss, *lacking)  # type: ignore[no-untyped-call]
        return result

    def end_step(self) -> None:
        """A parameter that no real row has used gets no gradient, as without sharding."""
        parameters = [each for unit in self._units for each in unit.parameters()]
        for parameter, is_used in zip(parameters, self._is_used.tolist(), strict=True):
            if not is_used:
                parameter.grad = None
        self._is_used.zero_()

    def _maximum(self, values: Tensor) -> Tensor:
        with self._world.host_waiting():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values

    def _describe(self, number: int) -> str:
        return (
            "the end of its batch" if number == _END else f'the block "{self._units[number].name}"'
        )


class _ZeroGradients(torch.autograd.Function):
    """It never reads the parameters, whose values FSDP has freed."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.kinds = [(each.shape, each.dtype, each.device) for each in parameters]
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in context.kinds
        ]
        return gradients[0], *zeros
