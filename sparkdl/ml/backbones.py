"""Turns what users give as `model` into a net that takes images."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from sparkdl import user_code
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SparkdlError, format_shape, suggest_or_list
from sparkdl.ml import hub_models
from sparkdl.ml.modules import (
    first_tensor,
    frozen_parts,
    image_layer,
    make_module,
    module_net,
)
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import serialize_image_blob
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles, parse_net
from sparkdl.models.caffe.formats.models import Weights, read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.inputs.image_input import ImageInput, UnknownImageSize
from sparkdl.models.caffe.inputs.means import read_mean
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.net.graph import Graph
from sparkdl.models.caffe.net.net import Blueprint, find_input_shapes
from sparkdl.storage.files import Storage

_DEFAULT_SIZE = 224


@dataclass(frozen=True)
class ModelSpec:
    model: Any
    weights: str | None
    size: tuple[int, int] | None
    #: As multiples of 1, in RGB order. Both replace the model's own.
    mean: Sequence[float] | None
    std: Sequence[float] | None
    #: How many scores it must give. None asks for features.
    classes: int | None = None
    frozen: Sequence[str] = ()
    seed: int = 0


def image_net(wanted: ModelSpec, storage: Storage) -> ModelBundle:
    model = wanted.model
    if model is None:
        raise SparkdlError(
            'give a model: a torch module, a function that makes one, a prototxt, "hf:NAME" or '
            '"timm:NAME".'
        )
    is_prototxt = isinstance(model, str | os.PathLike) and not str(model).startswith(
        ("hf:", "timm:")
    )
    if wanted.weights and not is_prototxt:
        raise SparkdlError("weights is the .caffemodel of a prototxt. A module brings its own.")
    with seeded(wanted.seed):
        if is_prototxt:
            trained = _from_prototxt(wanted, storage)
        elif isinstance(model, str):
            hub = hub_models.load(model, wanted.classes, wanted.size)
            if wanted.size:  # A transformer may take only its own.
                _rehearse(hub.module, (hub.data.memory_data_param.channels, *wanted.size))
            trained = hub.as_net(frozen_parts(hub.module, wanted.frozen, hub.head))
        else:
            trained = _from_module(wanted)
    transform = trained.net.proto.layer[0].transform_param
    for field, values in ((transform.mean_value, wanted.mean), (transform.std_value, wanted.std)):
        if values:
            flipped = not transform.rgb
            field[:] = [255 * value for value in (values[::-1] if flipped else values)]
    if wanted.mean:
        transform.ClearField("mean_file")
    if wanted.std:
        transform.ClearField("scale")
    return trained


def _from_module(wanted: ModelSpec) -> ModelBundle:
    module = make_module(wanted.model, wanted.classes).float()
    first = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
    channels = 1 if (first.in_channels if first else len(wanted.mean or "rgb")) == 1 else 3
    size = wanted.size or (_DEFAULT_SIZE, _DEFAULT_SIZE)
    try:
        width, head = _rehearse(module, (channels, *size))
    except SparkdlError as error:
        # With no convolution to say so, a module may be for grey images.
        try:
            (width, head), channels = _rehearse(module, (1, *size)), 1
        except SparkdlError:
            raise error from error.__cause__
    if wanted.classes and width != wanted.classes:
        last = module.get_submodule(head) if head else None
        if not (head and isinstance(last, nn.Linear) and last.out_features == width):
            raise SparkdlError(
                f"the model gives {width:,} values for an image, but the labels have "
                f"{wanted.classes:,} classes. End it with a Linear layer, which is then replaced."
            )
        module.set_submodule(
            head, nn.Linear(last.in_features, wanted.classes, last.bias is not None)
        )
    data = image_layer(
        channels,
        size,
        pb.TransformationParameter(
            std_value=[255], rgb=channels == 3, interpolation=pb.TransformationParameter.BILINEAR
        ),
    )
    return module_net(data, module, frozen_parts(module, wanted.frozen, [head] if head else []))


def _rehearse(module: nn.Module, shape: tuple[int, ...]) -> tuple[int, str]:
    """The values that it gives for an image, and its head: the Linear or Conv2d that runs last."""
    names, ran = {each: name for name, each in module.named_modules()}, [""]
    what = f"given images of {format_shape(shape)} (see imageSize), the model"
    with torch.no_grad(), user_code.running(what), ExitStack() as hooks:
        for layer in (each for each in names if isinstance(each, nn.Linear | nn.Conv2d)):
            hooks.enter_context(layer.register_forward_hook(lambda at, *_: ran.append(names[at])))
        return first_tensor(module.eval()(torch.zeros(2, *shape)))[0].numel(), ran[-1]


def _from_prototxt(wanted: ModelSpec, storage: Storage) -> ModelBundle:
    if not (name := os.fspath(wanted.model)).endswith("txt") and not storage.exists(name):
        raise SparkdlError(f'there is no prototxt "{name}". For a hub\'s model, write "hf:{name}".')
    path = storage.find(name, "model's prototxt")
    definition = parse_net(storage.read(path), path)
    stated = StatedNet(definition, definition.state(pb.TEST)).with_files(storage)
    graph = Graph(stated.definition.layers(stated.state))
    weights = read_model(storage, wanted.weights) if wanted.weights else Weights("", {})
    if wanted.classes is None and not wanted.weights:
        raise SparkdlError(
            "a prototxt gives features only with its .caffemodel. Name that in weights."
        )
    judged = [node.bottoms[0] for node in graph.nodes if node.layer.is_loss]
    result = judged[-1] if judged else max(map(graph.find, graph.outputs))
    if wanted.classes and graph.producers[result].layer.proto.type == "Softmax":
        result = graph.producers[result].bottoms[0]
    route = graph.route([result])
    if len(route.inputs) != 1:
        raise SparkdlError(
            f"{definition.title} must have one input, the image, but has {len(route.inputs)}."
        )
    ((top, slot),) = route.inputs.items()
    shape = find_input_shapes(graph, Blueprint(stated, {}), needed=False).get(top)
    source = ImageInput(graph.producers[slot].placed, top, shape, ReadOptions(storage, path))
    data = _data_layer(source, wanted.size)
    files = dict(stated.definition.files.contents)
    if name := data.transform_param.mean_file:
        files[name] = serialize_image_blob(read_mean(name, storage, path)[None])
    proto = pb.NetParameter(
        name=definition.proto.name, layer=[data, *(step.node.layer.proto for step in route.steps)]
    )
    for layer in proto.layer:
        del layer.include[:], layer.exclude[:], layer.loss_weight[:]
    net = NetDefinition(proto, files=NetFiles(stated.definition.files.folder, files))
    trained = ModelBundle(net, weights, graph.names[result])
    return _for_classes(trained, wanted) if wanted.classes else trained


def _data_layer(source: ImageInput, size: tuple[int, int] | None) -> pb.LayerParameter:
    """`size` is the Param imageSize, which is what the net takes after any crop."""
    transform = source.own_transform()
    crop = transform.crop_size
    if size and size != (crop, crop):
        transform.ClearField("crop_size")
        transform.ClearField("resize_shorter")
        return source.resized(size).as_memory_data(transform)
    try:
        layer = source.as_memory_data(transform)
    except UnknownImageSize as error:
        if not crop:
            raise SparkdlError(
                f"{error}\nOnly that data tells the size of the images. Give imageSize."
            ) from None
        if not size:
            source.warn_of_unknown_size()
        return source.as_memory_data(transform, (crop, crop))
    if size and not layer.memory_data_param.height:
        layer.memory_data_param.height, layer.memory_data_param.width = size
    return layer


def _for_classes(trained: ModelBundle, wanted: ModelSpec) -> ModelBundle:
    """The last layer with outputs of its own is the head."""
    layers, weights = trained.net.proto.layer, dict(trained.weights.layers)
    kinds = ("InnerProduct", "Convolution", "Torch")
    head = next((each for each in reversed(layers) if each.type in kinds), None)
    if head and head.type != "Torch":
        block = head.inner_product_param if head.type == "InnerProduct" else head.convolution_param
        if block.num_output != wanted.classes:
            block.num_output = wanted.classes or 0
            weights.pop(head.name, None)
    for layer in layers:
        if layer.type in ("InnerProduct", "Convolution") and layer.name not in weights:
            block = (
                layer.inner_product_param
                if layer.type == "InnerProduct"
                else layer.convolution_param
            )
            if not block.HasField(
                "weight_filler"
            ):  # A deploy net has none, and zeros would not learn.
                block.weight_filler.type = "xavier"
    counts = {
        node.name: node.layer.blob_count for node in Graph(trained.net.layers(pb.NetState())).nodes
    }
    for pattern in wanted.frozen:
        if not (matches := [each for each in layers if fnmatchcase(each.name, pattern)]):
            raise SparkdlError(
                f'the net has no layer "{pattern}".{suggest_or_list(pattern, counts)}'
            )
        for layer in (each for each in matches if "*" not in pattern or each != head):
            del layer.param[:]
            layer.param.extend(
                [pb.ParamSpec(lr_mult=0, decay_mult=0)]
                * (1 if layer.type == "Torch" else counts[layer.name])
            )
            if layer.type == "BatchNorm":
                layer.batch_norm_param.use_global_stats = True
    if trained.weights.layers and not set(trained.weights.layers).intersection(counts):
        raise SparkdlError(
            f"{trained.weights.name} has no weights for any layer of {wanted.model}."
        )
    return replace(trained, weights=replace(trained.weights, layers=weights))
