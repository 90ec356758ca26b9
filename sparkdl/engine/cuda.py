"""The Accelerator of an NVIDIA GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.engine.accelerator import Accelerator, map_batch
from sparkdl.engine.clock import Clock, DeviceClock
from sparkdl.engine.cuda_graphs import capture_graph
from sparkdl.engine.seeds import mix_seed
from sparkdl.engine.tf32 import tf32_allowed

T = TypeVar("T")

#: CUDA's codes for a busy or unavailable device, an uncorrectable ECC error and a launch failure.
_HARDWARE_FAULTS = (46, 214, 719)
#: Up to this size, CUDA queues a copy from any memory without waiting for the GPU.
_SMALL_BYTES = 1 << 16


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
        seed = mix_seed(*parts)
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)

    def host_bytes(self, shape: Shape) -> Array:
        if not self.uploads_ahead(torch.Size(shape).numel()):
            return super().host_bytes(shape)
        # A new thread begins on GPU 0, where pinning would open a context.
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True).numpy()

    def uploads_ahead(self, size: int) -> bool:
        return size > _SMALL_BYTES

    def upload_ahead(self, batch: Any) -> Any:
        return map_batch(batch, self._upload_if_large)

    def upload(self, batch: Any) -> Any:
        return map_batch(batch, self.upload_tensor, self.device)

    def upload_tensor(self, tensor: Tensor) -> Tensor:
        tensor = self._upload_if_large(tensor)
        if not (tensor.is_cuda and _is_plain(tensor)):
            return tensor.to(self.device, non_blocking=True)
        # Its memory belongs to the side stream, whose next upload must not get it too early.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.to(self.device)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def clock(self) -> Clock:
        return DeviceClock(
            new_event=lambda: torch.cuda.Event(enable_timing=True),
            current_stream=lambda: torch.cuda.current_stream(self.device),
        )

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], object], T]:
        graph, result = capture_graph(work)
        return graph.replay, result

    def release_memory(self) -> None:
        # Emptying the cache may open a context, which a process that has used no memory lacks.
        if torch.cuda.memory_reserved(self.device):
            with torch.cuda.device(self.device):
                torch.cuda.empty_cache()

    def is_hardware_fault(self, error: BaseException) -> bool:
        code = getattr(error, "error_code", None)
        return isinstance(error, torch.AcceleratorError) and code in _HARDWARE_FAULTS

    def _upload_if_large(self, tensor: Tensor) -> Tensor:
        """The copy has ended when this returns, and has waited for no computation.

        So no stream needs to wait for it, and its pinned memory may be used again at once.
        """
        if not (tensor.is_cpu and _is_plain(tensor) and self.uploads_ahead(tensor.nbytes)):
            return tensor
        # The device comes first, or the stream's context would ask a new thread about GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.device)):
            if not tensor.is_pinned():
                tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return tensor.to(self.device, non_blocking=False)


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is one block of memory, and no more."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return type(tensor) is Tensor and tensor.layout == torch.strided and not is_special


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out a few streams in turn. Graphs are captured on none of this priority."""
    return torch.cuda.Stream(device, priority=-1)
