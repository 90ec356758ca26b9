"""The exchanges that FSDP makes inside the task's own code.

They go through the World, so that a lost trainer is told from an error of the task's.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.world import World


class _Exchange:
    def __init__(self, world: World) -> None:
        self._world = world
        self._uses_gloo = dist.get_backend() == "gloo"

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class GatherWeights(_Exchange):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        """FSDP has put `input_tensor` in its place within `output_tensor`."""
        world = self._world
        parts = list(output_tensor.chunk(world.size))
        with world.waiting():
            if self._uses_gloo:
                # gloo's own all-gather would make a second copy of the whole block.
                parts[world.rank].copy_(input_tensor)
                sends = [
                    dist.broadcast(part, rank, group, async_op=True)
                    for rank, part in enumerate(parts)
                ]
                for send in sends:
                    send.wait()
            else:
                dist.all_gather(parts, input_tensor, group)
        world.traffic.sent += input_tensor.nbytes * (world.size - 1)


class SumGradients(_Exchange):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> None:
        """Gives each trainer the sum of its own part."""
        world = self._world
        parts = list(input_tensor.chunk(world.size))
        if self._uses_gloo:
            # gloo has no true reduce-scatter, and would sum a second copy.
            world.sum(input_tensor)
            output_tensor.copy_(parts[world.rank])
            return
        with world.waiting():
            dist.reduce_scatter(output_tensor, parts, group=group)
        world.traffic.sent += output_tensor.nbytes * (world.size - 1)
