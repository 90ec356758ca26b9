"""Trainers as processes that stay between tests, in a real gloo group, with no Spark."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from sparkdl.engine.accelerator import CPU
from sparkdl.engine.world import World
from sparkdl.gang.protocol import Saved
from sparkdl.report.events import TrainerSummary, Validation
from sparkdl.report.history import History

SIZE = 3


def _join(rank, store):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)


def _call(folder, train, arguments):
    os.chdir(folder)
    events = []
    weights = train(World(CPU, dist.get_rank(), SIZE, SIZE), events.append, *arguments)
    return weights, events


class Run:
    def __init__(self, results):
        #: Each rank's at the end.
        self.weights = [weights for weights, _ in results]
        self.events = [event for _, events in results for event in events]
        self.saved = [each for each in self.events if isinstance(each, Saved)]
        self.model = self.saved[-1].model
        self.validations = [each for each in self.events if isinstance(each, Validation)]
        history = History()
        for summary in (each for each in self.events if isinstance(each, TrainerSummary)):
            history._add_summary(summary)
        self.trainers = history.trainers


class Ranks:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, context, _join, (rank, folder / "store")) for rank in range(SIZE)
        ]

    def run(self, train, *arguments):
        """Calls `train(world, emit, *arguments)` on each rank. It returns that rank's weights."""
        futures = [pool.submit(_call, Path.cwd(), train, arguments) for pool in self._pools]
        return Run([each.result(120) for each in futures])

    def close(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
