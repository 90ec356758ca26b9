"""A net and its solver as the bytes of files."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.engine.background import Background
from sparkdl.engine.meter import diverged
from sparkdl.launch.protocol import Event, Saved
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import models
from sparkdl.models.caffe.formats.models import SavedLayer, serialize_model
from sparkdl.models.caffe.formats.states import RESUME_VERSION, State, serialize_state
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.training.updater import Updater
from sparkdl.report.events import Note

_TOO_LARGE = (
    "This is more than the 2 GiB that a protobuf message holds, so it is written as HDF5. Caffe "
    "1.0 reads that only under a name that ends in .h5."
)


class SnapshotWriter:
    """Training waits only for the tensors to be copied. A thread does the rest."""

    def __init__(
        self, job: TrainingJob, net: Net, updater: Updater, emit: Callable[[Event], object]
    ) -> None:
        self._job, self._net, self._updater, self._emit = job, net, updater, emit
        self._background, self._last = Background("save", depth=2), time.monotonic()

    @property
    def is_overdue(self) -> bool:
        waited = time.monotonic() - self._last
        return self._background.is_idle and waited > self._job.outputs.recovery_interval_s

    def snapshot(
        self,
        iteration: int,
        current_step: int,
        records_read: Sequence[int],
        temporary: bool,
        history: Sequence[Array],
    ) -> str:
        """Returns the state's path."""
        job, updater, emit = self._job, self._updater, self._emit
        self._check_weights(iteration)
        copies = max(1 + job.solver.snapshot_diff, updater.buffers)
        as_hdf5 = job.solver.snapshot_format == job.solver.HDF5 or self._outgrows_protobuf(copies)
        model_path, state_path = job.outputs.snapshot_paths(iteration, as_hdf5)
        resume = pb.ResumeState(
            version=RESUME_VERSION,
            seed=job.seed,
            records_read=records_read,
            temporary=temporary or None,
        )
        state = State(iteration, model_path, history, current_step, resume)
        layers = saved_layers(self._net, updater.last_change if job.solver.snapshot_diff else None)
        name, empty = (
            self._net.definition.proto.name,
            Saved(iteration, as_hdf5, b"", None, temporary),
        )
        self._background.submit(
            lambda: emit(
                replace(
                    empty,
                    model=serialize_model(name, layers, as_hdf5),
                    state=serialize_state(state, as_hdf5),
                )
            )
        )
        self._last = time.monotonic()
        return state_path

    def save_model(self, iteration: int) -> None:
        self.wait()
        if path := self._job.outputs.model_path:
            self._check_weights(iteration)
            as_hdf5 = path.endswith(".h5") or self._outgrows_protobuf(1)
            self._emit(Saved(iteration, as_hdf5, model_bytes(self._net, as_hdf5)))

    def wait(self) -> None:
        self._background.wait()

    def _outgrows_protobuf(self, copies: int) -> bool:
        """`copies` is how many values a file holds for each weight."""
        values = sum(blob.numel() for node in self._net.graph.nodes for blob in node.layer.blobs)
        if too_large := 4 * values * copies > models.MAX_BINARY_BYTES:
            self._emit(Note(_TOO_LARGE))
        return too_large

    def _check_weights(self, iteration: int) -> None:
        """The last update can ruin the weights before any loss has shown it."""
        for each in self._net.tensors.learnables:
            if not each.tensor.isfinite().all():
                raise diverged(
                    f'the weights of layer "{each.layer}" became NaN or infinite', iteration
                )


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def saved_layers(net: Net, diff_of: Callable[[Tensor], Tensor] | None = None) -> list[SavedLayer]:
    layers = []
    for layer in (node.layer for node in net.graph.nodes[: len(net.layers)]):
        blobs, diffs = [to_array(blob) for blob in layer.blobs], None
        if diff_of:
            pairs = zip(layer.stored_blobs, blobs, strict=True)
            diffs = [to_array(diff_of(tensor)).reshape(blob.shape) for tensor, blob in pairs]
        names = list(layer.named_tensors()) if isinstance(layer, ModuleLayer) else None
        layers.append(SavedLayer(layer.proto, blobs, diffs, names))
    return layers


def model_bytes(net: Net, as_hdf5: bool) -> bytes:
    return serialize_model(net.definition.proto.name, saved_layers(net), as_hdf5)
