"""A backbone as a Caffe net, which stages of version 1 hold and `sparkdl export` writes out.

In that form a module is a Torch layer called "model", whose top is "output".
"""

import json

import torch
from torch import Tensor

from sparkdl.engine.checkpoint.weights import parse_state_dict, serialize_state_dict
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles
from sparkdl.models.caffe.formats.models import Blobs, Weights
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.net.pickling import dump_architecture
from sparkdl.models.modules.module_files import load_layer_module
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.caffe_backbone import CaffeBackbone
from sparkdl.models.vision.data_layer import read_data_layer, write_data_layer
from sparkdl.models.vision.hub_backbone import TOKENS, HubBackbone
from sparkdl.models.vision.own_backbone import OwnBackbone

_LAYER = "model"
_OUTPUT = "output"
_PICKLE = "module.pkl"
_FACTORIES = {
    "transformers": "sparkdl.hubs:transformers_model",
    "timm": "sparkdl.hubs:timm_model",
}


def to_net(backbone: Backbone) -> ModelBundle:
    """Its data layer has the right shape, but knows neither a transform nor `rounds_crop`."""
    if isinstance(backbone, CaffeBackbone):
        return ModelBundle(backbone.definition, backbone.weights, backbone.output)
    data_layer, files = write_data_layer(backbone.preprocessing, "data")
    proto = pb.NetParameter(layer=[data_layer])
    layer = proto.layer.add(name=_LAYER, type="Torch", bottom=["data"], top=[_OUTPUT])
    if isinstance(backbone, HubBackbone):
        state = parse_state_dict(backbone.weights)
        layer.torch_param.factory = _FACTORIES[backbone.library]
        layer.torch_param.args = json.dumps(backbone.arguments)
        if backbone.output:
            layer.torch_param.output.append(backbone.output)
        if backbone.output == TOKENS:
            layer.top[0] = "tokens"
            first = proto.layer.add(name="first", type="Slice", bottom=["tokens"])
            first.top.extend([_OUTPUT, "rest"])
            first.slice_param.slice_point.append(1)
    else:
        assert isinstance(backbone, OwnBackbone)
        state = backbone.module.state_dict()
        layer.torch_param.pickle = _PICKLE
        files[_PICKLE] = dump_architecture(backbone.module)
    blobs: Blobs = {name: each.numpy() for name, each in state.items() if isinstance(each, Tensor)}
    weights = Weights("the model", {_LAYER: blobs} if blobs else {})
    return ModelBundle(NetDefinition(proto, files=NetFiles(None, files)), weights, _OUTPUT)


def caffe_backbone(net: ModelBundle) -> CaffeBackbone:
    preprocessing = read_data_layer(net.net.proto.layer[0], net.net.files.contents)
    return CaffeBackbone(
        preprocessing=preprocessing, definition=net.net, weights=net.weights, output=net.output
    )


def from_net(net: ModelBundle) -> Backbone:
    """A net that only wraps a module gives that module back."""
    whole = caffe_backbone(net)
    _, *layers = net.net.proto.layer
    kinds = [(layer.name, layer.type) for layer in layers]
    wrappers = ([(_LAYER, "Torch")], [(_LAYER, "Torch"), ("first", "Slice")])
    if kinds not in wrappers or net.output != _OUTPUT:
        return whole
    options = layers[0].torch_param
    arrays = net.weights.layers.get(_LAYER, {})
    state = {str(name): torch.from_numpy(array) for name, array in arrays.items()}
    for library, factory in _FACTORIES.items():
        if options.factory == factory:
            return HubBackbone(
                preprocessing=whole.preprocessing,
                library=library,
                arguments=json.loads(options.args),
                output=options.output[0] if options.output else None,
                weights=serialize_state_dict(state),
            )
    if not options.pickle or options.output or len(layers) > 1:
        return whole
    return OwnBackbone(preprocessing=whole.preprocessing, module=load_layer_module(net).eval())
