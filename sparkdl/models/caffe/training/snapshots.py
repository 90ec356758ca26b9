"""A net and its solver as the bytes of files."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.engine.checkpoint.base import Checkpointer
from sparkdl.engine.meter import diverged
from sparkdl.gang.protocol import Emit, Saved
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import models
from sparkdl.models.caffe.formats.models import SavedLayer, serialize_model
from sparkdl.models.caffe.formats.states import (
    RESUME_VERSION,
    STREAMED_RESUME_VERSION,
    State,
    serialize_state,
)
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.training.state import TrainingState
from sparkdl.report.events import Note

_TOO_LARGE = (
    "This is more than the 2 GiB that a protobuf message holds, so it is written as HDF5. Caffe "
    "1.0 reads that only under a name that ends in .h5."
)
DIVERGENCE_ADVICE = (
    "Earlier models and snapshots are untouched. Lower base_lr, set clip_gradients, or check the "
    "data's scale and values."
)


class SnapshotWriter(Checkpointer):
    def __init__(
        self,
        job: TrainingJob,
        state: TrainingState,
        records_read: Callable[[int], Sequence[int]],
        emit: Emit,
        stream_order: bytes,
    ) -> None:
        """`records_read` gives, for an iteration, how far each data layer has got."""
        super().__init__(emit, job.outputs.recovery_interval_s)
        self._job = job
        self._net = state.net
        self._updater = state.updater
        self._records_read = records_read
        self._stream_order = stream_order

    def capture(self, iteration: int, optimizer_state: Any, temporary: bool) -> Callable[[], Saved]:
        solver = self._job.solver
        self._check_weights(iteration)
        copies = max(2 if solver.snapshot_diff else 1, self._updater.buffers)
        as_hdf5 = solver.snapshot_format == solver.HDF5 or self._outgrows_protobuf(copies)
        model_path, _ = self._job.outputs.snapshot_paths(iteration, as_hdf5)
        resume = pb.ResumeState(
            version=STREAMED_RESUME_VERSION if self._stream_order else RESUME_VERSION,
            seed=self._job.seed,
            records_read=self._records_read(iteration),
            temporary=temporary or None,
            stream_order=self._stream_order or None,
        )
        history, current_step = optimizer_state
        state = State(iteration, model_path, history, current_step, resume)
        name = self._net.definition.proto.name
        diff_of = self._updater.last_change if solver.snapshot_diff else None
        layers = saved_layers(self._net, diff_of)

        def serialize() -> Saved:
            model = serialize_model(name, layers, as_hdf5)
            return Saved(
                iteration=iteration,
                format=_format_name(as_hdf5),
                model=model,
                state=serialize_state(state, as_hdf5, model),
                temporary=temporary,
            )

        return serialize

    def save_model(self, iteration: int) -> None:
        if path := self._job.outputs.model_path:
            self._check_weights(iteration)
            as_hdf5 = path.endswith(".h5") or self._outgrows_protobuf(1)
            self.emit(Saved(iteration, _format_name(as_hdf5), model_bytes(self._net, as_hdf5)))

    def _outgrows_protobuf(self, copies: int) -> bool:
        """`copies` is how many values a file holds for each weight."""
        values = sum(blob.numel() for node in self._net.graph.nodes for blob in node.layer.blobs)
        if too_large := 4 * values * copies > models.MAX_BINARY_BYTES:
            self.emit(Note(_TOO_LARGE))
        return too_large

    def _check_weights(self, iteration: int) -> None:
        """The last update can ruin the weights before any loss has shown it."""
        for each in self._net.tensors.learnables:
            if not each.tensor.isfinite().all():
                what = f'the weights of layer "{each.layer}" became NaN or infinite'
                raise diverged(what, iteration, DIVERGENCE_ADVICE)


def _format_name(as_hdf5: bool) -> str:
    return "hdf5" if as_hdf5 else "protobuf"


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def saved_layers(net: Net, diff_of: Callable[[Tensor], Tensor] | None = None) -> list[SavedLayer]:
    layers = []
    for layer in (node.layer for node in net.graph.nodes[: len(net.layers)]):
        blobs = [to_array(blob) for blob in layer.blobs]
        diffs = None
        if diff_of:
            pairs = zip(layer.stored_blobs, blobs, strict=True)
            diffs = [to_array(diff_of(tensor)).reshape(blob.shape) for tensor, blob in pairs]
        names = list(layer.named_tensors()) if isinstance(layer, ModuleLayer) else None
        layers.append(SavedLayer(layer.proto, blobs, diffs, names))
    return layers


def model_bytes(net: Net, as_hdf5: bool) -> bytes:
    return serialize_model(net.definition.proto.name, saved_layers(net), as_hdf5)
