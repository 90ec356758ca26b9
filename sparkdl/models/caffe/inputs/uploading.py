"""Moves batches to a GPU, and transforms them there, while it works on earlier ones."""

import torch
from torch import Tensor

from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.loader import BatchSource
from sparkdl.models.caffe.inputs.transform import Transform


class Uploader:
    """Wraps a source of batches, so that a Prefetcher uploads them on its own CUDA stream."""

    def __init__(self, source: BatchSource, transform: Transform, device: torch.device) -> None:
        self._source = source
        self._transform = transform
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # The transform's mean was made on the main stream.
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._ready: dict[int, dict[str, Tensor]] = {}

    def batch(self, positions: range) -> Batch:
        batch = self._source.batch(positions)
        with torch.cuda.stream(self._stream):
            self._ready[id(batch)] = self._transform(batch)
        self._stream.synchronize()
        return batch

    def take(self, batch: Batch) -> dict[str, Tensor]:
        """The tops of a batch that it has made, for use on the caller's stream."""
        tops = self._ready.pop(id(batch))
        for tensor in tops.values():
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tops
