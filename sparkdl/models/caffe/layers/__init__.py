"""Creates layers from their protos. Importing a module of layers registers its types."""

from sparkdl import user_code
from sparkdl.errors import SparkdlError, suggest
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.layers import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    dense,
    distances,
    inputs,
    losses,
    normalization,
    outputs,
    pooling,
    python,
    recurrent,
    scores,
    selections,
    shapes,
    torch_layer,
)
from sparkdl.models.caffe.layers.base import LAYER_TYPES, OPTIONS_READ, Layer
from sparkdl.models.caffe.layers.modules import Registered


def create_layer(placed: PlacedLayer) -> Layer:
    """Creates a layer of a built-in type, or of one that the user has registered."""
    kind = placed.proto.type
    if kind not in LAYER_TYPES and kind not in user_code.REGISTERED:
        hint = suggest(kind, [*LAYER_TYPES, *user_code.REGISTERED])
        raise SparkdlError(
            f'the layer type "{kind}" is unknown.{hint} If it comes from a fork of Caffe, supply '
            "it with sparkdl.register_layer or as a Python layer."
        )
    layer_class = LAYER_TYPES.get(kind, Registered)
    return layer_class(placed.proto, placed.files)


def unread_options(placed: PlacedLayer) -> list[str]:
    """Lists the layer's blocks that are meant for another type. Caffe ignores them silently."""
    if placed.proto.type not in LAYER_TYPES and placed.proto.type not in user_code.REGISTERED:
        return []
    own = OPTIONS_READ.get(placed.proto.type, ["python_param"])
    given = [field.name for field, _ in placed.proto.ListFields()]
    return [name for name in given if name.endswith("_param") and name not in own]
