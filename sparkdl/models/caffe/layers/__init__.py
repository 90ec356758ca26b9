"""Every layer type, by family. Importing a family registers its layers."""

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
    kind = placed.proto.type
    if kind not in LAYER_TYPES and kind not in user_code.REGISTERED:
        raise SparkdlError(
            f'the layer type "{kind}" is unknown.'
            f"{suggest(kind, [*LAYER_TYPES, *user_code.REGISTERED])} If it comes from a fork of "
            "Caffe, supply it with sparkdl.register_layer or as a Python layer."
        )
    return LAYER_TYPES.get(kind, Registered)(placed.proto, placed.files)


def unread_options(placed: PlacedLayer) -> list[str]:
    """Its blocks that are meant for another type of layer. Caffe passes over them in silence."""
    if placed.proto.type not in LAYER_TYPES and placed.proto.type not in user_code.REGISTERED:
        return []
    own = OPTIONS_READ.get(placed.proto.type, ["python_param"])
    given = [field.name for field, _ in placed.proto.ListFields()]
    return [name for name in given if name.endswith("_param") and name not in own]
