"""Creates layers from their protos. Importing a module of layers registers its types."""

from sparkdl import user_code
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.formats.forks import fork_of, suggest_misspelled
from sparkdl.models.caffe.layers import (  # noqa: F401
    activations,
    arithmetic,
    bn,
    convolution,
    dense,
    detection_output,
    distances,
    inputs,
    losses,
    normalization,
    outputs,
    pooling,
    prior_box,
    python,
    recurrent,
    regions,
    resizing,
    scores,
    selections,
    shapes,
    torch_layer,
)
from sparkdl.models.caffe.layers.base import FORK_TYPES, LAYER_TYPES, OPTIONS_READ, Layer
from sparkdl.models.caffe.layers.modules import Registered


def create_layer(placed: PlacedLayer) -> Layer:
    """Creates a layer of a type that the user has registered, or else of a built-in type."""
    proto = placed.proto
    if proto.type in user_code.REGISTERED:
        return Registered(proto, placed.files)
    if proto.type not in LAYER_TYPES:
        raise _unknown_type(proto.type)
    if proto.type in FORK_TYPES and proto.HasField("python_param"):
        raise SparkdlError(
            f'its python_param is for a "{proto.type}" of your own, which is not registered. Call '
            "sparkdl.register_layer first, or remove python_param to use the built-in layer."
        )
    return LAYER_TYPES[proto.type](proto, placed.files)


def _unknown_type(kind: str) -> SparkdlError:
    fix = "with sparkdl.register_layer or as a Python layer."
    if fork := fork_of(kind):
        return SparkdlError(
            f'the layer type "{kind}" comes from {fork}, and sparkdl lacks it. Remove the layer, '
            f"or supply it {fix}"
        )
    hint = suggest_misspelled(kind, [*LAYER_TYPES, *user_code.REGISTERED])
    return SparkdlError(
        f'the layer type "{kind}" is unknown.{hint} If it comes from a fork of Caffe, supply it '
        + fix
    )


def unread_options(placed: PlacedLayer) -> list[str]:
    """Lists the layer's blocks that are meant for another type. Caffe ignores them silently."""
    kind = placed.proto.type
    if kind in user_code.REGISTERED:
        own = ["python_param"]
    elif kind in LAYER_TYPES:
        own = OPTIONS_READ[kind]
    else:
        return []
    given = [field.name for field, _ in placed.proto.ListFields()]
    return [name for name in given if name.endswith("_param") and name not in own]
