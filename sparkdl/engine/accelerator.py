"""All that differs between a CPU and a GPU: discovery, precision, seeds and uploads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sparkdl.engine.seeds import mix_seed
from sparkdl.engine.tf32 import tf32_allowed

#: CUDA's codes for a busy or unavailable device, an uncorrectable ECC error and a launch failure.
_CUDA_HARDWARE_FAULTS = (46, 214, 719)


class Accelerator:
    """One device, with the precision that it computes in. This class is the CPU."""

    #: Reading a result on the host makes the host wait for the device.
    is_asynchronous = False
    #: It can replay a step as a CUDA graph, and upload a batch while it computes.
    has_graphs = False

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device = device
        self.precision = precision

    @staticmethod
    def of(device: torch.device | str, precision: str = "fp32") -> "Accelerator":
        device = torch.device(device)
        kind = CudaAccelerator if device.type == "cuda" else Accelerator
        return kind(device, precision)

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

    def upload(self, batch: Any) -> Any:
        """`batch` is any nest of tensors and other values. Its tensors go to the device."""
        return batch

    def is_hardware_fault(self, error: BaseException) -> bool:
        """Whether the error comes from the device itself, so that a restart may get past it."""
        return False


class CudaAccelerator(Accelerator):
    is_asynchronous = True
    has_graphs = True

    @staticmethod
    def visible_devices() -> list[str]:
        """The UUID of each GPU that this process sees."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]

    def claim(self) -> None:
        torch.cuda.set_device(self.device)

    @contextmanager
    def settings(self) -> Iterator[None]:
        tf32 = tf32_allowed(self.precision != "fp32")
        with self.forked_generators(), torch.cuda.device(self.device), tf32:
            was_benchmarking = torch.backends.cudnn.benchmark
            must_repeat = (
                torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
            )
            # The fastest kernel differs from run to run, and so does the order of its sums.
            torch.backends.cudnn.benchmark = not must_repeat
            try:
                yield
            finally:
                torch.backends.cudnn.benchmark = was_benchmarking

    def forked_generators(self) -> AbstractContextManager[object]:
        forked: AbstractContextManager[object] = torch.random.fork_rng(devices=[self.device])
        return forked

    def seed(self, *parts: int) -> None:
        super().seed(*parts)
        torch.cuda.manual_seed(mix_seed(*parts))

    def upload(self, batch: Any) -> Any:
        return tree_map(self._upload_value, batch)

    def is_hardware_fault(self, error: BaseException) -> bool:
        code = getattr(error, "error_code", None)
        return isinstance(error, torch.AcceleratorError) and code in _CUDA_HARDWARE_FAULTS

    def _upload_value(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.device, non_blocking=True)
        # A tokenizer's BatchEncoding and a graph library's batch move themselves.
        if callable(getattr(value, "to", None)):
            return value.to(self.device)
        if is_dataclass(value) and not isinstance(value, type):
            parts = {each.name: getattr(value, each.name) for each in fields(value) if each.init}
            return replace(value, **self.upload(parts))
        return value


CPU = Accelerator.of("cpu")
