"""What a Python worker of Spark's needs to run a model: its threads, its device and its cache."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from pyspark import SparkContext, TaskContext

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.capacity import local_memory
from sparkdl.engine.devices import DeviceRequest, HostDevices, granted_gpus, local_devices, place
from sparkdl.engine.seats import Seat
from sparkdl.gang.allocator import keep_freed_memory
from sparkdl.gang.cores import usable_cores
from sparkdl.logs import warn_once
from sparkdl.spark.session import is_local, task_cpus, task_slots

T = TypeVar("T")

_MOST_LOADED = 2
#: About the least that a worker takes of a GPU, for its context, CUDA's libraries and a model.
_WORKER_BYTES = 1 << 30
#: A GPU runs one process at a time. A few keep it busy while the others launch work and copy.
_MOST_MODEL_PROCESSES = 4


class _Loaded(NamedTuple):
    model: Any
    device: torch.device


#: The models that this worker used last, by their tokens. The latest is the last.
_loaded: dict[str, _Loaded] = {}
#: Its seat, by the GPUs that it chose from. It stays there, since a context is never given back.
_seats: dict[tuple[str, ...], Seat] = {}


def load_once(
    token: str,
    device: torch.device,
    load: Callable[[torch.device], T],
    threads: int | None,
    is_reusable: Callable[[T], bool] = lambda model: True,
) -> T:
    """Call this when a task starts. A worker loads each model once, and keeps the last few.

    A model is loaded again if Spark has granted this task another GPU than the one that it is on.
    """
    if threads:
        torch.set_num_threads(threads)
    if token in _loaded and not (
        _loaded[token].device == device and is_reusable(_loaded[token].model)
    ):
        _unload(token)
    if token not in _loaded:
        while len(_loaded) >= _MOST_LOADED:
            _unload(next(iter(_loaded)))
        keep_freed_memory()
        _loaded[token] = _Loaded(load(device), device)
    _loaded[token] = _loaded.pop(token)
    model: T = _loaded[token].model
    return model


def _unload(token: str) -> None:
    device = _loaded.pop(token).device
    Accelerator.of(device).release_memory()


def task_threads(context: SparkContext, tasks: int | None = None) -> int:
    """In local mode, the tasks that run at once share the machine."""
    if not is_local(context):
        return task_cpus(context)
    slots = task_slots(context)
    return max(1, usable_cores() // max(1, min(tasks or slots, slots)))


def task_device(request: DeviceRequest, warns: bool, can_share: bool = False) -> torch.device:
    """The GPU that Spark has granted this task, or else the host's least busy one.

    A worker outlives its task and may have started CUDA, so CUDA_VISIBLE_DEVICES stays as it is.
    With `can_share`, the caller opens no context there, so even a crowded GPU will do.
    """
    host = local_devices(request)
    placement = place(request, [host] * max(1, len(host.gpus)))
    if placement.warning and warns:
        warn_once(placement.warning)
    if not host.gpus:
        return torch.device(placement.devices[0])
    if addresses := _granted_addresses():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        granted = granted_gpus(addresses, visible)[0]
        if visible:
            entries = [each.strip() for each in visible.split(",")]
        else:
            entries = [f"GPU-{each}" for each in host.gpus]
        return torch.device("cuda", entries.index(granted) if granted in entries else int(granted))
    seat = _seat_among(request, host)
    device = torch.device("cuda", host.gpus.index(seat.device))
    if can_share or _may_open_context(request, host, seat):
        return device
    _seats.pop(tuple(request.in_order(host.gpus))).close()
    return torch.device("cpu")


def shared_process(request: DeviceRequest, model_bytes: int, tasks: int | None) -> str | None:
    """The name, on this host, of the process that is to run this worker's model on its GPU.

    It is None if the worker runs the model itself. `tasks` is how many run at once on the host.
    """
    host = local_devices(request)
    if not host.gpus or _granted_addresses():
        return None
    if tasks is None:
        context = TaskContext.get()
        tasks = usable_cores() // (context.cpus() if context else 1)
    seat = _seat_among(request, host)
    # The weights count twice, to leave room for the activations.
    fitting = _gpu_bytes(host, seat) // (_WORKER_BYTES + 2 * model_bytes)
    processes = max(1, min(fitting, _MOST_MODEL_PROCESSES))
    if tasks <= processes * len(host.gpus):
        return None
    return f"{seat.device}-{seat.number % processes}"


def _granted_addresses() -> list[str]:
    context = TaskContext.get()
    granted = context.resources().get("gpu") if context else None
    return granted.addresses if granted else []


def _seat_among(request: DeviceRequest, host: HostDevices) -> Seat:
    """This worker's seat, which it takes on the least busy GPU if it has none yet."""
    gpus = tuple(request.in_order(host.gpus))
    if gpus not in _seats:
        _seats[gpus] = Seat(gpus)
    return _seats[gpus]


def _gpu_bytes(host: HostDevices, seat: Seat) -> int:
    size: int = local_memory(len(host.gpus))["gpus"][host.gpus.index(seat.device)]
    return size


def _may_open_context(request: DeviceRequest, host: HostDevices, seat: Seat) -> bool:
    """With no grants, Spark starts a worker for each core, and a GPU may not hold them all."""
    most_workers = max(1, _gpu_bytes(host, seat) // _WORKER_BYTES)
    if seat.number < most_workers:
        return True
    cause = f"each GPU on {host.host} has {most_workers} processes, and may not hold more"
    cpus = math.ceil(usable_cores() / (most_workers * len(host.gpus)))
    remedy = f"Run fewer tasks at once, with --conf spark.task.cpus={cpus}."
    # The limit is an estimate, so it does not overrule a user who has asked for a GPU.
    if request.accelerator == "auto":
        warn_once(f"{cause}, so some tasks predict on the CPU. {remedy}")
        return False
    warn_once(f"{cause}. {remedy}")
    return True
