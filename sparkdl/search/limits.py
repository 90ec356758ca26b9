"""The limits on a net's size and latency, which rule a candidate out before it is trained."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.net.net import Net
from sparkdl.search.scheduling import Rejected

_TIMED_RUNS = 20


@dataclass(frozen=True)
class Limits:
    parameters: int | None
    latency_ms: float | None

    def check(self, net: Net) -> None:
        """Raises Rejected if the net is above a limit."""
        count = sum(parameter.numel() for parameter in net.parameters())
        if self.parameters and count > self.parameters:
            raise Rejected(f"it has {count:,} parameters, above max_parameters.")
        if self.latency_ms:
            latency_ms = _latency_ms(net)
            if latency_ms > self.latency_ms:
                raise Rejected(f"a record takes {latency_ms:.3g} ms, above max_latency_ms.")


@torch.no_grad()
def _latency_ms(net: Net) -> float:
    """Times one record on one thread. It counts CPU time, which other trials do not lengthen."""
    outputs = tuple(map(net.graph.find, net.graph.outputs))
    shapes = {name: (1, *shape[1:]) for name, shape in net.input_shapes.items()}
    batch_size = 1
    try:
        net.check_route(net.route(outputs), shapes)
    except SparkdlError:
        # This net works only at its own batch size.
        shapes = net.input_shapes
        batch_size = next(iter(shapes.values()))[0]
    inputs = {name: torch.zeros(shape) for name, shape in shapes.items()}
    seconds = []
    with _one_thread():
        for _ in range(_TIMED_RUNS):
            began = time.thread_time()
            net.run(inputs, outputs)
            seconds.append(time.thread_time() - began)
    return 1000 * min(seconds) / batch_size


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
