"""Records work on a GPU as a CUDA graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def capture_graph(work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """Each replay of the graph writes to the tensors that `work` has returned.

    If the capture fails, the error is raised and the GPU can go on working without a graph.
    """
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.current_stream()
    try:
        # Other threads, NCCL's among them, go on using the GPU.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            result = work()
    except Exception:
        _end_failed_capture(stream, pool)
        raise
    return graph, result


def _end_failed_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """After a failure, torch's stream, allocator and generator are still set up to capture."""
    torch.cuda.set_stream(stream)
    # The first call raises if torch has closed the pool itself.
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
        torch._C._cuda_releasePool(stream.device.index, pool)
    # Only the end of a successful capture lets the generator draw again.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)
