"""One call of conv2d with the steps that follow it, and the quick way to compute them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.nn import functional as F


class Geometry(NamedTuple):
    """The fields are in the order of oneDNN's operators."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def output_shape(self, images: torch.Size, weight: torch.Size) -> tuple[int, ...]:
        sizes = []
        for axis in (0, 1):
            span = self.dilation[axis] * (weight[2 + axis] - 1) + 1
            room = images[2 + axis] + 2 * self.padding[axis] - span
            sizes.append(room // self.stride[axis] + 1)
        return (images[0], weight[0], *sizes)


class Norm(NamedTuple):
    """A batch normalization with stored statistics."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution:
    """It stands for relu(norm(conv2d(images)) + residual), whose last three steps are optional."""

    images: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    #: The shape of the output.
    shape: tuple[int, ...]
    #: What it computes in, which autocast may have chosen.
    dtype: torch.dtype
    norm: Norm | None = None
    residual: Tensor | None = None
    rectifies: bool = False

    @property
    def weights(self) -> list[Tensor]:
        parts = (self.weight, self.bias, *(self.norm or ()))
        return [each for each in parts if isinstance(each, Tensor)]


class _Prepared(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    #: What it was made from. Holding those keeps their addresses from being used again.
    sources: list[Tensor]
    signature: object


class Convolver:
    """Computes a model's convolutions channels-last, and keeps their weights folded and packed."""

    def __init__(self, most_kept_bytes: int) -> None:
        self._room = most_kept_bytes
        self._kept: dict[tuple[int, ...], _Prepared] = {}

    def compute(self, convolution: Convolution) -> Tensor:
        with torch.no_grad(), torch._C._DisableAutocast():
            images = convolution.images.to(convolution.dtype)
            images = images.contiguous(memory_format=torch.channels_last)
            if prepared := self._prepared(convolution):
                output = _convolve(images, prepared.weight, prepared.bias, convolution.geometry)
            else:
                output = _convolve_unprepared(images, convolution)
            if convolution.residual is not None:
                output.add_(convolution.residual)
            # oneDNN could do this as it convolves, but it would turn NaN into zero.
            return output.relu_() if convolution.rectifies else output

    def _prepared(self, convolution: Convolution) -> _Prepared | None:
        # Any other weight, such as a parametrized one, may be computed anew for each call.
        if not isinstance(convolution.weight, nn.Parameter):
            return None
        sources = convolution.weights
        norm = convolution.norm
        key = (id(convolution.weight), id(norm.mean if norm else None))
        states = [(each.data_ptr(), each._version) for each in sources]
        signature = (states, norm and norm.eps, convolution.geometry, convolution.dtype)
        if key not in self._kept:
            size = convolution.weight.numel() * convolution.dtype.itemsize
            if size > self._room:
                return None
            self._room -= size
        elif self._kept[key].signature == signature:
            return self._kept[key]
        weight, bias = _folded(convolution)
        held = [each.detach() for each in sources]
        self._kept[key] = _Prepared(_packed(weight, convolution), bias, held, signature)
        return self._kept[key]


def _convolve(images: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if not weight.is_mkldnn:
        return F.conv2d(images, weight, bias, **geometry._asdict())
    # torch.compile uses this operator for the same purpose. Its last arguments ask for no ReLU.
    output: Tensor = torch.ops.mkldnn._convolution_pointwise(
        images, weight, bias, *geometry, "none", [], ""
    )
    return output


def _convolve_unprepared(images: Tensor, convolution: Convolution) -> Tensor:
    """The norm goes into the weights or onto the output, whichever has fewer values."""
    norm = convolution.norm
    if norm is None or convolution.weight.numel() < torch.Size(convolution.shape).numel():
        return _convolve(images, *_folded(convolution), convolution.geometry)
    weight = convolution.weight.to(images.dtype)
    bias = None if convolution.bias is None else convolution.bias.to(images.dtype)
    output = _convolve(images, weight, bias, convolution.geometry)
    return F.batch_norm(output, norm.mean, norm.variance, norm.scale, norm.shift, eps=norm.eps)


def _folded(convolution: Convolution) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that do the norm's work too. They are rounded only at the end."""
    weight = convolution.weight
    bias = convolution.bias
    if norm := convolution.norm:
        factor = torch.rsqrt(norm.variance + norm.eps)
        if norm.scale is not None:
            factor = factor * norm.scale
        weight = weight * factor.view(-1, 1, 1, 1)
        bias = factor * (-norm.mean if bias is None else bias - norm.mean)
        if norm.shift is not None:
            bias = bias + norm.shift
    return weight.to(convolution.dtype), None if bias is None else bias.to(convolution.dtype)


def _packed(weight: Tensor, convolution: Convolution) -> Tensor:
    """The weight in the layout that its device computes in."""
    if not _has_onednn_for(weight):
        return weight.contiguous(memory_format=torch.channels_last)
    packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(
        weight.detach().contiguous(), *convolution.geometry, convolution.images.shape
    )
    return packed


def _has_onednn_for(weight: Tensor) -> bool:
    if not (weight.is_cpu and mkldnn.is_available() and mkldnn.enabled):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
