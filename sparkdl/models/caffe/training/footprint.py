"""An estimate of what one trainer takes on its host."""

import math

from sparkdl.launch.footprint import Footprint
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.training.state import TrainingState

#: Python and torch with no net, and Spark's worker beside them. CUDA's libraries come on top.
_BASE_MB, _CUDA_MB = 450, 2000


def estimate(job: TrainingJob, parts: TrainingState, on_gpu: bool) -> Footprint:
    net, buffers = parts.net, parts.updater.buffers
    weights = sum(
        blob.numel() * blob.element_size() for blobs in net.params.values() for blob in blobs
    )
    # A snapshot on its way is arrays, a message and bytes, and the task relays it.
    saving = 4 * (1 + buffers) * weights
    # Each blob and its gradient, and the weights with two copies of their gradients and the
    # history.
    computing = 8 * sum(map(math.prod, net.shapes.values())) + (3 + buffers) * weights
    images = [top.image for feed in job.train.feeds for top in feed.spec.tops if top.image]
    reading = sum(6 * parts.batch_size * math.prod(each.record_shape) for each in images)
    megabytes = _BASE_MB + _CUDA_MB * on_gpu + (saving + reading + computing * (not on_gpu)) / 2**20
    large_images = any(math.prod(each.record_shape) > 100_000 for each in images)
    return Footprint(megabytes, 1 + on_gpu * (7 if large_images else 1), weights)
