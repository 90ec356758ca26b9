"""One barrier task: starts a trainer process for each device, and relays for them."""

import errno
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from pyspark import BarrierTaskContext, Broadcast, SparkFiles

from sparkdl.engine.devices import granted_gpus
from sparkdl.errors import SparkdlError
from sparkdl.launch.addresses import Network, reachable_address
from sparkdl.launch.allocator import huge_pages_environment
from sparkdl.launch.channel import Invitation
from sparkdl.launch.protocol import Failed, Heartbeat, Joined, forward, receive_frames, send
from sparkdl.launch.worker import WorkerSpec, heartbeat_interval_s
from sparkdl.spark.sharding import write_shards


@dataclass(frozen=True)
class TrainingTask:
    """Ends, and ends its trainers, when the driver hangs up."""

    invitation: Invitation
    #: The packed job. The task only passes it on, and so never imports torch.
    job: "Broadcast[bytes]"
    tasks: int
    devices: int
    virtual_world_size: int
    network: Network
    #: False in local mode, where nothing may listen beyond the loopback.
    spans_hosts: bool
    environment: dict[str, str]

    def __call__(self, rows: Iterable[Any] | None) -> Iterator[Any]:
        """`rows` is this task's partition of the job's DataFrames, if it has any."""
        context, host = BarrierTaskContext.get(), os.uname().nodename
        first = context.partitionId() * self.devices
        ranks = list(range(first, first + self.devices))
        driver, address = self.invitation.connect()
        with driver, ExitStack() as stack:
            send(driver, Joined(ranks, host))
            try:
                peers = [
                    info.address.rpartition(":")[0].strip("[]") for info in context.getTaskInfos()
                ]
                address = self.network.chosen_address() or reachable_address(
                    address, peers if self.spans_hosts else ()
                )
                environment = (
                    self.environment | _gpu_environment(context) | huge_pages_environment()
                )
                trainers = [self._start(rank, environment, stack) for rank in ranks]
                with _send_heartbeats(driver, ranks, heartbeat_interval_s(self.network)):
                    folder = None if rows is None else _spooled(rows, stack)
                    spec = WorkerSpec(
                        self.tasks * self.devices,
                        self.virtual_world_size,
                        address,
                        self.network,
                        SparkFiles.getRootDirectory(),
                        folder,
                    )
                    for trainer in trainers:
                        with suppress(OSError):  # If it has died already, the relay will say so.
                            trainer.connection.send_bytes(pickle.dumps(spec))
                            trainer.connection.send_bytes(self.job.value)
            except SparkdlError as error:
                send(driver, Failed(first, host, str(error)))
                trainers, folder = [], None
            with suppress(EOFError, OSError):
                _relay(driver, trainers, folder)
        return iter(())

    def _start(self, rank: int, environment: dict[str, str], stack: ExitStack) -> "_Trainer":
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "sparkdl.launch.worker", str(theirs.fileno()), str(rank)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                # Ctrl-C on a terminal is for the driver to act on.
                start_new_session=True,
            )
        stack.callback(ours.close)
        stack.callback(process.wait)
        stack.callback(_kill_group, process.pid)
        return _Trainer(rank, process, ours)


def _kill_group(leader: int) -> None:
    """A Python layer may have started processes of its own."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _gpu_environment(context: BarrierTaskContext) -> dict[str, str]:
    if "gpu" not in context.resources():
        return {}
    granted = granted_gpus(
        context.resources()["gpu"].addresses, os.environ.get("CUDA_VISIBLE_DEVICES")
    )
    return {"CUDA_VISIBLE_DEVICES": ",".join(granted)}


def _spooled(rows: Iterable[Any], stack: ExitStack) -> str:
    scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
    folder = tempfile.mkdtemp(prefix="sparkdl-", dir=scratch)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    try:
        write_shards(rows, folder)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise SparkdlError(
            f"{folder} has no room for this task's shard. Raise clusterSize, or move "
            "spark.local.dir."
        ) from None
    return folder


@contextmanager
def _send_heartbeats(driver: Connection, ranks: list[int], interval_s: float) -> Iterator[None]:
    """Until its trainers have their orders, the task gives their signs of life."""
    done = threading.Event()

    def beat() -> None:
        with suppress(OSError):
            for ticks in itertools.count():
                if done.wait(interval_s):
                    return
                for rank in ranks:
                    send(driver, Heartbeat(rank, -1 - ticks))

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@dataclass(frozen=True)
class _Trainer:
    rank: int
    process: "subprocess.Popen[bytes]"
    connection: Connection

    def exit_report(self) -> Failed:
        code = self.process.wait()
        cause = f"its process exited with status {code}. See the executor's log."
        if code < 0:
            cause = f"its process was killed by {signal.Signals(-code).name}."
        if code == -signal.SIGKILL:
            cause += (
                " That is most often a lack of memory: lower batch_size, or raise "
                "spark.executor.memoryOverhead."
            )
        return Failed(self.rank, os.uname().nodename, cause, transient=True)


def _relay(driver: Connection, trainers: list[_Trainer], spool_folder: str | None) -> None:
    alive = {trainer.connection: trainer for trainer in trainers}
    while True:
        ready = wait([driver, *alive])
        if driver in ready:
            frames = receive_frames(driver)
            # The driver speaks only once every trainer has mapped its shard, which then needs no
            # name.
            if spool_folder:
                shutil.rmtree(spool_folder, ignore_errors=True)
            for connection in alive:
                with suppress(OSError):
                    forward(connection, frames)
        for connection in [each for each in alive if each in ready]:
            try:
                frames = receive_frames(connection)
            except (EOFError, OSError):
                send(driver, alive.pop(connection).exit_report())
            else:
                forward(driver, frames)
