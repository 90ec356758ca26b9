"""Trainers as processes that stay between tests, in a real process group, with no Spark."""

import multiprocessing
import os
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed as dist

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.checkpoint.assembly import Assembler
from sparkdl.engine.world import World
from sparkdl.gang.protocol import FilePiece, PartSaved, Saved
from sparkdl.report.events import TrainerSummary, Validation
from sparkdl.report.history import History

SIZE = 3


def _join(rank, store, device, backend):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    Accelerator.of(device).claim()
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=SIZE)


def _call(folder, device, train, arguments):
    os.chdir(folder)
    events = []
    world = World(Accelerator.of(device), dist.get_rank(), SIZE, SIZE)
    weights = train(world, events.append, *arguments)
    return weights, events


def _assembled(events_of_ranks):
    """A task's files. As on their way to a driver, no rank is ahead of another by a whole file."""
    assembler = Assembler(None)
    queues = [
        [each for each in events if isinstance(each, FilePiece | PartSaved)]
        for events in events_of_ranks
    ]
    completed = []
    while any(queues):
        for queue in filter(None, queues):
            while isinstance(queue[0], FilePiece):
                assembler.take(queue.pop(0))
            completed.append(assembler.take(queue.pop(0)))
    return [each for each in completed if each]


class Run:
    def __init__(self, results):
        #: Each rank's at the end.
        self.weights = [weights for weights, _ in results]
        self.events = [event for _, events in results for event in events]
        #: The checkpoints, and then the final model.
        self.saved = [each for each in self.events if isinstance(each, Saved)]
        if self.saved:
            self.model = self.saved[-1].model
        else:
            self.saved = _assembled([events for _, events in results])
            self.model = self.saved[-1].weights
        self.validations = [each for each in self.events if isinstance(each, Validation)]
        history = History()
        for summary in (each for each in self.events if isinstance(each, TrainerSummary)):
            history._add_summary(summary)
        self.trainers = history.trainers


class Ranks:
    def __init__(self, folder, device="cpu", backend="gloo"):
        self._folder = folder
        self._device = "cuda:0" if device == "cuda" else device
        self._backend = backend
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = Path(tempfile.mkdtemp(dir=self._folder), "store")
        self._pools = [
            ProcessPoolExecutor(1, context, _join, (rank, store, self._device, self._backend))
            for rank in range(SIZE)
        ]

    def run(self, train, *arguments):
        """Calls `train(world, emit, *arguments)` on each rank. It returns that rank's weights."""
        futures = [
            pool.submit(_call, Path.cwd(), self._device, train, arguments) for pool in self._pools
        ]
        ended, _ = wait(futures, 120, FIRST_EXCEPTION)
        if wait(futures, 5).not_done:
            # Ranks that wait for a failed one would fail the next tests too.
            self.close()
            self._start()
            for future in ended:
                future.result()
            raise TimeoutError("the ranks have not ended")
        return Run([each.result() for each in futures])

    def close(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
