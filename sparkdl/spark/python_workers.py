"""What a Python worker of Spark's needs to run a model: its threads, its device and its cache."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from pyspark import SparkContext, TaskContext

from sparkdl.engine.devices import (
    DeviceRequest,
    granted_gpus,
    local_devices,
    place,
    turn_on_host,
)
from sparkdl.gang.allocator import keep_freed_memory
from sparkdl.gang.cores import usable_cores
from sparkdl.logs import warn_once
from sparkdl.spark.session import is_local, task_cpus, task_slots

T = TypeVar("T")

_MOST_LOADED = 2
#: The models that this worker used last, by their tokens. The latest is the last.
_loaded: dict[str, Any] = {}


def load_once(
    token: str,
    load: Callable[[], T],
    threads: int | None,
    is_reusable: Callable[[T], bool] = lambda model: True,
) -> T:
    """Call this when a task starts. A worker loads each model once, and keeps the last few."""
    if threads:
        torch.set_num_threads(threads)
    model: T | None = _loaded.pop(token, None)
    if model is None or not is_reusable(model):
        while len(_loaded) >= _MOST_LOADED:
            del _loaded[next(iter(_loaded))]
        keep_freed_memory()
        model = load()
    _loaded[token] = model
    return model


def task_threads(context: SparkContext, tasks: int | None = None) -> int:
    """In local mode, the tasks that run at once share the machine."""
    if not is_local(context):
        return task_cpus(context)
    slots = task_slots(context)
    return max(1, usable_cores() // max(1, min(tasks or slots, slots)))


def task_device(request: DeviceRequest, warns: bool) -> torch.device:
    """The GPU that Spark has granted this task, or else one in turn with the host's other workers.

    A worker outlives its task and may have started CUDA, so CUDA_VISIBLE_DEVICES stays as it is.
    """
    host = local_devices(request)
    placement = place(request, [host] * max(1, len(host.gpus)))
    if placement.warning and warns:
        warn_once(placement.warning)
    if not host.gpus:
        return torch.device("cpu")
    context = TaskContext.get()
    if context and "gpu" in context.resources():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        granted = granted_gpus(context.resources()["gpu"].addresses, visible)[0]
        if visible:
            entries = [each.strip() for each in visible.split(",")]
        else:
            entries = [f"GPU-{each}" for each in host.gpus]
        return torch.device("cuda", entries.index(granted) if granted in entries else int(granted))
    return torch.device(placement.devices[turn_on_host()[0] % len(host.gpus)])
