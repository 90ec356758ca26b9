"""A torch module as a net of two layers."""

import copy
import glob
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparkdl import user_code
from sparkdl.engine.freezing import matching_parts
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles
from sparkdl.models.caffe.formats.models import Blobs, Weights
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.net.pickling import dump_architecture
from sparkdl.models.caffe.training.snapshots import to_array

#: The name of the Torch layer, and of its top.
MODULE, OUTPUT = "model", "output"


def make_module(model: Any, classes: int | None = None) -> nn.Module:
    """A copy of a module, or what a factory makes. One that needs an argument gets `classes`."""
    if isinstance(model, nn.Module):
        with user_code.running("copying the model"):
            return copy.deepcopy(model).cpu()
    if not callable(model):
        raise SparkdlError(
            f"model is a {type(model).__name__}, not a torch module or a function that makes one."
        )
    needed = [
        each
        for each in inspect.signature(model).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    with user_code.running(getattr(model, "__name__", "the model's factory")):
        if not (needed and classes):
            module = model()
        elif needed[0].kind == needed[0].KEYWORD_ONLY:
            module = model(**{needed[0].name: classes})
        else:
            module = model(classes)
    if not isinstance(module, nn.Module):
        raise SparkdlError(
            f"the model's factory returned a {type(module).__name__}, not a torch module."
        )
    return module.cpu()


def first_tensor(result: Any) -> torch.Tensor:
    """What a Torch layer with one top takes of a module's result."""
    values = list(result.values()) if isinstance(result, Mapping) else result
    first = values[0] if isinstance(values, list | tuple) and values else values
    if not isinstance(first, torch.Tensor):
        raise SparkdlError(f"the model returns a {type(first).__name__}, but must return a tensor.")
    return first


def frozen_parts(module: nn.Module, patterns: Sequence[str], head: Sequence[str] = ()) -> list[str]:
    """For a Torch layer's `frozen`. A pattern with a wildcard spares the submodules `head`."""
    found = set[str]()
    for pattern in patterns:
        spared = matching_parts(module, list(map(glob.escape, head))) if "*" in pattern else []
        found |= {
            name
            for name in matching_parts(module, [pattern])
            if not any(f"{each}.".startswith(f"{name}.") for each in spared)
        }
    learning = {name for name, each in module.named_parameters() if each.requires_grad}
    if found and learning <= found:
        raise SparkdlError("frozenLayers leaves nothing to train. Freeze fewer layers.")
    return sorted(glob.escape(name) for name in found if name.rpartition(".")[0] not in found)


def image_layer(
    channels: int, size: tuple[int, int], transform: pb.TransformationParameter, top: str = "data"
) -> pb.LayerParameter:
    memory = pb.MemoryDataParameter(batch_size=1, channels=channels, height=size[0], width=size[1])
    return pb.LayerParameter(
        name="data",
        type="MemoryData",
        top=[top],
        memory_data_param=memory,
        transform_param=transform,
    )


def weights_of(module: nn.Module) -> Blobs:
    return {
        name: to_array(value)
        for name, value in module.float().state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def module_net(
    data: pb.LayerParameter,
    module: nn.Module,
    frozen: Sequence[str],
    recipe: pb.TorchParameter | None = None,
) -> ModelBundle:
    """`recipe` says how to build the module. Without one, its architecture is pickled."""
    layer = pb.LayerParameter(name=MODULE, type="Torch", bottom=data.top, top=[OUTPUT])
    layer.torch_param.CopyFrom(recipe or pb.TorchParameter(pickle="module.pkl"))
    layer.torch_param.frozen.extend(frozen)
    files = NetFiles(None, {} if recipe else {"module.pkl": dump_architecture(module)})
    net = NetDefinition(
        pb.NetParameter(name=type(module).__name__, layer=[data, layer]), files=files
    )
    weights = weights_of(module)
    return ModelBundle(net, Weights("the model", {MODULE: weights} if weights else {}), OUTPUT)
