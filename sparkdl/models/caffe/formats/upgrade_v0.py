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
_OF_THE_LAYER = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")
_OF_THE_TRANSFORM = ("scale", "meanfile", "cropsize", "mirror")


def upgrade_v0(net: pb.NetParameter) -> None:
    if not any(entry.HasField("layer") for entry in net.layers):
        return
    _fold_padding(net)
    for entry in net.layers:
        if entry.HasField("layer"):
            _spread_options(entry.layer, entry)
            entry.ClearField("layer")


def _fold_padding(net: pb.NetParameter) -> None:
    """V0 pads in a layer of its own, which becomes the `pad` of the layer that reads it."""
    padders: dict[str, pb.V1LayerParameter] = {}
    for entry in net.layers:
        for index, bottom in enumerate(entry.bottom):
            if padder := padders.get(bottom):
                if entry.layer.type not in ("conv", "pool") or len(padder.bottom) != 1:
                    raise SparkdlError(
                        f'the padding layer "{padder.layer.name}" must have one bottom, and feed '
                        "only conv and pool layers."
                    )
                entry.layer.pad = padder.layer.pad
                entry.bottom[index] = padder.bottom[0]
        for top in entry.top:
            padders.pop(top, None)
            if entry.layer.type == "padding":
                padders[top] = entry
    for index in reversed(range(len(net.layers))):
        if net.layers[index].layer.type == "padding":
            del net.layers[index]


def _spread_options(old: pb.V0LayerParameter, new: pb.V1LayerParameter) -> None:
    if old.type not in _TYPES:
        raise SparkdlError(
            f'layer "{old.name}" has the unknown type "{old.type}".'
            + suggest_or_list(old.type, _TYPES)
        )
    v1_type, holder = _TYPES[old.type]
    new.type = pb.V1LayerParameter.LayerType.Value(v1_type)
    for field, value in old.ListFields():
        name = _RENAMED.get(field.name, field.name)
        target: Any = getattr(new, holder) if holder else None
        if field.name in _OF_THE_LAYER:
            target = new
        elif field.name in _OF_THE_TRANSFORM:
            target = new.transform_param
        if field.name == "type" or (target is None and value == field.default_value):
            continue
        if target is None or name not in target.DESCRIPTOR.fields_by_name:
            warn_once(
                f'layer "{old.name}": a "{old.type}" layer does not read {field.name}, here as '
                "in Caffe."
            )
            continue
        slot = getattr(target, name)
        if hasattr(slot, "extend"):
            slot.extend([value] if isinstance(value, int) else value)
        elif hasattr(slot, "CopyFrom"):
            slot.CopyFrom(value)
        else:
            setattr(target, name, value)
