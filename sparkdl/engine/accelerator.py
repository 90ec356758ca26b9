"""All that differs between a CPU, a GPU and a TPU: precision, seeds, uploads and waiting."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sparkdl.arrays import Array, Shape
from sparkdl.engine.clock import Clock
from sparkdl.engine.seeds import mix_seed

T = TypeVar("T")


class Accelerator:
    """One device, with the precision that it computes in. This class is the CPU."""

    #: Reading a result on the host makes the host wait for the device.
    is_asynchronous = False
    #: It can `record` a step, and replay it.
    has_graphs = False
    #: It compiles a program for each shape of batch, and for each number that it takes as constant.
    compiles_each_shape = False
    #: Its tensors have addresses, so a parameter can be a view, and torch's DDP can exchange them.
    has_plain_memory = True

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device = device
        self.precision = precision

    @staticmethod
    def of(
        device: torch.device | str,
        precision: str = "fp32",
        environment: Mapping[str, str] | None = None,
    ) -> "Accelerator":
        """`environment` is this trainer's from its gang's Placement."""
        device = torch.device(device)
        # These modules subclass this one.
        if device.type == "cuda":
            from sparkdl.engine.cuda import CudaAccelerator

            return CudaAccelerator(device, precision)
        if device.type == "xla":
            from sparkdl.engine.xla import XlaAccelerator

            return XlaAccelerator(device, precision, environment or {})
        return Accelerator(device, precision)

    def claim(self) -> None:
        """Make it the default device of its kind, in a process that has no other work."""

    def settings(self) -> AbstractContextManager[object]:
        """Inside, torch has the job's settings. The caller's generators and flags come back."""
        return self.forked_generators()

    def forked_generators(self) -> AbstractContextManager[object]:
        forked: AbstractContextManager[object] = torch.random.fork_rng(devices=[])
        return forked

    def autocast(self) -> AbstractContextManager[object]:
        """Wraps a forward pass. Weights and their gradients stay float32."""
        if self.precision != "bf16":
            return nullcontext()
        # The cache of cast weights would not survive a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def seed(self, *parts: int) -> None:
        """Make torch's next draws a function of `parts` alone."""
        torch.default_generator.manual_seed(mix_seed(*parts))

    def place(self, module: nn.Module) -> None:
        """Move a module to the device. Its parameters stay the same objects."""
        module.to(self.device)

    def host_bytes(self, shape: Shape) -> Array:
        """An empty uint8 array, in the memory from which it is uploaded fastest."""
        return np.empty(shape, np.uint8)

    def uploads_ahead(self, size: int) -> bool:
        """Whether `upload_ahead` moves a tensor of that many bytes."""
        return False

    def upload_ahead(self, batch: Any) -> Any:
        """Move a batch's large tensors while the device computes. Any thread may call it.

        The result must pass through `upload` before it is used.
        """
        return batch

    def upload(self, batch: Any) -> Any:
        """`batch` is any nest of tensors and other values. Its tensors go to the device."""
        return batch

    def upload_tensor(self, tensor: Tensor) -> Tensor:
        """`upload` for one tensor."""
        return tensor.to(self.device)

    def addressable(self, tensor: Tensor) -> Tensor:
        """The tensor itself or, without `has_plain_memory`, a copy of it on the host."""
        return tensor

    def read_scalars(self, scalars: Sequence[Tensor]) -> list[float]:
        return torch.stack(list(scalars)).tolist()

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over all trainers."""
        self.exchange(tensor, dist.all_reduce)

    def exchange(self, tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
        """Let one of torch's collectives change `tensor` in place."""
        exchanged = self.addressable(tensor)
        collective(exchanged)
        if exchanged is not tensor:
            tensor.copy_(exchanged)

    def end_step(self) -> None:
        """Start the work that has been asked for, on a device that only collects it until then."""

    def wait(self) -> None:
        """Return once the device has done the work that this thread has given it."""

    def clock(self) -> Clock:
        """A new clock for a trainer on this device."""
        return Clock()

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], object], T]:
        """Record `work` without doing it. Each replay writes to the tensors that it has returned.

        Returns what replays it, and those tensors. Python's numbers are recorded as constants.
        """
        raise NotImplementedError

    def release_memory(self) -> None:
        """Let other processes have the device's memory that this one no longer uses."""

    def is_hardware_fault(self, error: BaseException) -> bool:
        """Whether the error comes from the device itself, so that a restart may get past it."""
        return False


def map_batch(
    batch: Any, move: Callable[[Tensor], Tensor], device: torch.device | None = None
) -> Any:
    """A copy of the nest with each tensor moved. Objects that move themselves go to `device`."""
    return _BatchMapper(move, device).map_nest(batch)


class _BatchMapper:
    def __init__(self, move: Callable[[Tensor], Tensor], device: torch.device | None) -> None:
        self._move = move
        self._device = device
        #: A dataclass may refer to one that holds it, so each is copied only once.
        self._copies: dict[int, Any] = {}

    def map_nest(self, nest: Any) -> Any:
        return tree_map(self._map_value, nest, is_leaf=_moves_itself)

    def _map_value(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._move(value)
        if _moves_itself(value):
            return value if self._device is None else value.to(self._device)
        if not is_dataclass(value) or isinstance(value, type):
            return value
        if id(value) not in self._copies:
            # Making a new one would run its __post_init__ a second time.
            moved = copy.copy(value)
            self._copies[id(value)] = moved
            for name in _attribute_names(value):
                object.__setattr__(moved, name, self.map_nest(getattr(value, name)))
        return self._copies[id(value)]


def _moves_itself(value: Any) -> bool:
    """A tokenizer's BatchEncoding does, and a PackedSequence, of which a part stays on the host."""
    return callable(getattr(value, "to", None))


def _attribute_names(instance: Any) -> set[str]:
    """A dataclass's fields, and what its __post_init__ has added."""
    names = {each.name for each in fields(instance) if hasattr(instance, each.name)}
    return names.union(getattr(instance, "__dict__", ()))


CPU = Accelerator.of("cpu")
