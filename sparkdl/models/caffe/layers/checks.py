"""Checks of a layer's options and of its bottoms' shapes. Each raises SparkdlError."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape


def as_four_axes(shape: Shape) -> Shape:
    """Pads a shape with ones to num x channels x height x width, as Caffe's oldest layers do."""
    require(len(shape) <= 4, f"its bottom is {format_shape(shape)}, but it takes 4 axes at most.")
    return (*shape, 1, 1, 1, 1)[:4]


def canonical_axis(axis: int, shape: Shape) -> int:
    """Returns `axis` counted from the front. Raises if `shape` has no such axis."""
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


def require_channels(shape: Shape) -> None:
    require(
        len(shape) >= 2, f"its bottom is {format_shape(shape)}, but it needs a batch and channels."
    )


def given_fields(param: Message) -> set[str]:
    """The names of the fields that the prototxt sets in this block."""
    return {field.name for field, _ in param.ListFields()}


def read_pair(param: Message, name: str, stem: str) -> tuple[Any, Any]:
    """Reads a height and a width from the one field `name`, or from STEM_h and STEM_w."""
    height_name = f"{stem}_h"
    width_name = f"{stem}_w"
    given = given_fields(param) & {name, height_name, width_name}
    # Caffe ignores a lone kernel_h or kernel_w beside kernel_size.
    has_ignored_field = name == "kernel_size" and name in given and len(given) == 2
    if given <= {name} or has_ignored_field:
        return getattr(param, name), getattr(param, name)
    require(
        given == {height_name, width_name},
        f"give either {name}, or both {height_name} and {width_name}.",
    )
    return getattr(param, height_name), getattr(param, width_name)
