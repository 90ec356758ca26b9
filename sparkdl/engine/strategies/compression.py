"""Averages a bucket of gradients over the trainers, with torch's communication hooks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from sparkdl.engine.world import World

_POWERSGD_RANK = 4


class BucketAverager:
    def __init__(self, world: World, compression: str) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        self._world = world
        self._compression = compression
        hooks: dict[str, Any] = {
            "none": default_hooks.allreduce_hook,
            "fp16": default_hooks.fp16_compress_hook,
            "bf16": default_hooks.bf16_compress_hook,
            "powersgd": powerSGD_hook.powerSGD_hook,
        }
        self._hook = hooks[compression]
        self._state: Any = None
        if compression == "powersgd":
            # Two is the least that torch allows with error feedback.
            self._state = powerSGD_hook.PowerSGDState(None, _POWERSGD_RANK, start_powerSGD_iter=2)

    def start(self, bucket: Any) -> Future[Tensor]:
        """`bucket` is one of DDP's, or has the same methods. The result is the mean."""
        if self._state:
            return self._run_powersgd(bucket)
        values: Tensor = bucket.buffer()
        size = values.nbytes if self._compression == "none" else 2 * values.numel()
        self._world.count_all_reduce(size)
        mean: Future[Tensor] = self._hook(None, bucket)
        return mean

    def _run_powersgd(self, bucket: Any) -> Future[Tensor]:
        before = self._state.total_numel_after_compression
        with self._world.waiting(), self._without_wait_for_gpu():
            mean: Future[Tensor] = self._hook(self._state, bucket)
            # Its all-reduces start each other, so two buckets at once could mix up their order.
            mean.wait()
        # The count stands still in the first steps, which are not compressed.
        values: Tensor = bucket.buffer()
        sent = self._state.total_numel_after_compression - before or values.numel()
        self._world.count_all_reduce(sent * values.element_size())
        return mean

    def _without_wait_for_gpu(self) -> AbstractContextManager[object]:
        """Keeps torch's PowerSGD hook from failing on CPU trainers whose host has a GPU.

        There the hook calls `torch.cuda.synchronize` with the CPU as its device, which raises.
        """
        if self._world.accelerator.is_asynchronous or not torch.cuda.is_available():
            return nullcontext()
        from unittest.mock import patch

        return patch("torch.cuda.synchronize", lambda device=None: None)
