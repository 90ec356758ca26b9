"""Jobs as frozen, plain values: all that a trainer or a feature task is told."""

import math
from dataclasses import dataclass

from sparkdl.arrays import Shape
from sparkdl.data.labels import Classes
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.strategies.sync import Sync
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.states import State
from sparkdl.models.caffe.inputs.loader import NetInput


@dataclass(frozen=True)
class NetWithInputs:
    """A net, with the records for each of its data layers."""

    net: StatedNet
    inputs: tuple[NetInput, ...]
    #: Decoding threads for each device. None means as many as it computes with.
    decode_threads: int | None
    #: The names of the classes, if any are known.
    classes: Classes = ()

    def input_shapes(self, count: int | None = None) -> dict[str, Shape]:
        """For a batch, or for `count` records."""
        shapes = [each.spec.top_shapes(count) for each in self.inputs]
        return {name: shape for each in shapes for name, shape in each.items()}


@dataclass(frozen=True)
class OutputPaths:
    """Where a run writes. Both are absolute."""

    snapshot_prefix: str
    model_path: str | None
    #: Written beside each model, where the data names its classes.
    classes: Classes = ()
    #: How many snapshots to keep, if not all, and the longest time between two.
    keep: int | None = None
    recovery_interval_s: float = math.inf
    #: They are scratch files, of which the user need not hear.
    quiet: bool = False
    #: The weights that the run first started from. No snapshot replaces or prunes them.
    starting_weights: tuple[str, ...] = ()

    def snapshot_paths(self, iteration: int, as_hdf5: bool) -> tuple[str, str]:
        """The model's and the state's."""
        stem = f"{self.snapshot_prefix}_iter_{iteration}"
        suffix = ".h5" if as_hdf5 else ""
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"


@dataclass(frozen=True)
class Resume:
    name: str
    state: State


@dataclass(frozen=True)
class TrainingJob:
    solver: pb.SolverParameter
    solver_name: str
    train: NetWithInputs
    tests: tuple[NetWithInputs, ...]
    models: tuple[Weights, ...]
    resume: Resume | None
    seed: int
    shuffle: bool | None
    devices: DeviceRequest
    outputs: OutputPaths
    sync: Sync
    #: Whether the step goes through torch.compile, and through a CUDA graph.
    compiles: bool = False
    cuda_graph: bool = False


@dataclass(frozen=True)
class InferenceJob:
    net_with_inputs: NetWithInputs
    models: tuple[Weights, ...]
    #: The blobs to compute. None means the net's outputs.
    blobs: tuple[str, ...] | None
    #: How many to take from a net that makes its own data.
    batches: int
    devices: DeviceRequest
