"""A task's module under torch's FSDP2."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from sparkdl.engine.building.on_meta import replace_values
from sparkdl.engine.losses import OUTSIDE_BLOCK_ADVICE
from sparkdl.engine.sharding.checks import sharded_blocks
from sparkdl.engine.sharding.collectives import GatherWeights, SumGradients
from sparkdl.engine.sharding.lockstep import Lockstep
from sparkdl.engine.sharding.parts import is_sharded, own_part
from sparkdl.engine.sharding.unit import Unit
from sparkdl.engine.task import Task
from sparkdl.engine.world import World
from sparkdl.errors import SparkdlError

T = TypeVar("T")


class ShardedModel:
    """Making one shards the module in place. Its parameters then need loading.

    Every rank must make the same calls.
    """

    def __init__(self, task: Task, model: nn.Module, world: World) -> None:
        self._world = world
        self._root: Any = _Root(model)
        # FSDP takes the inner units first.
        modules = [*reversed(sharded_blocks(task, model).items()), ("", self._root)]
        self._units: list[Unit] = []
        taken: set[int] = set()
        for name, module in modules:
            self._units.append(Unit(name, module, taken))
            taken.update(map(id, module.parameters()))
        attributes = {name: vars(each) for name, each in model.named_parameters()}
        # torch's own choice of a group would use NCCL even for trainers that share a GPU.
        group: Any = dist.group.WORLD
        with world.waiting():
            mesh = DeviceMesh.from_group(group, world.device.type)
            self._lockstep = Lockstep(self._units, world)
        #: FSDP cannot split these, so each trainer has them whole.
        self._scalars = [each for each in model.parameters() if not each.ndim]
        for scalar in (each for each in self._scalars if each.is_meta):
            replace_values(scalar, self._on_device(scalar))
        for number, unit in enumerate(self._units):
            self._shard(number, unit, mesh)
        model._apply(self._on_device)
        for name, parameter in model.named_parameters():
            vars(parameter).update(attributes[name])

    def loss(self, compute: Callable[[], Tensor], is_filler: bool) -> Tensor:
        """`compute` runs the task's loss. A filler only keeps a trainer with no rows in step."""
        return self._call(
            lambda: self._lockstep.with_same_gradients(self._checked(compute), is_filler)
        )

    def evaluate(self, compute: Callable[[], object]) -> None:
        """`compute` runs the model, with no gradients."""
        self._call(partial(self._checked, compute))
        self._root.reshard()

    def gathered_parameters(self) -> list[Tensor]:
        """Those that the task's code sees in the place of the sharded ones."""
        return [each for unit in self._units for each in unit.gathered]

    def end_backward_passes(self) -> None:
        """Afterwards, each gradient is this trainer's part of the sum over all trainers."""
        self._lockstep.end_step()
        for parameter in self._scalars:
            if parameter.grad is not None:
                self._world.sum(parameter.grad)

    def total_norm(self, gradients: list[Tensor]) -> Tensor:
        counted = [each for each in gradients if is_sharded(each) or self._world.rank == 0]
        squares = torch.zeros((), device=self._world.device)
        for gradient in counted:
            squares += torch.linalg.vector_norm(own_part(gradient)).float().square()
        self._world.sum(squares)
        return squares.sqrt()

    def _shard(self, number: int, unit: Unit, mesh: Any) -> None:
        for parameter in unit.parameters():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        module: Any = fully_shard(unit.module, mesh=mesh, ignored_params=set(self._scalars))
        module.set_custom_all_gather(GatherWeights(self._world))
        module.set_custom_reduce_scatter(SumGradients(self._world))
        # The loss is weighted already, so the gradients are only summed.
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(1.0)
        module.register_forward_pre_hook(lambda *_: self._lockstep.enter(number), prepend=True)
        self._world.heartbeat.tick()

    def _on_device(self, tensor: Tensor) -> Tensor:
        device = self._world.device
        return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    def _call(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        return result

    def _checked(self, compute: Callable[[], T]) -> T:
        try:
            result = compute()
        except SparkdlError as error:
            if type(error) is SparkdlError and isinstance(error.__cause__, RuntimeError):
                advice = f"A DTensor is a weight that has not been gathered. {OUTSIDE_BLOCK_ADVICE}"
                raise SparkdlError(f"{error}\n{advice}") from error.__cause__
            raise
        self._lockstep.end_batch()
        return result


class _Root(nn.Module):
    """It gathers the weights outside the blocks, so the task may call any part of its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()
