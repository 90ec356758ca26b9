"""Trainers as processes that stay between tests, in a real gloo group, with no Spark."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from sparkdl import Config
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.world import World
from sparkdl.launch.protocol import Saved
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_training, validates
from sparkdl.models.caffe.training import all_reduce
from sparkdl.models.caffe.training.program import SolverRun
from sparkdl.models.caffe.training.state import assemble
from sparkdl.report.events import TrainerSummary, Validation
from sparkdl.report.history import History
from tests.support import weights_of

SIZE = 3


def _join(rank, store):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)


def _train(folder, job, slow_s, bucket_bytes):
    os.chdir(folder)
    all_reduce.BUCKET_BYTES = bucket_bytes
    world, events = World(CPU, dist.get_rank(), SIZE, SIZE), []
    parts = assemble(job, world.device)
    if world.rank == SIZE - 1 and slow_s:
        parts.net.layers[1].register_forward_pre_hook(lambda *_: time.sleep(slow_s))
    SolverRun({world.rank: job}, parts, world, events.append, time.monotonic()).solve(bool)
    return weights_of(parts.net), events


class Run:
    def __init__(self, results):
        self.weights, self.events = (
            [each for each, _ in results],
            [each for _, own in results for each in own],
        )
        self.saved = [each for each in self.events if isinstance(each, Saved)]
        self.model = self.saved[-1].model
        self.validations = [each for each in self.events if isinstance(each, Validation)]
        history = History()
        for account in (each for each in self.events if isinstance(each, TrainerSummary)):
            history._add_summary(account)
        self.trainers = history.trainers


class Ranks:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, context, _join, (rank, folder / "store")) for rank in range(SIZE)
        ]

    def train(self, slow_s=0, bucket_bytes=all_reduce.BUCKET_BYTES, **settings):
        """With `slow_s`, the last rank takes that much longer over each batch."""
        conf = Config(protoFile="solver.prototxt", modelPath="m", devices=SIZE, **settings)
        job = plan_training(Inputs(conf), Inputs(conf) if validates(conf) else None)
        futures = [
            pool.submit(_train, Path.cwd(), job, slow_s, bucket_bytes) for pool in self._pools
        ]
        return Run([each.result(120) for each in futures])

    def close(self):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
