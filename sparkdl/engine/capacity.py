"""Refuses a model that cannot fit, before torch or the kernel does.

It counts only what a trainer is sure to hold, so it never refuses a fit that could have run.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from sparkdl.config.training import TrainingOptions
from sparkdl.engine.flat import sparse_parameters
from sparkdl.errors import SettingError, format_bytes, format_count
from sparkdl.gang.host_memory import container_limits

#: The values that an optimizer keeps for each weight.
_OPTIMIZER_VALUES = {"adam": 2, "adamw": 2, "sgd": 1}


@dataclass(frozen=True)
class WeightSizes:
    """In bytes."""

    #: Those that are checkpointed, and those of them that learn.
    saved: int
    trained: int
    #: Those that are neither, such as the base model's under LoRA.
    fixed: int
    #: Those that learn from sparse gradients.
    sparse: int
    #: The largest single tensor.
    largest: int = 0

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
            largest=max(sizes.values(), default=0),
            sparse=sum(each.nbytes for each in sparse_parameters(model)),
        )

    @property
    def total(self) -> int:
        return self.saved + self.fixed


@dataclass(frozen=True)
class Need:
    """What a whole model takes while it is trained, in bytes, without activations."""

    weights: int
    gradients: int
    optimizer: int
    is_sharded: bool
    #: Under sharding, the weights that each trainer has whole at one time: a tensor at least.
    gathered: int = 0

    @staticmethod
    def of(sizes: WeightSizes, options: TrainingOptions, optimizer: str | None) -> "Need":
        """`optimizer` is a value of the Param. Nothing is assumed of any other."""
        values = _OPTIMIZER_VALUES.get(optimizer or "", 0)
        is_sharded = options.sharding == "full"
        dense = sizes.trained - sizes.sparse
        return Need(sizes.total, dense, values * dense, is_sharded, gathered=sizes.largest)

    def of_each(self, trainers: int) -> int:
        total = self.weights + self.gradients + self.optimizer
        return total // trainers + self.gathered if self.is_sharded and trainers > 1 else total


def host_memory() -> int:
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def local_memory(gpu_count: int) -> dict[str, Any]:
    """What a trainer tells the driver: the bytes of its GPUs, its host and any container."""
    gpus = [torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count)]
    return {"gpus": gpus, "host": host_memory(), "containers": _container_memory()}


def own_memory() -> int:
    return min([host_memory(), *_container_memory().values()])


def _container_memory() -> dict[str, int]:
    """The `container_limits`, with the host's swap."""
    swap = psutil.swap_memory().total
    return {number: limit + swap for number, limit in container_limits().items()}


def check_devices(need: Need, facts: Sequence[Mapping[str, Any]], devices: Sequence[str]) -> None:
    """`facts` are those of the trainers' first meeting, and `devices` are as torch names them."""
    places = []
    for fact, device in zip(facts, map(torch.device, devices), strict=True):
        host = fact["host"]
        memory = fact["memory"]
        if device.type == "cpu":
            places.append((host, memory["host"]))
            for number, limit in memory["containers"].items():
                places.append((f"container {number} on {host}", limit))
        elif device.type == "cuda":
            name = f"the GPU {fact['gpus'][device.index]} on {host}"
            places.append((name, memory["gpus"][device.index]))
    for (name, size), count in Counter(places).items():
        check_place(need, len(facts), count, name, size)


def check_room_here(need: Need, device: torch.device) -> None:
    """For one trainer in this process."""
    if device.type == "cpu":
        check_this_host(need, 1)
    elif device.type == "cuda":
        check_place(need, 1, 1, "the GPU", torch.cuda.get_device_properties(device).total_memory)


def check_this_host(need: Need, trainers: int) -> None:
    check_place(need, trainers, trainers, os.uname().nodename, own_memory())


def check_place(need: Need, trainers: int, trainers_here: int, name: str, memory: int) -> None:
    each = need.of_each(trainers)
    if each * trainers_here <= memory:
        return
    raise SettingError(
        f"the model does not fit. Its weights are {format_bytes(need.weights)}, their gradients "
        f"{format_bytes(need.gradients)} and the optimizer's state {format_bytes(need.optimizer)}. "
        f"So each trainer needs at least {format_bytes(each)}, but {name} has "
        f"{format_bytes(memory)} for {format_count(trainers_here, 'trainer')}. "
        f"{_remedy(need, memory)} Or train fewer weights, with lora or frozenLayers."
    )


def _remedy(need: Need, memory: int) -> str:
    if need.gathered >= memory:
        return (
            f"Even under sharding, {format_bytes(need.gathered)} are gathered at once. Split the "
            "largest layers, and name small blocks in the task's model_blocks."
        )
    total = need.weights + need.gradients + need.optimizer
    least = max(2, total // max(1, memory - need.gathered) + 1)
    action = "Spread it" if need.is_sharded else 'Set sharding="full", and spread it'
    return f"{action} over {least:,} or more such machines (clusterSize) or GPUs (devices)."
