"""The base class of all layers, and the registry of layer types."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparkdl.arrays import Shape
from sparkdl.errors import format_count
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.formats.definitions import NetFiles
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.precision import (
    Precision,
    at_least_float32,
    is_autocasting,
    without_autocast,
)
from sparkdl.models.caffe.net.fillers import fill

#: Stands for no upper limit in `bottom_count` and `top_count`.
MANY = sys.maxsize
#: The fix that ends every error about weights that do not fit their layer.
RENAME = "To train it from scratch, rename the layer."
FLT_MIN = torch.finfo(torch.float32).tiny
FLT_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class BlobSpec:
    """Describes one of a layer's own tensors, such as its weight or its bias."""

    shape: Shape
    filler: pb.FillerParameter = field(default_factory=pb.FillerParameter)
    #: False for a statistic, which is saved with the weights but never gets a gradient.
    learned: bool = True
    #: Starting values, which are used in place of the filler.
    initial: Tensor | None = None

    def initialize(self, tensor: Tensor) -> None:
        if self.initial is None:
            fill(tensor, self.filler)
        else:
            tensor.detach().copy_(self.initial)


class Layer(nn.Module):
    """One layer of a Caffe net.

    A subclass reads its options in `setup`, states its shapes in `top_shapes` and `blob_specs`, and
    computes in `forward`, which takes one tensor for each bottom and returns a tensor, or a
    sequence of them, for the tops. Any method may raise SparkdlError: the net adds the file, the
    line and the layer's name.
    """

    #: The least and the most bottoms, and tops, that the layer takes.
    bottom_count = (1, 1)
    top_count = (1, 1)
    #: Its first top counts towards the loss unless `loss_weight` says otherwise.
    is_loss = False
    #: Its top is new memory that its backward pass does not read, so a consumer may overwrite it.
    top_can_be_overwritten = False
    #: `forward` takes `in_place=True`, which allows it to overwrite its bottom.
    can_overwrite = False
    #: It must run in training even when no loss depends on it.
    has_effects = False
    #: How many tensors it keeps.
    blob_count = 0
    #: It needs its bottoms' shapes to know its own tensors, even when a model gives the weights.
    needs_shapes = False
    #: Its result depends on earlier batches, so one process must run them all, in order.
    carries_state = False
    #: What it computes depends on its bottoms' values, so it cannot be compiled or exported.
    reads_values = False
    #: Each of its tensors is a vector, which models store with various axes of size 1 around it.
    blobs_are_vectors = False
    #: What an error tells the user to check if a model has another number of tensors for it.
    blob_count_hint = "its bias_term"
    #: It logs the lines of `debug_info` even when the net as a whole does not.
    traced = False
    #: The type that it computes in under autocast. A loss never computes in less than float32.
    precision = Precision.BOTTOMS

    def __init__(self, proto: pb.LayerParameter, files: NetFiles) -> None:
        super().__init__()
        self.proto = proto
        self.files = files
        self.blob_shapes: list[Shape] = []
        smoothing = proto.loss_param.label_smoothing
        require(
            not smoothing or (proto.type == "SoftmaxWithLoss" and 0 < smoothing < 1),
            "label_smoothing must be below 1, and only SoftmaxWithLoss takes it.",
        )
        self.setup()
        # A loss may leave its top unnamed.
        tops = len(proto.top) or int(self.is_loss)
        _check_count(proto.type, "bottom", len(proto.bottom), self.bottom_count)
        _check_count(proto.type, "top", tops, self.top_count)

    def __call__(self, *bottoms: Tensor, **options: bool) -> Any:
        """Runs `forward` in the layer's precision."""
        overrides_autocast = (
            self.precision is not Precision.AUTOCAST
            and len(bottoms) > 0
            and is_autocasting(bottoms[0].device)
        )
        if self.is_loss or (overrides_autocast and self.precision is Precision.FLOAT32):
            bottoms = tuple(map(at_least_float32, bottoms))
        if not overrides_autocast:
            return super().__call__(*bottoms, **options)
        with without_autocast(bottoms[0].device):
            return super().__call__(*bottoms, **options)

    def setup(self) -> None:
        """Read and check the options in `self.proto`."""

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        """The shape of each top. Raises if the bottoms do not fit the layer."""
        return bottoms[:1]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        """Describes the layer's own tensors, for bottoms of these shapes."""
        return ()

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        """Describes them from the shapes in a model, for when the bottoms' shapes are unknown."""
        return [BlobSpec(shape) for shape in stored]

    def label_range(self, *bottoms: Shape) -> LabelRange | None:
        """The labels that it accepts, if its second or its only bottom holds class labels."""
        return None

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor] | None:
        """For each top, how many values it is the mean of. These weight a mean over batches.

        None says that each top is a mean over the records of the batch.
        """
        return None

    def statistics(self) -> list[Tensor]:
        """The tensors that its forward pass updates in this mode, for trainers to average."""
        return []

    def warn(self, message: str) -> None:
        warn_once(f'layer "{self.proto.name}": {message}')

    @property
    def in_training(self) -> bool:
        """Whether it computes as in training. A layer's own `phase` overrides the net's mode."""
        return self.proto.phase == pb.TRAIN if self.proto.HasField("phase") else self.training

    @property
    def stored_blobs(self) -> list[Tensor]:
        """Its registered parameters. A shared one has the shape that its first layer gave it."""
        return [getattr(self, f"blob{index}") for index in range(len(self.blob_shapes))]

    @property
    def blobs(self) -> list[Tensor]:
        """Its tensors, in Caffe's order and shapes."""
        # share_mode: PERMISSIVE shares a tensor between layers that see it in different shapes.
        return [
            blob if blob.shape == shape else blob.view(shape)
            for blob, shape in zip(self.stored_blobs, self.blob_shapes, strict=True)
        ]

    def keyed_blobs(self) -> dict[int | str, Tensor]:
        """Its tensors by their keys in a model: an index, or a name in a torch module."""
        return dict(enumerate(self.blobs))

    def add_blob(self, parameter: nn.Parameter, shape: Shape) -> None:
        self.register_parameter(f"blob{len(self.blob_shapes)}", parameter)
        self.blob_shapes.append(shape)

    def extra_repr(self) -> str:
        return repr(self.proto.name)


class Source(Layer):
    """A layer that may have no bottom, and so takes its device and type from a buffer."""

    #: A scalar that moves with the net. New tensors are made like it.
    prototype: Tensor

    def setup(self) -> None:
        self.register_buffer("prototype", torch.zeros(()), persistent=False)


L = TypeVar("L", bound=type[Layer])
LAYER_TYPES: dict[str, type[Layer]] = {}
#: The `*_param` blocks that each type reads.
OPTIONS_READ: dict[str, list[str]] = {}
#: The types that come from forks of Caffe. A user may register a layer in the place of one.
FORK_TYPES: set[str] = set()


def layer_type(name: str, reads: str = "", from_fork: bool = False) -> Callable[[L], L]:
    """Registers a class for this value of `type`. `reads` lists its `*_param` blocks."""

    def register(layer: L) -> L:
        LAYER_TYPES[name] = layer
        if from_fork:
            FORK_TYPES.add(name)
        OPTIONS_READ[name] = reads.split()
        return layer

    return register


def filler_or(param: Any, value: float, name: str = "filler") -> pb.FillerParameter:
    """Returns the filler in the field `name` of `param`, or else one that fills with `value`."""
    return getattr(param, name) if param.HasField(name) else pb.FillerParameter(value=value)


def _check_count(kind: str, noun: str, found: int, allowed: tuple[int, int]) -> None:
    least, most = allowed
    if least == most:
        takes = f"{least}"
    elif most == MANY:
        takes = f"{least} or more"
    else:
        takes = f"{least} to {most}"
    require(
        least <= found <= most, f"it has {format_count(found, noun)}, but {kind} takes {takes}."
    )
