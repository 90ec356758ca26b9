"""Turns Caffe's oldest layer format (V0, one message for all options) into V1."""

from typing import Any

from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb

#: For each V0 type: its V1 type, and the V1 field that takes its options.
_TYPES = {
    "accuracy": ("ACCURACY", ""),
    "bnll": ("BNLL", ""),
    "concat": ("CONCAT", "concat_param"),
    "conv": ("CONVOLUTION", "convolution_param"),
    "data": ("DATA", "data_param"),
    "dropout": ("DROPOUT", "dropout_param"),
    "euclidean_loss": ("EUCLIDEAN_LOSS", ""),
    "flatten": ("FLATTEN", ""),
    "hdf5_data": ("HDF5_DATA", "hdf5_data_param"),
    "hdf5_output": ("HDF5_OUTPUT", ""),
    "im2col": ("IM2COL", "convolution_param"),
    "images": ("IMAGE_DATA", "image_data_param"),
    "infogain_loss": ("INFOGAIN_LOSS", "infogain_loss_param"),
    "innerproduct": ("INNER_PRODUCT", "inner_product_param"),
    "lrn": ("LRN", "lrn_param"),
    "multinomial_logistic_loss": ("MULTINOMIAL_LOGISTIC_LOSS", ""),
    "pool": ("POOLING", "pooling_param"),
    "relu": ("RELU", ""),
    "sigmoid": ("SIGMOID", ""),
    "softmax": ("SOFTMAX", ""),
    "softmax_loss": ("SOFTMAX_LOSS", ""),
    "split": ("SPLIT", ""),
    "tanh": ("TANH", ""),
    "window_data": ("WINDOW_DATA", "window_data_param"),
}
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "det_bg_threshold": "bg_threshold",
    "det_context_pad": "context_pad",
    "det_crop_mode": "crop_mode",
    "det_fg_fraction": "fg_fraction",
    "det_fg_threshold": "fg_threshold",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_LAYER_FIELDS = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_TRANSFORM_FIELDS = ("scale", "meanfile", "cropsize", "mirror")


def upgrade_v0(net: pb.NetParameter) -> None:
    if not any(entry.HasField("layer") for entry in net.layers):
        return
    _fold_padding(net)
    for entry in net.layers:
        if entry.HasField("layer"):
            _move_options(entry.layer, entry)
            entry.ClearField("layer")


def _fold_padding(net: pb.NetParameter) -> None:
    """V0 pads in a layer of its own, which becomes the `pad` of the layer that reads it."""
    padding_layers: dict[str, pb.V1LayerParameter] = {}
    for entry in net.layers:
        for index, bottom in enumerate(entry.bottom):
            padding_layer = padding_layers.get(bottom)
            if padding_layer:
                if entry.layer.type not in ("conv", "pool") or len(padding_layer.bottom) != 1:
                    raise SparkdlError(
                        f'the padding layer "{padding_layer.layer.name}" must have one bottom, '
                        "and only conv and pool layers may read its top."
                    )
                entry.layer.pad = padding_layer.layer.pad
                entry.bottom[index] = padding_layer.bottom[0]
        for top in entry.top:
            padding_layers.pop(top, None)
            if entry.layer.type == "padding":
                padding_layers[top] = entry
    for index in reversed(range(len(net.layers))):
        if net.layers[index].layer.type == "padding":
            del net.layers[index]


def _move_options(old: pb.V0LayerParameter, new: pb.V1LayerParameter) -> None:
    """Moves each option of a V0 layer to the place that V1 has for it."""
    if old.type not in _TYPES:
        raise SparkdlError(
            f'layer "{old.name}" has the unknown type "{old.type}".'
            + suggest_or_list(old.type, _TYPES)
        )
    v1_type, block_name = _TYPES[old.type]
    new.type = pb.V1LayerParameter.LayerType.Value(v1_type)
    for field, value in old.ListFields():
        name = _RENAMED.get(field.name, field.name)
        target: Any = getattr(new, block_name) if block_name else None
        if field.name in _LAYER_FIELDS:
            target = new
        elif field.name in _TRANSFORM_FIELDS:
            target = new.transform_param
        if field.name == "type" or (target is None and value == field.default_value):
            continue
        if target is None or name not in target.DESCRIPTOR.fields_by_name:
            warn_once(
                f'layer "{old.name}": a "{old.type}" layer does not read {field.name}, here as '
                "in Caffe."
            )
            continue
        destination = getattr(target, name)
        if hasattr(destination, "extend"):
            destination.extend([value] if isinstance(value, int) else value)
        elif hasattr(destination, "CopyFrom"):
            destination.CopyFrom(value)
        else:
            setattr(target, name, value)
