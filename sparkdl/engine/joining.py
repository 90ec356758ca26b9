"""How a gang's processes become one torch.distributed world."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.capacity import local_memory
from sparkdl.engine.devices import DeviceRequest, local_devices
from sparkdl.engine.seats import Seat
from sparkdl.engine.world import COLLECTIVE_TIMEOUT, World
from sparkdl.errors import first_line
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.program import Worker


@contextmanager
def joined_world(worker: Worker, request: DeviceRequest) -> Iterator[World]:
    """Tells the coordinator what this host has, and joins the others on the device that it names.

    A fault of that device inside the block is raised as a RetryableError.
    """
    store = _open_store(worker) if worker.rank == 0 and worker.size > 1 else None
    here = local_devices(request)
    # Jobs that run side by side, such as a search's trials, would otherwise all take GPU 0.
    seat = Seat(request.in_order(here.gpus))
    start = worker.meet(
        {
            "host": here.host,
            "address": worker.address,
            "port": store.port if store else 0,
            "gpus": list(here.gpus),
            "xla": here.xla,
            "least_busy": seat.device,
            "memory": local_memory(len(here.gpus)),
            "threads": torch.get_num_threads(),
            "infiniband": any(Path("/sys/class/infiniband").glob("*")),
            "torch": str(torch.__version__),
        }
    )
    environment = start["environments"][worker.rank] if start["environments"] else None
    accelerator = Accelerator.of(start["devices"][worker.rank], request.precision, environment)
    seat.move_to(start["gpus"][worker.rank])
    world = World(
        accelerator=accelerator,
        rank=worker.rank,
        size=worker.size,
        virtual_world_size=worker.virtual_world_size,
        heartbeat=worker.heartbeat,
    )
    try:
        accelerator.claim()
        if world.size > 1:
            os.environ.update(worker.network.backend_environment(worker.address))
            with world.waiting():
                dist.init_process_group(
                    start["backend"],
                    store=store
                    or dist.TCPStore(start["address"], start["port"], timeout=COLLECTIVE_TIMEOUT),
                    rank=world.rank,
                    world_size=world.size,
                    timeout=COLLECTIVE_TIMEOUT,
                )
        yield world
    except Exception as error:
        # An error in the user's code arrives as the cause of one of ours.
        for cause in (error, error.__cause__):
            if cause and accelerator.is_hardware_fault(cause):
                raise RetryableError(f"its device failed ({first_line(cause)}).") from error
        raise
    finally:
        seat.close()


def _open_store(worker: Worker) -> dist.TCPStore:
    """Rank 0's store, at which the others find it. Left alone, torch listens on every interface."""
    server = worker.network.listen(worker.address)
    return dist.TCPStore(
        worker.address,
        server.getsockname()[1],
        is_master=True,
        timeout=COLLECTIVE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )
