"""What each trainer of a Caffe job runs."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sparkdl.engine.devices import local_devices
from sparkdl.engine.loop import TrainLoop
from sparkdl.engine.world import World, join, open_rendezvous
from sparkdl.launch.program import Worker
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.net import pycaffe
from sparkdl.models.caffe.shipping import unpack
from sparkdl.models.caffe.training.shards import with_shards
from sparkdl.models.caffe.training.state import assemble


@dataclass(frozen=True)
class CaffeProgram:
    #: A TrainingJob, as `shipping.pack` gives it.
    packed: bytes

    def run(self, worker: Worker) -> bool:
        pycaffe.position = worker.rank, worker.size
        job = unpack(self.packed, worker.staged)
        jobs = {
            virtual_rank: with_shards(job, worker.shards, virtual_rank) if worker.shards else job
            for virtual_rank in range(worker.rank, worker.virtual_world_size, worker.size)
        }
        world = _join_world(job, worker)
        state = assemble(jobs[worker.rank], world.device)
        return TrainLoop(jobs, state, world, worker.send, worker.began).solve(worker.stop_asked)


def _join_world(job: TrainingJob, worker: Worker) -> World:
    store = None
    if worker.rank == 0 and worker.size > 1:
        store = open_rendezvous(worker.address, worker.network)
    host, gpus = local_devices(job.devices)
    start = worker.meet(
        {
            "host": host,
            "address": worker.address,
            "port": store.port if store else 0,
            "gpus": list(gpus),
            "threads": torch.get_num_threads(),
            "infiniband": any(Path("/sys/class/infiniband").glob("*")),
            "torch": str(torch.__version__),
        }
    )
    device = torch.device(start["devices"][worker.rank])
    world = World(device, worker.rank, worker.size, worker.virtual_world_size, worker.heartbeat)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world.size > 1:
        rendezvous = store or (start["address"], start["port"])
        join(world, start["backend"], worker.address, rendezvous, worker.network)
    return world
