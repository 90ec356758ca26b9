"""What every layer has in common, and the registry of layer types."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_count, format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.formats.definitions import NetFiles
from sparkdl.models.caffe.layers.precision import (
    Precision,
    at_least_float32,
    is_autocasting,
    without_autocast,
)
from sparkdl.models.caffe.net.fillers import fill

MANY = sys.maxsize
RENAME = "To train it from scratch, rename the layer."
FLT_MIN, FLT_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


@dataclass(frozen=True)
class BlobSpec:
    """A tensor that a layer keeps."""

    shape: Shape
    filler: pb.FillerParameter = field(default_factory=pb.FillerParameter)
    #: False for a statistic, which is saved with the weights but never gets a gradient.
    learned: bool = True
    #: First values that take the filler's place.
    initial: Tensor | None = None

    def start(self, tensor: Tensor) -> None:
        if self.initial is None:
            fill(tensor, self.filler)
        else:
            tensor.detach().copy_(self.initial)


class Layer(nn.Module):
    """A subclass reads its options in `setup`, states its shapes, and computes in `forward`.

    `forward` takes one tensor for each bottom and returns one, or a sequence, for the tops.
    Any method may raise SparkdlError: the net adds the file, the line and the layer's name.
    """

    #: The least and the most that the layer takes.
    bottom_count = (1, 1)
    top_count = (1, 1)
    #: Its first top counts towards the loss unless `loss_weight` says otherwise.
    is_loss = False
    #: Its top is new memory that its backward pass does not read, so a consumer may overwrite it.
    top_is_scratch = False
    #: `forward` takes `in_place=True`, as leave to overwrite its bottom.
    can_overwrite = False
    #: It must run in training even when no loss depends on it.
    has_effects = False
    #: How many tensors it keeps.
    blob_count = 0
    #: It knows its tensors only once it has seen its bottoms' shapes, even if a model has them.
    needs_shapes = False
    #: Its result depends on the batches before, so they must come in order and to one place.
    carries_state = False
    #: It asks for `debug_info` for itself.
    traced = False
    #: The type that it computes in under autocast. A loss never computes in less than float32.
    precision = Precision.BOTTOMS

    def __init__(self, proto: pb.LayerParameter, files: NetFiles) -> None:
        super().__init__()
        self.proto, self.files = proto, files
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
        return ()

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        """The same when the bottoms are unknown, and a model's blobs must give the sizes."""
        return [BlobSpec(shape) for shape in stored]

    def label_range(self, *bottoms: Shape) -> LabelRange | None:
        """What its second or its only bottom may hold, if that is class labels."""
        return None

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor] | None:
        """What each top is a mean over, where that is not simply the records of the batch."""
        return None

    def statistics(self) -> list[Tensor]:
        """The tensors that its forward pass updates in this mode, for trainers to average."""
        return []

    @property
    def in_training(self) -> bool:
        """A layer's own `phase` holds whatever mode the net is in."""
        return self.proto.phase == pb.TRAIN if self.proto.HasField("phase") else self.training

    @property
    def stored_blobs(self) -> list[Tensor]:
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
        """Its tensors by what a model knows them by."""
        return dict(enumerate(self.blobs))

    def add_blob(self, parameter: nn.Parameter, shape: Shape) -> None:
        self.register_parameter(f"blob{len(self.blob_shapes)}", parameter)
        self.blob_shapes.append(shape)

    def extra_repr(self) -> str:
        return repr(self.proto.name)


class Source(Layer):
    """A layer that may have no bottom to take its device from."""

    anchor: Tensor

    def setup(self) -> None:
        self.register_buffer("anchor", torch.zeros(()), persistent=False)


L = TypeVar("L", bound=type[Layer])
LAYER_TYPES: dict[str, type[Layer]] = {}
#: The `*_param` blocks that each type reads.
OPTIONS_READ: dict[str, list[str]] = {}


def layer_type(name: str, reads: str = "") -> Callable[[L], L]:
    """Registers a class under this value of `type`."""

    def register(layer: L) -> L:
        LAYER_TYPES[name], OPTIONS_READ[name] = layer, reads.split()
        return layer

    return register


def is_tracing() -> bool:
    """The layers' operations are being recorded, so they cannot look at values."""
    return torch.compiler.is_exporting() or torch._C._len_torch_dispatch_stack() > 0


def filler_or(param: Any, value: float) -> pb.FillerParameter:
    """The `filler` of `param`, or a constant one."""
    return param.filler if param.HasField("filler") else pb.FillerParameter(value=value)


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `tensor`. Caffe often clamps a result but not its gradient."""
    return value.detach() + (tensor - tensor.detach()) if tensor.requires_grad else value


def as_four_axes(shape: Shape) -> Shape:
    """Caffe's oldest layers see every blob as num x channels x height x width."""
    require(len(shape) <= 4, f"its bottom is {format_shape(shape)}, but it takes 4 axes at most.")
    return (*shape, 1, 1, 1, 1)[:4]


def canonical_axis(axis: int, shape: Shape) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise SparkdlError(f"axis {axis} is out of range for a bottom of {format_shape(shape)}.")
    return axis % len(shape)


def require(condition: object, message: str) -> None:
    if not condition:
        raise SparkdlError(message)


def require_same_shapes(bottoms: Sequence[Shape]) -> None:
    found = " and ".join(map(format_shape, dict.fromkeys(bottoms)))
    require(len(set(bottoms)) == 1, f"its bottoms are {found}, but they must have one shape.")


def require_images(shape: Shape) -> None:
    require(
        len(shape) == 4,
        f"its bottom is {format_shape(shape)}, but it needs batch x channels x height x width.",
    )


def channels_last(images: Tensor) -> Tensor:
    """The same values with channels innermost, the layout in which torch's kernels are fastest."""
    _, channels, height, width = images.shape
    if torch.compiler.is_exporting():
        return images
    if channels > 1:
        return images.contiguous(memory_format=torch.channels_last)
    # With one channel both layouts are the same memory, and only the strides say which is meant.
    return images.reshape(len(images), height, width, 1).permute(0, 3, 1, 2)


def sliding_windows(x: Tensor, axis: int, taps: int, stride: int, dilation: int = 1) -> Tensor:
    """`axis` becomes the windows' positions, and a new last axis holds the values of each.

    Tensor.unfold does the same, but its compiled backward pass can write outside its buffer.
    """
    last_start = x.shape[axis] - dilation * (taps - 1) - 1
    columns = []
    for tap in range(taps):
        reached = x.narrow(axis, tap * dilation, last_start + 1)
        columns.append(reached.movedim(axis, 0)[::stride].movedim(0, axis))
    return torch.stack(columns, -1)


def _check_count(kind: str, noun: str, found: int, allowed: tuple[int, int]) -> None:
    least, most = allowed
    takes = f"{least}" if least == most else f"{least} or more" if most == MANY else None
    require(
        least <= found <= most,
        f"it has {format_count(found, noun)}, but {kind} takes {takes or f'{least} to {most}'}.",
    )
