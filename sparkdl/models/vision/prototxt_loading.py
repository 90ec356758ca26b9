"""Cuts a user's prototxt down to the layers from its image to its result."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import serialize_image_blob
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles, parse_net
from sparkdl.models.caffe.formats.models import Weights, read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.inputs.image_input import ImageInput, UnknownImageSize
from sparkdl.models.caffe.inputs.means import read_mean
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.net.graph import Graph, Node, Slot
from sparkdl.models.caffe.net.matching import match_model
from sparkdl.models.caffe.net.net import Blueprint, find_input_shapes, prepare
from sparkdl.models.vision.caffe_backbone import CaffeBackbone, frozen_nodes, head_node
from sparkdl.models.vision.data_layer import read_data_layer, write_data_layer
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.storage.files import Storage


def load_prototxt(name: str, spec: ModelSpec, storage: Storage) -> CaffeBackbone:
    if not name.endswith("txt") and not storage.exists(name):
        raise SparkdlError(f'there is no prototxt "{name}". For a hub\'s model, write "hf:{name}".')
    path = storage.find(name, "model's prototxt")
    parsed = parse_net(storage.read(path), path)
    stated = prepare(StatedNet(parsed, parsed.state(pb.TEST)), storage)
    graph = Graph(stated.definition.layers(stated.state))
    if spec.classes is None and not spec.weights:
        raise SparkdlError(
            "a prototxt gives features only with its .caffemodel. Name that in weights."
        )
    weights = read_model(storage, spec.weights) if spec.weights else Weights("", {})
    result = _result(graph, wants_scores=bool(spec.classes))
    route = graph.route([result])
    if len(route.inputs) != 1:
        raise SparkdlError(
            f"{parsed.title} must have one input, the image, but has {len(route.inputs)}."
        )
    ((top, slot),) = route.inputs.items()
    shape = find_input_shapes(graph, Blueprint(stated, {}), needed=False).get(top)
    source = ImageInput(graph.producers[slot].placed, top, shape, ReadOptions(storage, path))
    preprocessing = _preprocessing(source, spec, storage, path)
    data_layer, mean_files = write_data_layer(preprocessing, top)
    proto = pb.NetParameter(
        name=parsed.proto.name, layer=[data_layer, *(step.node.layer.proto for step in route.steps)]
    )
    for layer in proto.layer:
        for field in ("include", "exclude", "loss_weight"):
            layer.ClearField(field)
    files = stated.definition.files
    backbone = CaffeBackbone(
        preprocessing=preprocessing,
        definition=NetDefinition(
            proto, files=NetFiles(files.folder, {**files.contents, **mean_files})
        ),
        weights=weights,
        output=graph.names[result],
    )
    return _as_classifier(backbone, spec) if spec.classes else backbone


def _result(graph: Graph, wants_scores: bool) -> Slot:
    """What the last loss reads, or else the last output. Scores are those before a softmax."""
    scored = [node.bottoms[0] for node in graph.nodes if node.layer.is_loss]
    result = scored[-1] if scored else max(map(graph.find, graph.outputs))
    producer = graph.producers[result]
    if wants_scores and producer.layer.proto.type == "Softmax":
        return producer.bottoms[0]
    return result


def _preprocessing(
    source: ImageInput, spec: ModelSpec, storage: Storage, path: str
) -> Preprocessing:
    layer = _data_layer(source, spec.size)
    files = {}
    if spec.mean:
        # The mean_file has told the images' size, but need not fit it now.
        layer.transform_param.ClearField("mean_file")
    if name := layer.transform_param.mean_file:
        files[name] = serialize_image_blob(read_mean(name, storage, path)[None])
    with located(source.layer.place):
        preprocessing = read_data_layer(layer, files)
    return preprocessing.with_statistics(spec.mean, spec.std)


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


def _as_classifier(backbone: CaffeBackbone, spec: ModelSpec) -> CaffeBackbone:
    """Give the head one output for each class, and every layer its starting weights."""
    assert spec.classes is not None
    definition = backbone.definition.frozen()
    graph = Graph(definition.layers(pb.NetState(phase=pb.TEST)))
    # Matching gives each layer's weights its node's name, which tells namesakes apart.
    matched = match_model(backbone.weights, graph)
    loaded = {name: matched.layers[name] for name in graph.identities if name in matched.layers}
    if matched.layers and not loaded:
        raise SparkdlError(f"{matched.name} has no weights for any layer of {spec.model}.")
    head = head_node(graph)
    options = _dense_options(head, definition) if head else None
    if head and options is not None and options.num_output != spec.classes:
        options.num_output = spec.classes
        loaded.pop(head.name, None)
    for node in graph.nodes:
        options = _dense_options(node, definition)
        if options is None or node.name in loaded:
            continue
        # A deploy net has no fillers, and weights of zero would not learn.
        if not options.HasField("weight_filler"):
            options.weight_filler.type = "xavier"
    _pin_statistics(frozen_nodes(graph, spec.frozen), definition)
    edited = replace(backbone, definition=definition, weights=Weights(matched.name, loaded))
    net = edited.build(spec.batch_size)
    _check_scores(net.shapes[net.graph.find(edited.output)], edited.output, spec.classes)
    return edited.with_weights_of(net)


def _check_scores(shape: Shape, blob: str, classes: int) -> None:
    """A head that is a Torch layer stays as it is, and may have more outputs than are needed."""
    if len(shape) < 2 or shape[1] < classes or math.prod(shape[2:]) > 1:
        raise SparkdlError(
            f'the blob "{blob}" is {format_shape(shape[1:])} for an image, but the labels have '
            f"{classes:,} classes. End the net with an InnerProduct layer, which is then resized."
        )


def _dense_options(
    node: Node, definition: NetDefinition
) -> pb.InnerProductParameter | pb.ConvolutionParameter | None:
    """The options of an InnerProduct or a Convolution layer, as the definition holds them."""
    layer = definition.proto.layer[node.placed.index]
    if layer.type == "InnerProduct":
        return layer.inner_product_param
    return layer.convolution_param if layer.type == "Convolution" else None


def _pin_statistics(frozen: Sequence[Node], definition: NetDefinition) -> None:
    """A BatchNorm with use_global_stats: false would update its statistics in any mode."""
    for node in frozen:
        layer = definition.proto.layer[node.placed.index]
        if layer.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = True
