"""An estimate of what one trainer takes on its host."""

import math

from sparkdl.launch.footprint import Footprint
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.training.state import TrainingState


def estimate(job: TrainingJob, state: TrainingState, on_gpu: bool) -> Footprint:
    net = state.net
    buffers = state.updater.buffers
    weights = sum(
        blob.numel() * blob.element_size() for blobs in net.params.values() for blob in blobs
    )
    # A snapshot on its way is arrays, a message and bytes, and the task relays it.
    saving = 4 * (1 + buffers) * weights
    # Each blob and its gradient, and the weights with two copies of their gradients and the
    # history.
    computing = 8 * sum(map(math.prod, net.shapes.values())) + (3 + buffers) * weights
    images = [
        top.image for net_input in job.train.inputs for top in net_input.spec.tops if top.image
    ]
    reading = sum(6 * state.batch_size * math.prod(each.record_shape) for each in images)
    host_bytes = saving + reading if on_gpu else saving + reading + computing
    has_large_images = any(math.prod(each.record_shape) > 100_000 for each in images)
    decoding_cores = 7 if has_large_images else 1
    return Footprint.of(host_bytes, weights, on_gpu, decoding_cores)
