"""Decides which field of a layer each keyword of `L.Type(...)` sets."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from sparkdl.errors import format_names, suggest
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.forks import lacking_hint, suggest_misspelled
from sparkdl.models.caffe.netspec.errors import UnknownNameError
from sparkdl.models.caffe.netspec.fields import assign_proto

#: Caffe's types that read a block which is named for another type. Only the errors use this.
_BORROWED_BLOCKS = {
    "Deconvolution": "convolution_param",
    "Im2col": "convolution_param",
    "LSTM": "recurrent_param",
    "RNN": "recurrent_param",
    "SoftmaxWithLoss": "softmax_param",
}


@cache
def _blocks() -> dict[str, Any]:
    """Returns each `*_param` field of a layer, by the layer type that its message is named for."""
    return {
        field.message_type.name.removesuffix("Parameter"): field
        for field in pb.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param") and field.message_type is not None
    }


def param_name_dict() -> dict[str, str]:
    """Returns the block of each layer type without `_param`, as in {"ArgMax": "argmax"}."""
    return {kind: block.name.removesuffix("_param") for kind, block in _blocks().items()}


def set_keywords(layer: pb.LayerParameter, type_name: str, keywords: Mapping[str, object]) -> None:
    """Sets each keyword in the block that is named for the type, or else in the layer itself."""
    block = _blocks().get(type_name)
    block_fields = list(block.message_type.fields_by_name) if block else []
    # As in pycaffe, a keyword that ends in "param" always means a field of the layer itself.
    block_keywords = [name for name in block_fields if not name.endswith("param")]
    for keyword, value in keywords.items():
        if block and keyword in block_keywords:
            assign_proto(getattr(layer, block.name), keyword, value)
        elif keyword in layer.DESCRIPTOR.fields_by_name:
            assign_proto(layer, keyword, value)
        else:
            hint = _hint(type_name, keyword, block_keywords)
            raise UnknownNameError(f'there is no keyword "{keyword}".{hint}')


def _hint(type_name: str, keyword: str, block_keywords: list[str]) -> str:
    """Returns the fix for a keyword that is neither in `block_keywords` nor a field of a layer."""
    fields = (f"{type_name}Parameter.{keyword}", f"LayerParameter.{keyword}")
    if hint := lacking_hint(type_name, *fields):
        return hint
    homes = [
        block.name for block in _blocks().values() if keyword in block.message_type.fields_by_name
    ]
    read = _blocks_read_by(type_name)
    for home in homes:
        if home in read:
            return f" Write {home}=dict({keyword}=...)."
    known = [*block_keywords, *pb.LayerParameter.DESCRIPTOR.fields_by_name, "ntop", "in_place"]
    if type_name in _blocks():
        own = f" Its own are: {format_names(block_keywords, 30)}."
        return suggest_misspelled(keyword, known) or own
    if not homes and (near := suggest_misspelled(keyword, known)):
        return near
    near_type = "" if read else suggest(type_name, _blocks())
    example = next(iter(read or homes), "python_param")
    return (
        f" No block is named for the type {type_name}.{near_type} Give a layer of that type its "
        f"options in the block that it reads, as in {example}=dict(...)."
    )


def _blocks_read_by(type_name: str) -> list[str]:
    read = []
    if type_name in _blocks():
        read.append(_blocks()[type_name].name)
    if type_name in _BORROWED_BLOCKS:
        read.append(_BORROWED_BLOCKS[type_name])
    if type_name.endswith("Data"):
        read.append("transform_param")
    if type_name.endswith("Loss"):
        read.append("loss_param")
    return read
