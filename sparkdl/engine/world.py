"""A trainer's place among the others, and the collective operations between them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.launch.addresses import Network, interface_of
from sparkdl.launch.failures import PeerError
from sparkdl.launch.protocol import Heartbeat

#: The driver keeps the time, since it can tell a slow trainer from a lost one, and name it.
PATIENCE = timedelta(days=14)


@dataclass
class Traffic:
    #: In bytes.
    sent: int = 0


@dataclass(frozen=True)
class World:
    """Every rank must call `sum` and `share` in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    #: The trainers that the job asked for. If fewer are left, they share out those ones' batches.
    virtual_world_size: int = 1
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def virtual_ranks(self) -> range:
        """The planned trainers whose work this one does."""
        return range(self.rank, self.virtual_world_size, self.size)

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self.waiting():
                dist.all_reduce(tensor)
            self.count_ring(tensor.nbytes)

    def count_ring(self, size: int) -> None:
        """Counts what a ring sends from each trainer to sum `size` bytes."""
        self.traffic.sent += 2 * size * (self.size - 1) // self.size

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            with self.waiting():
                dist.broadcast(tensor.detach(), 0)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time spent in here is some other trainer's doing."""
        self.heartbeat.waiting = True
        try:
            yield
        except RuntimeError as error:
            raise PeerError(str(error)) from error
        finally:
            self.heartbeat.tick()
            self.heartbeat.waiting = False


def open_rendezvous(address: str, network: Network) -> dist.TCPStore:
    """Rank 0's store. On its own, torch would listen on every interface."""
    server = network.listen(address)
    port, timeout = server.getsockname()[1], PATIENCE
    return dist.TCPStore(
        address, port, None, True, timeout, wait_for_workers=False, master_listen_fd=server.detach()
    )


def join(
    world: World,
    backend: str,
    address: str,
    store: dist.TCPStore | tuple[str, int],
    network: Network,
) -> None:
    """Join the process group, over the interface that has `address`."""
    if name := interface_of(address):
        for variable, value in (("GLOO_SOCKET_IFNAME", name), ("NCCL_SOCKET_IFNAME", f"={name}")):
            if network.interface or variable not in os.environ:
                os.environ[variable] = value
    with world.waiting():
        if isinstance(store, tuple):
            store = dist.TCPStore(store[0], store[1], timeout=PATIENCE)
        dist.init_process_group(
            backend, store=store, rank=world.rank, world_size=world.size, timeout=PATIENCE
        )
