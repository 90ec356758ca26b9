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


def task_device(request: DeviceRequest, warns: bool) -> torch.device:
    """The GPU that Spark has granted this task, or else the host's least busy one.

    A worker outlives its task and may have started CUDA, so CUDA_VISIBLE_DEVICES stays as it is.
    """
    host = local_devices(request)
    placement = place(request, [host] * max(1, len(host.gpus)))
    if placement.warning and warns:
        warn_once(placement.warning)
    if not host.gpus:
        return torch.device(placement.devices[0])
    context = TaskContext.get()
    if context and "gpu" in context.resources():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        granted = granted_gpus(context.resources()["gpu"].addresses, visible)[0]
        if visible:
            entries = [each.strip() for each in visible.split(",")]
        else:
            entries = [f"GPU-{each}" for each in host.gpus]
        return torch.device("cuda", entries.index(granted) if granted in entries else int(granted))
    return _least_busy_gpu(request, host)


def _least_busy_gpu(request: DeviceRequest, host: HostDevices) -> torch.device:
    """With no grants, Spark starts a worker for each core, and a GPU may not hold them all."""
    gpus = tuple(request.in_order(host.gpus))
    seat = _seats.pop(gpus, None) or Seat(gpus)
    index = host.gpus.index(seat.device)
    most_workers = max(1, local_memory(len(gpus))["gpus"][index] // _WORKER_BYTES)
    if seat.number >= most_workers:
        cause = f"each GPU on {host.host} has {most_workers} processes, and may not hold more"
        cpus = math.ceil(usable_cores() / (most_workers * len(gpus)))
        remedy = f"Run fewer tasks at once, with --conf spark.task.cpus={cpus}."
        # The limit is an estimate, so it does not overrule a user who has asked for a GPU.
        if request.accelerator == "auto":
            seat.close()
            warn_once(f"{cause}, so some tasks predict on the CPU. {remedy}")
            return torch.device("cpu")
        warn_once(f"{cause}. {remedy}")
    _seats[gpus] = seat
    return torch.device("cuda", index)
