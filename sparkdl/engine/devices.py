"""Which device each trainer gets, and how many cores there are to share."""

import errno
import itertools
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import warn_once


@dataclass(frozen=True)
class DeviceRequest:
    accelerator: str
    #: The solver's `solver_mode` is GPU, and its `device_id`. None takes a GPU if there is one.
    gpu_mode: bool | None
    first_gpu: int
    precision: str = "fp32"

    @property
    def wants_gpu(self) -> bool:
        return self.accelerator == "cuda" or (
            self.accelerator == "auto" and self.gpu_mode is not False
        )


@dataclass(frozen=True)
class Placement:
    devices: list[str]
    backend: str
    warning: str | None = None


class HostDevices(NamedTuple):
    """What one trainer could run on."""

    host: str
    #: The UUID of each GPU that it sees.
    gpus: Sequence[str]


def place(request: DeviceRequest, trainers: Sequence[HostDevices]) -> Placement:
    """`trainers` are in rank order. Each takes the GPU that the fewest before it have taken."""
    if request.precision == "tf32" and not (
        request.wants_gpu and all(each.gpus for each in trainers)
    ):
        warn_once("only GPUs have tf32, so this runs in fp32.")
    if not request.wants_gpu:
        return Placement(["cpu"] * len(trainers), "gloo")
    if bare := [host for host, gpus in trainers if not gpus]:
        if request.accelerator == "cuda":
            raise SparkdlError(
                f"accelerator is cuda, but torch finds no GPU on {bare[0]}. Install a CUDA build "
                "of torch on a machine that has one, or use -accelerator cpu."
            )
        where = "" if len(bare) == len(trainers) else f" on {bare[0]}"
        warning = (
            f"solver_mode is GPU, but there is no GPU{where}, so this runs on the CPU. "
            "-accelerator cpu says so in advance."
        )
        return Placement(
            ["cpu"] * len(trainers), "gloo", warning if request.gpu_mode or where else None
        )
    taken: Counter[str] = Counter()
    devices, crowded = [], None
    for host, gpus in trainers:
        if not 0 <= request.first_gpu < len(gpus):
            raise SparkdlError(
                f"the solver's device_id is {request.first_gpu}, but a trainer on {host} has "
                f"{format_count(len(gpus), 'GPU')}, counted from 0. Correct or remove device_id."
            )
        turns = [*gpus[request.first_gpu :], *gpus[: request.first_gpu]]
        chosen = min(turns, key=taken.__getitem__)
        crowded = host if taken[chosen] else crowded
        taken[chosen] += 1
        devices.append(f"cuda:{gpus.index(chosen)}")
    if crowded:  # NCCL refuses two ranks on one GPU.
        warning = (
            f"trainers share a GPU on {crowded}, which is slower than one on each. Lower "
            "-clusterSize or -devices, or raise spark.task.resource.gpu.amount."
        )
        return Placement(devices, "gloo", warning)
    return Placement(devices, "nccl")


def local_devices(request: DeviceRequest) -> HostDevices:
    # Imported here, since Spark's tasks use this module and never load torch.
    from sparkdl.engine.accelerator import CudaAccelerator

    gpus = CudaAccelerator.visible_devices() if request.wants_gpu else []
    return HostDevices(os.uname().nodename, gpus)


def granted_gpus(addresses: Sequence[str], visible: str | None) -> list[str]:
    """Spark's addresses as entries of CUDA_VISIBLE_DEVICES, whose value so far is `visible`.

    Where that is set, they count within it, as TorchDistributor takes them. If they cannot, they
    are the entries themselves, which is what a discovery script that asks nvidia-smi gives.
    """
    # Spark 3.5 repeats an address for each share that it grants of that GPU.
    addresses = list(dict.fromkeys(addresses))
    if visible is None:
        return addresses
    entries = [entry.strip() for entry in visible.split(",") if entry.strip()]
    if all(each.isdecimal() and int(each) < len(entries) for each in addresses):
        return [entries[int(each)] for each in addresses]
    if not set(addresses).issubset(entries):
        raise SparkdlError(
            f"Spark granted the GPUs {', '.join(addresses)} on {os.uname().nodename}, but "
            f'CUDA_VISIBLE_DEVICES is "{visible}" there. Correct the executors\' discovery script.'
        )
    return addresses


@cache
def turn_on_host() -> tuple[int, socket.socket]:
    """The least number that no other living process of this host has, and the hold on it."""
    for number in itertools.count():
        holder = socket.socket(socket.AF_UNIX)
        try:
            # An abstract address leaves no file, and is free again when its process ends.
            holder.bind(f"\0sparkdl-gpu-{number}")
            return number, holder
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return os.getpid(), holder
            holder.close()
    raise AssertionError
