"""The Accelerator of a TPU chip, or of XLA's CPU device, through torch-xla.

torch-xla only records operations. At the end of a step it compiles what it has recorded, unless it
has compiled the same operations on the same shapes before.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.engine.accelerator import Accelerator, map_batch
from sparkdl.engine.seats import Seat
from sparkdl.engine.seeds import mix_seed
from sparkdl.engine.tpu_hosts import XlaHost, one_chip_environment
from sparkdl.engine.xla_operations import replace_faulty_operations
from sparkdl.errors import SparkdlError, format_count
from sparkdl.extras import require_extra


class XlaAccelerator(Accelerator):
    is_asynchronous = True
    compiles_each_shape = True
    has_plain_memory = False

    def __init__(
        self, device: torch.device, precision: str, environment: Mapping[str, str]
    ) -> None:
        super().__init__(device, precision)
        self._runtime = _Runtime.of_this_process(environment)
        self._xla = _torch_xla()
        self._model = import_module("torch_xla.core.xla_model")

    @contextmanager
    def settings(self) -> Iterator[None]:
        # Autograd's own thread may still hold gradients when the step ends. They would then be
        # further results of the step, which makes it another program.
        with self.forked_generators(), torch.autograd.set_multithreading_enabled(False):
            yield

    @contextmanager
    def forked_generators(self) -> Iterator[None]:
        with super().forked_generators(), self._model.fork_rng():
            yield

    def seed(self, *parts: int) -> None:
        super().seed(*parts)
        # XLA keeps its seed in a signed number.
        self._xla.manual_seed(mix_seed(*parts) >> 1)

    def place(self, module: nn.Module) -> None:
        """torch would otherwise make new parameters for this device, and so untie shared ones."""
        was_swapping = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            module.to(self.device)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(was_swapping)
        # What is left of the move would otherwise be part of the first batch's program.
        self.end_step()

    def upload(self, batch: Any) -> Any:
        return map_batch(batch, self.upload_tensor, self.device)

    def addressable(self, tensor: Tensor) -> Tensor:
        return tensor.detach().cpu()

    def read_scalars(self, scalars: Sequence[Tensor]) -> list[float]:
        """Stacking them would be a new program for each count."""
        return [each.cpu().item() for each in scalars]

    def all_reduce(self, tensor: Tensor) -> None:
        if not (self._runtime.is_joined and tensor.dtype == torch.float32):
            super().all_reduce(tensor)
            return
        # The sum is a program of its own, which is the same on all chips whatever their batches.
        self.end_step()
        tensor.copy_(self._model.all_reduce(self._model.REDUCE_SUM, tensor))
        self.end_step()

    def end_step(self) -> None:
        self._xla.sync()

    def wait(self) -> None:
        self._xla.sync(wait=True)
        self._model.wait_device_ops()


class _Runtime:
    """XLA reads its variables once, so a process keeps the device that it begins with."""

    _started: "_Runtime | None" = None

    @classmethod
    def of_this_process(cls, environment: Mapping[str, str]) -> "_Runtime":
        if cls._started is None:
            cls._started = cls(environment)
        return cls._started

    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` joins this process to a slice. It is empty for a device of its own."""
        self.is_joined = bool(environment)
        host = find_host()
        replace_faulty_operations()
        if host.kind != "TPU":
            return
        os.environ.update(environment)
        self._seat = _take_chip(host)
        if not self.is_joined:
            os.environ.update(one_chip_environment(_chip_of(self._seat)))
        # By default, a TPU rounds the factors of a float32 product to bfloat16.
        import_module("torch_xla.backends").set_mat_mul_precision("highest")
        model = import_module("torch_xla.core.xla_model")
        peers = model.get_xla_supported_devices() if self.is_joined else []
        model.set_replication(_torch_xla().device(), peers)


@cache
def find_host() -> XlaHost:
    """What this host has. It does not start XLA, and so takes no chip."""
    _torch_xla()
    kind = os.environ.get("PJRT_DEVICE", "TPU")
    if kind == "CPU":
        return XlaHost(kind)
    if kind != "TPU":
        raise SparkdlError(f'PJRT_DEVICE is "{kind}", but accelerator xla takes only TPU or CPU.')
    tpu = import_module("torch_xla._internal.tpu")
    chips = tpu.num_available_chips()
    if not chips:
        raise SparkdlError(
            f"accelerator is xla, but there is no TPU on {os.uname().nodename}. To try XLA's CPU "
            "device, set PJRT_DEVICE=CPU."
        )
    os.environ["PJRT_DEVICE"] = kind
    stated = tpu.get_tpu_env()
    return XlaHost(
        kind=kind,
        chips=chips,
        model=stated["ACCELERATOR_TYPE"],
        version=tpu.version(),
        worker=int(stated.get("WORKER_ID") or 0),
        host_bounds=stated.get("TPU_PROCESS_BOUNDS") or "1,1,1",
        chip_bounds=stated.get("TPU_CHIPS_PER_PROCESS_BOUNDS") or "1,1,1",
    )


def _torch_xla() -> Any:
    # Left alone, torch-xla takes the CPU where it finds no TPU.
    os.environ.setdefault("PJRT_SELECT_DEFAULT_DEVICE", "0")
    torch_xla = require_extra("torch_xla", "xla", "accelerator xla")
    # Its import replaces nn.GRU with a class that cannot run on a CPU, as a fitted model must.
    nn.GRU = getattr(nn.GRU, "_orig", nn.GRU)  # type: ignore[misc]
    return torch_xla


def _take_chip(host: XlaHost) -> Seat:
    """Only one process at a time can use a chip."""
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    chips = visible.split(",") if visible else list(map(str, range(host.chips)))
    seat = Seat([f"tpu-{chip.strip()}" for chip in chips])
    if seat.number > 0:
        seat.close()
        raise SparkdlError(
            f"other processes hold the {format_count(len(chips), 'TPU chip')} that this one may "
            f"use on {os.uname().nodename}. Run fewer jobs at once, or raise spark.task.cpus until "
            "a host runs no more tasks than it has chips."
        )
    return seat


def _chip_of(seat: Seat) -> int:
    assert seat.device
    return int(seat.device.removeprefix("tpu-"))
