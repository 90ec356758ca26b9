"""Works out where one top's pixels lie in another's, as `caffe.coord_map` does for FCN's crops."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.netspec.errors import (
    AxisMismatchException,
    CropError,
    NoCommonBlobError,
    UndefinedMapException,
    WrongTypeError,
    describe,
)
from sparkdl.models.caffe.netspec.graph import Function, Top
from sparkdl.models.caffe.netspec.keywords import set_keywords

#: The types that leave each pixel in its place. It is a list so that a script can add its own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid", "TanH"),
    *("BatchNorm", "Bias", "Dropout", "Eltwise", "LRN", "MVN", "Scale", "Split", "Threshold"),
]
#: Strides such as 3 make scales that floats do not hold exactly.
_TOLERANCE = 1e-9


class CoordinateMap(NamedTuple):
    """Takes the position `x` to `scale * x + shift`, on the axes that follow `axis`.

    `scale` and `shift` have one value for all those axes, or one for each. `axis` is None for a
    map that fits any.
    """

    axis: int | None
    scale: Array
    shift: Array


_IDENTITY = CoordinateMap(None, np.ones(1), np.zeros(1))


def crop(top_from: Top, top_to: Top) -> Top:
    """Returns the top of a Crop layer that cuts `top_from` to the size and place of `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = np.round(-shift)
    place = _describe_pair(top_from, top_to)
    if np.abs(scale - 1).max() > _TOLERANCE:
        raise CropError(
            f"{place}: the second has {scale.tolist()} times the resolution of the first, and a "
            "crop needs the same. Change a stride."
        )
    if shift.max() > _TOLERANCE:
        raise CropError(
            f"{place}: the offset would be negative, {(-shift).tolist()}. Add padding before the "
            "first, or swap the two."
        )
    if np.abs(offsets + shift).max() > _TOLERANCE:
        raise CropError(
            f"{place}: the offset would be {(-shift).tolist()}, which is between pixels. "
            "Change a kernel's size by one."
        )
    options = {"axis": 2 if axis is None else axis + 1, "offset": offsets.astype(int).tolist()}
    return Function("Crop", (top_from, top_to), {"crop_param": options}).tops[0]


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordinateMap:
    """Returns the map from positions in `top_from` to those in `top_to`."""
    for top in (top_from, top_to):
        if not isinstance(top, Top):
            raise WrongTypeError(f"a crop aligns two tops, but it was given {describe(top)}.")
    maps_to_first = dict(_ancestors(top_from))
    for ancestor, map_to_second in _ancestors(top_to):
        if ancestor in maps_to_first:
            return compose(map_to_second, inverse(maps_to_first[ancestor]))
    raise NoCommonBlobError(
        f"{_describe_pair(top_from, top_to)}: they do not come from one blob through convolutions, "
        "poolings, crops and PASS_THROUGH_LAYERS alone. Write L.Crop with your own offset."
    )


def coord_map(fn: Function) -> CoordinateMap:
    """Returns the map from positions in a layer's bottom to those in its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    layer = pb.LayerParameter()
    with located(fn.title()):
        if fn.type_name in ("Convolution", "Deconvolution", "Im2col", "Pooling", "Crop"):
            set_keywords(layer, fn.type_name, fn.params)
        if fn.type_name in ("Convolution", "Im2col"):
            return _convolution_map(layer.convolution_param)
        if fn.type_name == "Deconvolution":
            return inverse(_convolution_map(layer.convolution_param))
        if fn.type_name == "Pooling" and not layer.pooling_param.global_pooling:
            return _window_map(layer.pooling_param, axis=1, dilation=[1])
        if fn.type_name == "Crop":
            offsets = np.array(layer.crop_param.offset or [0], float)
            return CoordinateMap(layer.crop_param.axis - 1, np.ones(1), -offsets)
        raise UndefinedMapException("the positions in its top do not follow those in its bottom.")


def compose(base_map: CoordinateMap, next_map: CoordinateMap) -> CoordinateMap:
    """Returns the map that applies `next_map` first, and then `base_map`."""
    outer = CoordinateMap(*base_map)
    inner = CoordinateMap(*next_map)
    axes = {outer.axis, inner.axis} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(
            f"one layer's channels are its axis {outer.axis}, and another's are its axis "
            f"{inner.axis}. Give them the same axis, or write L.Crop with your own offset."
        )
    return CoordinateMap(
        axis=axes.pop() if axes else None,
        scale=outer.scale * inner.scale,
        shift=outer.scale * inner.shift + outer.shift,
    )


def inverse(coord_map: CoordinateMap) -> CoordinateMap:
    """Returns the map that undoes this one."""
    axis, scale, shift = coord_map
    return CoordinateMap(axis, 1 / scale, -shift / scale)


def _ancestors(start: Top) -> Iterator[tuple[Top, CoordinateMap]]:
    """Yields `start` and the tops that it comes from, nearest first, with their maps to `start`."""
    maps = {start: _IDENTITY}
    waiting = deque([start])
    while waiting:
        top = waiting.popleft()
        yield top, maps[top]
        # A Crop layer takes only the size from its second bottom.
        bottoms = top.fn.inputs[:1] if top.fn.type_name == "Crop" else top.fn.inputs
        try:
            through_layer = coord_map(top.fn)
        except UndefinedMapException:
            continue
        for bottom in bottoms:
            if bottom not in maps:
                maps[bottom] = compose(maps[top], through_layer)
                waiting.append(bottom)


def _convolution_map(options: pb.ConvolutionParameter) -> CoordinateMap:
    return _window_map(options, options.axis, options.dilation or [1])


def _window_map(options: Any, axis: int, dilation: Sequence[int]) -> CoordinateMap:
    """Returns the map that takes the centre of each window to the position of its output."""
    kernel = _sizes(options, "kernel_size", "kernel", default=0)
    stride = _sizes(options, "stride", "stride", default=1)
    pad = _sizes(options, "pad", "pad", default=0)
    if not (kernel.all() and stride.all()):
        raise CropError("a crop needs its kernel_size and its stride. Make both 1 or more.")
    first_centre = (kernel - 1) * np.array(dilation) / 2 - pad
    return CoordinateMap(axis, 1 / stride, -first_centre / stride)


def _sizes(options: Any, field: str, prefix: str, default: int) -> Array:
    """Reads sizes that are given either in `field`, or as `prefix`_h and `prefix`_w."""
    pair = (f"{prefix}_h", f"{prefix}_w")
    if any(map(options.HasField, pair)):
        return np.array([getattr(options, name) for name in pair], float)
    sizes = np.array(getattr(options, field), float, ndmin=1)
    return sizes if sizes.size else np.array([default], float)


def _describe_pair(top_from: Top, top_to: Top) -> str:
    return f"cannot align {top_from.fn.title()} with {top_to.fn.title()}"
