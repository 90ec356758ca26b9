"""The geometry of a convolution's kernel: its size, stride, pad and dilation on each axis."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.checks import require

NEEDS_STRIDE = "stride must be 1 or more. With stride_h or stride_w, give both."


@dataclass(frozen=True)
class Window:
    """A kernel's geometry, with one value for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @classmethod
    def read(cls, param: pb.ConvolutionParameter, axes: int) -> "Window":
        window = cls(
            kernel=_per_axis(param, "kernel_size", axes, default=0, stem="kernel"),
            stride=_per_axis(param, "stride", axes, default=1, stem="stride"),
            pad=_per_axis(param, "pad", axes, default=0, stem="pad"),
            dilation=_per_axis(param, "dilation", axes, default=1),
        )
        require(all(window.kernel), "it needs kernel_size, or kernel_h and kernel_w, of 1 or more.")
        return window

    @property
    def extent(self) -> Shape:
        """How much of the input the dilated kernel covers along each axis."""
        pairs = zip(self.kernel, self.dilation, strict=True)
        return tuple(dilation * (size - 1) + 1 for size, dilation in pairs)

    def output_sizes(self, sizes: Shape) -> Shape:
        """How many times the kernel fits along each axis of an input of these sizes."""
        require(all(self.stride), NEEDS_STRIDE)
        pairs = list(zip(self._room(sizes), self.stride, strict=True))
        require(
            all(room > -stride for room, stride in pairs),
            f"its kernel covers {format_shape(self.extent)}, but its input is only "
            f"{format_shape(sizes)}. Use larger images, a smaller kernel, or more pad.",
        )
        return tuple(max(0, room) // stride + 1 for room, stride in pairs)

    def extended(self, x: Tensor) -> Tensor:
        """Adds zeros to the end of each axis of `x` that is shorter than the kernel.

        Caffe rounds the output's size towards zero, so it allows a kernel to overhang the padded
        input by less than a stride.
        """
        rooms = self._room(x.shape[x.dim() - len(self.kernel) :])
        if min(rooms, default=0) >= 0:
            return x
        edges = []
        for room in reversed(rooms):
            edges += [0, max(0, -room)]
        return F.pad(x, edges)

    def _room(self, sizes: Shape) -> list[int]:
        """How much longer than the kernel the padded input is along each axis."""
        parts = zip(sizes, self.pad, self.extent, strict=True)
        return [size + 2 * pad - extent for size, pad, extent in parts]

    def transposed_sizes(self, input_sizes: Shape) -> Shape:
        """The sizes of a deconvolution's output, which is the inverse of `output_sizes`."""
        parts = zip(input_sizes, self.stride, self.extent, self.pad, strict=True)
        sizes = tuple(stride * (size - 1) + extent - 2 * pad for size, stride, extent, pad in parts)
        require(
            min(sizes, default=1) > 0,
            f"its pad of {format_shape(self.pad)} leaves nothing of its output. Lower it.",
        )
        return sizes

    def without_first_axis(self) -> "Window":
        return Window(self.kernel[1:], self.stride[1:], self.pad[1:], self.dilation[1:])


def _per_axis(
    param: pb.ConvolutionParameter, name: str, axes: int, default: int, stem: str | None = None
) -> Shape:
    """Reads one value for each spatial axis, from the field `name` or from STEM_h and STEM_w."""
    values = tuple(getattr(param, name))
    pair = (f"{stem}_h", f"{stem}_w")
    if stem and any(field.name in pair for field, _ in param.ListFields()):
        require(not values, f"it sets both {name} and {' or '.join(pair)}. Keep one form.")
        require(axes == 2, f"{' and '.join(pair)} need 2 spatial axes, not {axes}. Use {name}.")
        return tuple(getattr(param, each) for each in pair)
    require(
        len(values) in (0, 1, axes),
        f"it has {len(values)} {name} for {axes} spatial axes. Give one, or one for each.",
    )
    if len(values) == axes:
        return values
    value = values[0] if values else default
    return (value,) * axes
