"""A trainer's place among the others, and the collective operations between them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.devices import DeviceRequest, local_devices, place
from sparkdl.engine.sharding.parts import is_sharded
from sparkdl.gang.failures import PeerError
from sparkdl.gang.protocol import Heartbeat
from sparkdl.logs import log

T = TypeVar("T")

#: torch must never time out. The driver keeps the time, since it can tell a slow trainer from a
#: lost one, and name it.
COLLECTIVE_TIMEOUT = timedelta(days=14)
#: Tensors below this size are broadcast together.
_SMALL_BYTES = 1 << 16


@dataclass
class Traffic:
    #: The bytes of gradients and weights that this trainer has sent. They are computed from the
    #: sizes of the tensors, and not measured on the network.
    sent: int = 0
    #: The time that it has spent in exchanges, and in waiting for the others to join them.
    seconds: float = 0


@dataclass(frozen=True)
class World:
    """Every rank must call the collective methods in the same order."""

    accelerator: Accelerator
    rank: int = 0
    size: int = 1
    #: The trainers that the job asked for. If fewer are left, each does the work of several.
    virtual_world_size: int = 1
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    traffic: Traffic = field(default_factory=Traffic)
    #: For the plan of a run in this process: `Placement.topology`.
    topology: str = ""

    @staticmethod
    def of_this_process(request: DeviceRequest) -> "World":
        """A world of one trainer, on one of this machine's devices."""
        placement = place(request, [local_devices(request)])
        if placement.warning:
            log.warning("%s", placement.warning)
        accelerator = Accelerator.of(placement.devices[0], request.precision)
        return World(accelerator, topology=placement.topology)

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @property
    def virtual_ranks(self) -> range:
        """The ranks of the planned world whose work this trainer does."""
        return range(self.rank, self.virtual_world_size, self.size)

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over all ranks."""
        if self.size > 1:
            with self.waiting():
                self.accelerator.all_reduce(tensor)
            self.count_all_reduce(tensor.nbytes)

    def count_all_reduce(self, size: int) -> None:
        """Count what a ring sends from each trainer in order to sum `size` bytes."""
        self.traffic.sent += 2 * size * (self.size - 1) // self.size

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0. Sharded tensors are left out."""
        if self.size == 1:
            return
        small: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in (each.detach() for each in tensors if not is_sharded(each)):
            if tensor.nbytes < _SMALL_BYTES or not tensor.is_contiguous():
                small[tensor.dtype, tensor.device].append(tensor)
            else:
                self._broadcast(tensor)
        for group in small.values():
            joined = torch.cat([each.reshape(-1) for each in group])
            self._broadcast(joined)
            parts = joined.split([each.numel() for each in group])
            for tensor, part in zip(group, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. It is pickled, so its tensors belong on the CPU."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self.waiting():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside, this trainer waits for the others, so a delay is their doing.

        NCCL's calls return at once, so the block ends only when the device has caught up.
        Otherwise the host would stall at some later place, where it would seem to be stuck.
        """
        # A delay or an error in the work so far is this trainer's own.
        self.accelerator.wait()
        with self.host_waiting():
            yield
            self.accelerator.wait()

    @contextmanager
    def host_waiting(self) -> Iterator[None]:
        """Like `waiting`, but the device goes on computing, and is not waited for.

        It is for an exchange between the hosts alone, or the start of one that ends later.
        """
        self.heartbeat.waiting = True
        began = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            if is_link_error(error):
                raise PeerError(str(error)) from error
            raise
        finally:
            self.traffic.seconds += time.perf_counter() - began
            self.heartbeat.tick()
            self.heartbeat.waiting = False

    def _broadcast(self, tensor: Tensor) -> None:
        with self.waiting():
            self.accelerator.exchange(tensor, _broadcast_bytes)


def _broadcast_bytes(tensor: Tensor) -> None:
    """The back ends lack some of torch's types."""
    dist.broadcast(tensor.view(-1).view(torch.uint8), 0)


def is_link_error(error: BaseException) -> bool:
    """Whether an error from a collective may mean that another trainer is lost.

    NCCL and the store raise a DistError for that, and gloo a plain RuntimeError. torch's other
    types, such as OutOfMemoryError and AcceleratorError, are about this trainer's own device.
    """
    return type(error) is RuntimeError or isinstance(error, dist.DistError)
