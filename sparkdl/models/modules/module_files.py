"""The user's module as files: a pickle of its architecture, and its weights as safetensors."""

from typing import Any

import torch
from torch import Tensor, nn

from sparkdl import pickling, user_code
from sparkdl.engine.checkpoint.weights import map_weights, serialize_weights
from sparkdl.errors import SparkdlError, first_line
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.net.pickling import load_architecture
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import WEIGHTS, SavedStage

ARCHITECTURE = "module.pkl"


def module_files(module: nn.Module) -> dict[str, Contents]:
    architecture = pickling.deep_copy(module, "the model", shares_weights=True)
    for tensor in _dense_state(architecture):
        # One zero stands for all the values, so that the pickle keeps only the shape.
        tensor.data = tensor.new_zeros(()).expand(tensor.shape)
    return {
        ARCHITECTURE: pickling.dumps(architecture, "the model"),
        WEIGHTS: serialize_weights(module),
    }


def load_module(saved: SavedStage) -> nn.Module:
    module: nn.Module = pickling.load_pickle(saved, ARCHITECTURE)
    for tensor in _dense_state(module):
        tensor.data = tensor.new_empty(tensor.shape)
    map_weights(module, saved.read_large(WEIGHTS))
    return module


def load_layer_module(net: ModelBundle) -> Any:
    """The pickled module of a net's second layer, which is how version 1 saved one."""
    layer = net.net.proto.layer[1]
    with user_code.running("loading the saved module"):
        module = load_architecture(net.net.files.contents[layer.torch_param.pickle])
    # A module's extra state is in the pickle, and not among the weights.
    state = {key: each for key, each in module.state_dict().items() if not isinstance(each, Tensor)}
    for name, array in net.weights.layers.get(layer.name, {}).items():
        state[name] = torch.from_numpy(array)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise SparkdlError(
            f"{net.weights.name} does not fit the saved module: {first_line(error)}"
        ) from None
    return module


def _dense_state(module: nn.Module) -> list[Tensor]:
    return [
        each
        for each in module.state_dict(keep_vars=True).values()
        if isinstance(each, Tensor) and each.layout == torch.strided
    ]
