"""Which device each trainer gets, and how many cores there are to share."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sparkdl.engine.tpu_hosts import XlaHost, XlaTrainer, plan_topology
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import warn_once


@dataclass(frozen=True)
class DeviceRequest:
    accelerator: str
    #: The solver's `solver_mode` is GPU, and its `device_id`. None takes a GPU if there is one.
    gpu_mode: bool | None
    first_gpu: int
    precision: str = "fp32"
    #: Whether it passes over GPUs that other jobs use. A solver that names its GPU does not.
    avoids_busy_gpus: bool = True

    def __post_init__(self) -> None:
        if (self.accelerator, self.precision) == ("xla", "tf32"):
            raise SettingError("accelerator xla has no precision tf32. Use fp32 or bf16.")

    def _late_imports(self) -> list[str]:
        return ["torch_xla"] if self.accelerator == "xla" else []

    @property
    def wants_gpu(self) -> bool:
        return self.accelerator == "cuda" or (
            self.accelerator == "auto" and self.gpu_mode is not False
        )

    def in_order(self, gpus: Sequence[str]) -> list[str]:
        """A host's GPUs, beginning with `first_gpu`."""
        return [*gpus[self.first_gpu :], *gpus[: self.first_gpu]]


@dataclass(frozen=True)
class Placement:
    devices: list[str]
    backend: str
    warning: str | None = None
    #: Under XLA: how the devices are joined, in words, and the variables that join each trainer.
    topology: str = ""
    environments: Sequence[dict[str, str]] = field(default_factory=list)


class HostDevices(NamedTuple):
    """What one trainer could run on."""

    host: str
    #: The UUID of each GPU that it sees.
    gpus: Sequence[str]
    #: The one of them that other jobs use least, if the trainer has looked.
    least_busy: str | None = None
    #: What XLA finds there, if it is asked for, and where other trainers reach this one.
    xla: XlaHost | None = None
    address: str = "localhost"

    def gpu_of(self, device: str) -> str | None:
        """The UUID of a device that is named as torch names it, or None if it is no GPU."""
        kind, _, index = device.partition(":")
        return self.gpus[int(index)] if kind == "cuda" else None


def place(request: DeviceRequest, trainers: Sequence[HostDevices]) -> Placement:
    """`trainers` are in rank order. Each takes the GPU that the fewest before it have taken.

    Among those, it prefers the GPUs that the trainers have found least busy.
    """
    if request.accelerator == "xla":
        return _place_on_xla(trainers)
    if request.precision == "tf32" and not (
        request.wants_gpu and all(each.gpus for each in trainers)
    ):
        warn_once("only GPUs have tf32, so this runs in fp32.")
    if not request.wants_gpu:
        return Placement(["cpu"] * len(trainers), "gloo")
    if bare := [each.host for each in trainers if not each.gpus]:
        if request.accelerator == "cuda":
            raise SparkdlError(
                f"accelerator is cuda, but torch finds no GPU on {bare[0]}. Install a CUDA build "
                "of torch on a machine that has one, or set accelerator to cpu."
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
    preferred = {each.least_busy for each in trainers if request.avoids_busy_gpus}
    devices = []
    crowded = None
    for host, gpus, *_ in trainers:
        if not 0 <= request.first_gpu < len(gpus):
            raise SparkdlError(
                f"the solver's device_id is {request.first_gpu}, but a trainer on {host} has "
                f"{format_count(len(gpus), 'GPU')}, counted from 0. Correct or remove device_id."
            )
        chosen = min(request.in_order(gpus), key=lambda gpu: (taken[gpu], gpu not in preferred))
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


def _place_on_xla(trainers: Sequence[HostDevices]) -> Placement:
    """Each process sees one device. All but the sums over a whole slice go through gloo."""
    topology = plan_topology(
        [XlaTrainer(each.host, each.address, each.xla) for each in trainers if each.xla]
    )
    return Placement(
        devices=["xla:0"] * len(trainers),
        backend="gloo",
        topology=topology.description,
        environments=topology.environments,
    )


def local_devices(request: DeviceRequest) -> HostDevices:
    # Imported here, since Spark's tasks use this module and never load torch.
    from sparkdl.engine.cuda import CudaAccelerator
    from sparkdl.engine.xla import find_host

    gpus = CudaAccelerator.visible_devices() if request.wants_gpu else []
    xla = find_host() if request.accelerator == "xla" else None
    return HostDevices(os.uname().nodename, gpus, xla=xla)


def granted_gpus(addresses: Sequence[str], visible: str | None) -> list[str]:
    """Spark's addresses as entries of CUDA_VISIBLE_DEVICES, whose value so far is `visible`.

    A discovery script may give the entries themselves or their positions, and a task cannot tell
    which. So an entry stands for itself, and the other positions stand for the other entries, in
    order. Under either kind of script, different addresses are then different GPUs.
    """
    # Spark 3.5 repeats an address for each share that it grants of that GPU.
    addresses = list(dict.fromkeys(addresses))
    if visible is None:
        return addresses
    entries = [entry.strip() for entry in visible.split(",") if entry.strip()]
    positions = [str(position) for position in range(len(entries))]
    other_positions = [each for each in positions if each not in entries]
    other_entries = [each for each in entries if each not in positions]
    entry_of = dict(zip(other_positions, other_entries, strict=False))
    granted = [entry_of.get(each, each) for each in addresses]
    if not set(granted).issubset(entries) or len(set(granted)) < len(granted):
        raise SparkdlError(
            f"Spark granted the GPUs {', '.join(addresses)} on {os.uname().nodename}, but "
            f'CUDA_VISIBLE_DEVICES is "{visible}" there. Correct the executors\' discovery script.'
        )
    return granted
