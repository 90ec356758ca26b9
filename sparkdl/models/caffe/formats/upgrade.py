"""Brings old nets and solvers to today's form, as Caffe does when it reads them."""

from typing import Any

from google.protobuf.message import Message

from sparkdl.errors import SparkdlError, format_names
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.upgrade_v0 import upgrade_v0

_IRREGULAR_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
#: V1 kept these fields of transform_param in each data layer's own block.
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_TRANSFORM_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}


def upgrade_net(net: pb.NetParameter) -> None:
    """Upgrade in place. A net that is already current is left as it is."""
    upgrade_layers(net)
    _move_inputs(net)


def upgrade_layers(net: pb.NetParameter) -> None:
    """Turn `layers`, of either old format, into `layer`."""
    if not net.layers:
        return
    if net.layer:
        raise SparkdlError(
            'the net has both "layer" and old-style "layers" blocks. Write them all as "layer".'
        )
    upgrade_v0(net)
    for old in net.layers:
        layer = net.layer.add()
        _upgrade_v1_layer(old, layer)
        _move_transform(layer)
    del net.layers[:]


def upgrade_solver(solver: pb.SolverParameter) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise SparkdlError('the solver sets both "solver_type" and "type". Keep only "type".')
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
    for field in ("net_param", "train_net_param"):
        if solver.HasField(field):
            upgrade_net(getattr(solver, field))
    for net in solver.test_net_param:
        upgrade_net(net)


def outdated_fields(layer: pb.LayerParameter) -> list[tuple[str, str]]:
    """Lists the transform's fields that are set in a data layer's own block, as (block, name).

    Caffe reads them there only in old-style `layers`.
    """
    block = _TRANSFORM_BLOCKS.get(layer.type)
    if block is None:
        return []
    return [(block, name) for name in _TRANSFORM_FIELDS if getattr(layer, block).HasField(name)]


def _upgrade_v1_layer(old: pb.V1LayerParameter, new: pb.LayerParameter) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            name = pb.V1LayerParameter.LayerType.Name(value)
            new.type = _IRREGULAR_V1_TYPES.get(name, name.title().replace("_", ""))
        elif field.name in _V1_PARAM_FIELDS:
            for index, item in enumerate(value):
                if index == len(new.param):
                    new.param.add()
                setattr(new.param[index], _V1_PARAM_FIELDS[field.name], item)
        elif isinstance(value, Message):
            getattr(new, field.name).CopyFrom(value)
        elif isinstance(value, str):
            setattr(new, field.name, value)
        else:
            getattr(new, field.name).extend(value)


def _move_transform(layer: pb.LayerParameter) -> None:
    for block, name in outdated_fields(layer):
        old: Any = getattr(layer, block)
        setattr(layer.transform_param, name, getattr(old, name))
        old.ClearField(name)


def _move_inputs(net: pb.NetParameter) -> None:
    """Turn `input`, `input_shape` and `input_dim` into an Input layer."""
    shapes = _input_shapes(net)
    names = list(net.input) if shapes else _needed_inputs(net)
    if names:
        layer = pb.LayerParameter(name="input", type="Input", top=names)
        for shape in shapes:
            layer.input_param.shape.add(dim=shape)
        net.layer.insert(0, layer)
    del net.input[:]
    del net.input_shape[:]
    del net.input_dim[:]


def _input_shapes(net: pb.NetParameter) -> list[list[int]]:
    """Returns one shape for each input, or an empty list if the net gives no shapes."""
    shapes = [list(shape.dim) for shape in net.input_shape]
    dims = net.input_dim
    if not (shapes or dims):
        return []
    shapes += [dims[start : start + 4] for start in range(0, len(dims) - 3, 4)]
    found = (
        f'the net has {len(net.input)} "input", {len(net.input_shape)} "input_shape" and '
        f'{len(dims)} "input_dim".'
    )
    fix = "Give each input one input_shape or four input_dim."
    if len(shapes) < len(net.input):
        raise SparkdlError(f"{found} {fix}")
    if len(shapes) > len(net.input) or len(dims) % 4:
        warn_once(f"{found} The extra ones have no effect, here as in Caffe. {fix}")
    return shapes[: len(net.input)]


def _needed_inputs(net: pb.NetParameter) -> list[str]:
    """Returns the inputs that some layer reads, for a net that gives no shapes.

    Caffe drops all such inputs. These stay, because `inputShapes` can still give their shapes.
    """
    produced: set[str] = set()
    needed: set[str] = set()
    for layer in net.layer:
        needed.update(name for name in layer.bottom if name not in produced)
        produced.update(layer.top)
    dropped = [name for name in net.input if name not in needed]
    if dropped:
        warn_once(
            f'"input" has no effect without a shape, here as in Caffe: {format_names(dropped)}. '
            "Remove it."
        )
    return [name for name in net.input if name in needed]
