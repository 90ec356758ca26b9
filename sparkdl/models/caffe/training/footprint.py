"""An estimate of what a Caffe training job takes on its hosts."""

import math
from dataclasses import replace

from sparkdl.data.sources.streamed import StreamedDataset
from sparkdl.data.streams.costs import memory_bytes
from sparkdl.gang.footprint import Footprint, Sizes
from sparkdl.models.caffe.imports import packages_of_payload
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.shipping import datasets
from sparkdl.models.caffe.training.state import TrainingState


def estimate(job: TrainingJob, state: TrainingState, on_gpu: bool) -> Footprint:
    net = state.net
    buffers = state.updater.buffers
    weights = sum(
        blob.numel() * blob.element_size() for blobs in net.params.values() for blob in blobs
    )
    images = [
        top.image for net_input in job.train.inputs for top in net_input.spec.tops if top.image
    ]
    batches = sum(6 * state.batch_size * math.prod(each.record_shape) for each in images)
    streams = [each.index for each in datasets(job) if isinstance(each, StreamedDataset)]
    sizes = Sizes(
        model=weights,
        # Starting weights, or the copies that parsing a snapshot makes.
        job=weights,
        checkpoint=(1 + buffers) * weights,
        # Each blob and its gradient, and the weights with two copies of their gradients and the
        # history.
        computing=8 * sum(map(math.prod, net.shapes.values())) + (3 + buffers) * weights,
        reading=batches + max(map(memory_bytes, streams), default=0),
    )
    has_large_images = any(math.prod(each.record_shape) > 100_000 for each in images)
    decoding_cores = 7 if has_large_images else 1
    footprint = Footprint.of(sizes, on_gpu, decoding_cores)
    return replace(footprint, packages=packages_of_payload(job))
