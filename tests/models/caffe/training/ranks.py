"""Trains the project in the working directory on the test ranks."""

import time

from sparkdl import Config
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_training, validates
from sparkdl.models.caffe.training import all_reduce
from sparkdl.models.caffe.training.program import SolverRun
from sparkdl.models.caffe.training.state import assemble
from tests.ranks import SIZE
from tests.support import weights_of


def _train(world, emit, job, slow_s, bucket_bytes):
    all_reduce.BUCKET_BYTES = bucket_bytes
    state = assemble(job, world.device)
    if world.rank == SIZE - 1 and slow_s:
        state.net.layers[1].register_forward_pre_hook(lambda *_: time.sleep(slow_s))
    SolverRun({world.rank: job}, state, world, emit, time.monotonic()).solve(bool)
    return weights_of(state.net)


def train(ranks, slow_s=0, bucket_bytes=all_reduce.BUCKET_BYTES, **settings):
    """With `slow_s`, the last rank takes that much longer over each batch."""
    conf = Config(protoFile="solver.prototxt", modelPath="m", devices=SIZE, **settings)
    job = plan_training(Inputs(conf), Inputs(conf) if validates(conf) else None)
    return ranks.run(_train, job, slow_s, bucket_bytes)
