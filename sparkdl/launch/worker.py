"""The trainer process: `python -m sparkdl.launch.worker FD RANK`.

Its parent writes its Orders and the job to the socket FD, and relays all messages to and from the
driver. It never ends of its own accord: if it did, its peers would fail too, and hide the first
cause.
"""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from sparkdl.errors import SparkdlError, first_line
from sparkdl.launch.addresses import Network
from sparkdl.launch.protocol import (
    Done,
    Failed,
    Heartbeat,
    Hello,
    Message,
    Rows,
    Saved,
    Start,
    Stop,
    receive,
    send,
)

_PR_SET_PDEATHSIG = 1
#: Words of the errors that come from a machine, and not from the job.
_HARDWARE = ("ECC error", "unspecified launch failure", "busy or unavailable", "Input/output error")


@dataclass(frozen=True)
class WorkerSpec:
    size: int
    virtual_world_size: int
    address: str
    network: Network
    #: The folders of the files that Spark has sent, and of the task's shards if it has any.
    staged: str
    spool: str | None


def heartbeat_interval_s(network: Network) -> float:
    return min(2, network.timeout_s / 5)


class _Uplink:
    """Sends in a thread, so that a step's report never waits behind a snapshot."""

    def __init__(self, parent: Connection) -> None:
        self._parent, self._sender = parent, ThreadPoolExecutor(1, "sparkdl-send")

    def send(self, message: Message) -> None:
        sent = self._sender.submit(send, self._parent, message)
        if isinstance(message, Saved | Rows | Heartbeat):
            sent.result()

    def beat(self, heartbeat: Heartbeat, interval_s: float) -> None:
        with suppress(OSError):
            while True:
                self.send(replace(heartbeat))
                time.sleep(interval_s)


def main(descriptor: int, rank: int) -> None:
    if sys.platform == "linux":  # Even a frozen trainer ends with its task.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, task = Connection(descriptor), os.getppid()
    uplink = _Uplink(parent)
    try:
        uplink.send(_train(parent, uplink, rank))
    except BaseException as error:
        uplink.send(_failure(error, rank))
    while os.getppid() == task:
        time.sleep(1)
    os._exit(0)


def _train(parent: Connection, uplink: _Uplink, rank: int) -> Message:
    began = time.monotonic()
    # Imported here, so that a missing package is reported like any other failure.
    import torch

    from sparkdl.engine.devices import local_devices
    from sparkdl.engine.loop import TrainLoop
    from sparkdl.engine.world import World, join, open_rendezvous
    from sparkdl.models.caffe.net import pycaffe
    from sparkdl.models.caffe.shipping import unpack
    from sparkdl.models.caffe.training.state import assemble

    spec: WorkerSpec = pickle.loads(parent.recv_bytes())
    heartbeat, network, address = Heartbeat(rank), spec.network, spec.address
    threading.Thread(
        target=uplink.beat, args=(heartbeat, heartbeat_interval_s(network)), daemon=True
    ).start()
    pycaffe.position = rank, spec.size
    job = unpack(parent.recv_bytes(), spec.staged)
    virtual_ranks = dict.fromkeys(range(rank, spec.virtual_world_size, spec.size), job)
    if spec.spool:
        from sparkdl.models.caffe.training.shards import with_shards

        virtual_ranks = {
            virtual_rank: with_shards(job, spec.spool, virtual_rank)
            for virtual_rank in virtual_ranks
        }
    store = open_rendezvous(address, network) if rank == 0 and spec.size > 1 else None
    host, gpus = local_devices(job.devices)
    infiniband, threads = any(Path("/sys/class/infiniband").glob("*")), torch.get_num_threads()
    uplink.send(
        Hello(
            rank,
            host,
            address,
            store.port if store else 0,
            list(gpus),
            threads,
            infiniband,
            torch.__version__,
        )
    )
    heartbeat.waiting = True
    start = receive(parent)
    heartbeat.waiting = False
    heartbeat.tick()
    assert isinstance(start, Start)
    threading.Thread(target=_listen, args=(parent, stop := threading.Event()), daemon=True).start()

    world = World(
        torch.device(start.devices[rank]), rank, spec.size, spec.virtual_world_size, heartbeat
    )
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    if world.size > 1:
        join(world, start.backend, address, store or (start.address, start.port), network)
    training = TrainLoop(
        virtual_ranks, assemble(virtual_ranks[rank], world.device), world, uplink.send, began
    )
    return Done(rank) if training.solve(stop.is_set) else Stop()


def _listen(parent: Connection, stop: threading.Event) -> None:
    with suppress(EOFError, OSError):
        while isinstance(receive(parent), Stop):
            stop.set()
    os._exit(0)


def _failure(error: BaseException, rank: int) -> Failed:
    cause = str(error) if isinstance(error, SparkdlError) else traceback.format_exc().strip()
    if isinstance(error, ImportError):
        cause = (
            f"{sys.executable} cannot import {error.name or 'what it needs'} ({error}). Install "
            "it there, or send an environment with --archives."
        )
    if secondary := type(error).__name__ == "PeerError":
        cause = f"it lost touch with another trainer ({first_line(error)[:300]})."
    transient = secondary or any(words in cause for words in _HARDWARE)
    return Failed(rank, os.uname().nodename, cause, secondary, transient)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
