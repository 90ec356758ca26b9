"""Caffe's fillers. They draw from torch's global generator, like any module's initialization."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparkdl.errors import SparkdlError, format_shape, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb


def check_filler(filler: pb.FillerParameter) -> None:
    if filler.type not in _FILLERS:
        hint = suggest_or_list(filler.type, _FILLERS)
        raise SparkdlError(f'the filler type "{filler.type}" is unknown.{hint}')
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise SparkdlError("sparse must be 0 or more, and only a gaussian filler takes it.")
    if filler.type == "uniform" and not filler.min <= filler.max:
        raise SparkdlError(f"the filler's min, {filler.min:g}, is above its max, {filler.max:g}.")
    if filler.type == "gaussian" and not filler.std > 0:
        raise SparkdlError(f"the filler's std must be above 0, not {filler.std:g}.")


@torch.no_grad()
def fill(blob: Tensor, filler: pb.FillerParameter) -> Tensor:
    check_filler(filler)
    if blob.numel():
        _FILLERS[filler.type](blob, filler)
    return blob


def _gaussian(blob: Tensor, filler: pb.FillerParameter) -> None:
    blob.normal_(filler.mean, filler.std)
    if filler.sparse >= 0:
        # `sparse` is the mean number of weights that are not zero, for each input.
        blob.mul_(torch.rand_like(blob) < filler.sparse / _size(blob, 0))


def _positive_unitball(blob: Tensor, filler: pb.FillerParameter) -> None:
    rows = blob.uniform_().view(_size(blob, 0), -1)
    rows.div_(rows.sum(1, keepdim=True))


def _xavier(blob: Tensor, filler: pb.FillerParameter) -> None:
    bound = math.sqrt(3 / _fan(blob, filler))
    blob.uniform_(-bound, bound)


def _bilinear(blob: Tensor, filler: pb.FillerParameter) -> None:
    """Fills each kernel so that a deconvolution upsamples by bilinear interpolation."""
    if blob.dim() != 4 or blob.shape[2] != blob.shape[3]:
        raise SparkdlError(
            f"the bilinear filler needs square 2-D kernels, not {format_shape(blob.shape)}."
        )
    factor = math.ceil(blob.shape[3] / 2)
    centre = (2 * factor - 1 - factor % 2) / (2 * factor)
    ramp = 1 - (torch.arange(blob.shape[3]) / factor - centre).abs()
    blob.copy_(torch.outer(ramp, ramp))


def _size(blob: Tensor, axis: int) -> int:
    return blob.shape[axis] if axis < blob.dim() else 1


def _fan(blob: Tensor, filler: pb.FillerParameter) -> float:
    fan_in = blob.numel() / _size(blob, 0)
    fan_out = blob.numel() / _size(blob, 1)
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


_FILLERS: dict[str, Callable[[Tensor, pb.FillerParameter], object]] = {
    "bilinear": _bilinear,
    "constant": lambda blob, filler: blob.fill_(filler.value),
    "gaussian": _gaussian,
    "msra": lambda blob, filler: blob.normal_(0, math.sqrt(2 / _fan(blob, filler))),
    "positive_unitball": _positive_unitball,
    "uniform": lambda blob, filler: blob.uniform_(filler.min, filler.max),
    "xavier": _xavier,
}
