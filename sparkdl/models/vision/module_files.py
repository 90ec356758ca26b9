"""The user's module as files: a pickle of its architecture, and its weights as safetensors."""

import torch
from torch import Tensor, nn

from sparkdl import pickling
from sparkdl.engine.checkpoint.weights import load_weights, serialize_weights
from sparkdl.storage.stages import WEIGHTS, SavedStage

ARCHITECTURE = "module.pkl"


def module_files(module: nn.Module) -> dict[str, bytes]:
    architecture = pickling.deep_copy(module, "the model")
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
        tensor.data = tensor.new_zeros(tensor.shape)
    load_weights(module, saved.read(WEIGHTS))
    return module


def _dense_state(module: nn.Module) -> list[Tensor]:
    return [
        each
        for each in module.state_dict(keep_vars=True).values()
        if isinstance(each, Tensor) and each.layout == torch.strided
    ]
