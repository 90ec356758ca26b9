"""Classifies images with a net and a model alone: no solver, and no labels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.labels import Classes, as_number
from sparkdl.data.summary import summarize
from sparkdl.engine.devices import DeviceRequest
from sparkdl.errors import SparkdlError, format_count, format_names, located
from sparkdl.logs import log
from sparkdl.models.caffe.class_scores import (
    Scores,
    describe_scores,
    find_scores,
    warn_if_batch_matters,
    warn_unless_classes,
)
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetFiles, PlacedLayer, parse_net
from sparkdl.models.caffe.formats.models import read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.inputs.image_input import (
    ImageInput,
    UnknownImageSize,
    describe_steps,
    resizes,
)
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.inputs.opening import Opener, open_inputs
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs
from sparkdl.models.caffe.net.net import Blueprint, Net, prepare
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute

_BATCH_SIZE = 32


@dataclass(frozen=True)
class PredictRequest:
    """What the user has asked `sparkdl predict` to do. `net` and `model` are paths."""

    net: str
    model: str
    #: `mean` is a file, or numbers with commas between. It and `scale` replace the net's own.
    mean: str | None = None
    scale: float | None = None
    blob: str | None = None
    classes: Classes = ()
    accelerator: str = "auto"
    skips_bad_records: bool = False
    #: The height and the width of images before the crop, if not the net's own.
    size: tuple[int, int] | None = None
    #: The net and the weights of a saved stage. `model` is then its folder, and `net` is unused.
    stage: ModelBundle | None = None
    #: A stage's `ImageSpec.rounds_crop`, which its data layer cannot state.
    rounds_crop: bool = False
    #: The same for fields of its `Decoding`.
    decoding: Mapping[str, Any] = field(default_factory=dict)


def plan_prediction(request: PredictRequest, storage: Storage, opener: Opener) -> InferenceJob:
    """Plans a job with the images of `opener` as the net's input, and its scores as the blob.

    It prints how it has understood the images and the net.
    """
    if request.stage:
        # A stage's mean image lies beside its prototxt.
        path = f"{absolute(request.model)}/net.prototxt"
        definition = request.stage.net
    else:
        path = storage.find(request.net, "net")
        definition = parse_net(storage.read(path), path)
    stated = prepare(StatedNet(definition, definition.state(pb.TEST)), storage)
    models = (request.stage.weights if request.stage else read_model(storage, request.model),)
    net = Net(Blueprint(stated, {}, models))
    blob = request.blob or (request.stage and request.stage.output)
    scores = Scores(blob) if blob else find_scores(net.graph)
    with located(definition.title):
        route = net.route((net.graph.find(scores.blob),))
    if len(route.inputs) != 1:
        raise SparkdlError(
            f'the blob "{scores.blob}" needs the inputs {format_names(route.inputs)}, but predict '
            "gives only an image. Name the scores with -blob."
        )
    (top,) = route.inputs
    options = ReadOptions(storage, path, skips_bad_records=request.skips_bad_records)
    layer = _data_layer(request, net, top, options)
    placed = PlacedLayer(layer, index=0, place="the input", files=NetFiles())
    (net_input,) = open_inputs([placed], replace(options, resize=resizes(layer)), opener)
    spec = net_input.spec.for_inference().with_images(rounds_crop=request.rounds_crop)
    if request.decoding and (image := spec.tops[0].image):
        spec = spec.with_images(decoding=replace(image.decoding, **request.decoding))
    net_input = replace(net_input, spec=spec)
    _log_summary(request, net, scores, net_input)
    blob = scores.blob
    added = scores.added_layer()
    if added is not None:
        stated.definition.proto.layer.append(added)
        blob = added.top[0]
    # Other tops of the net's own data layer keep their declared shapes, and are never read.
    net_with_inputs = NetWithInputs(
        stated, (net_input,), decode_threads=None, classes=request.classes
    )
    devices = DeviceRequest(request.accelerator, gpu_mode=None, first_gpu=0)
    return InferenceJob(net_with_inputs, models, blobs=(blob,), batches=0, devices=devices)


def best_classes(
    scores: Array, count: int, classes: Classes
) -> Iterator[tuple[list[int], list[float]]]:
    """Yields the `count` best classes and their scores, for each row of records x classes."""
    if classes and len(classes) != scores.shape[1]:
        raise SparkdlError(
            f"there are {format_count(len(classes), 'class name')}, but the net gives "
            f"{format_count(scores.shape[1], 'score')}. Give -classes one line for each."
        )
    if np.isnan(scores).any():
        raise SparkdlError(
            "the net gives NaN for an image. Check -mean and -scale, and that the model is trained."
        )
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)


def _data_layer(
    request: PredictRequest, net: Net, top: str, options: ReadOptions
) -> pb.LayerParameter:
    """Returns a MemoryData layer that gives images to the net's input `top`."""
    placed = net.graph.producers[net.graph.inputs[top]].placed
    shape = net.input_shapes.get(top)
    source = ImageInput(placed, top, shape, options, fetches_source=True, may_run_singly=True)
    transform = source.own_transform()
    if request.scale is not None:
        transform.scale = request.scale
    if request.mean:
        transform.ClearField("mean_file")
        del transform.mean_value[:]
        numbers = [as_number(each) for each in request.mean.split(",")]
        if None in numbers:
            transform.mean_file = options.storage.find(request.mean, "mean")
        else:
            transform.mean_value.extend(number or 0 for number in numbers)
    try:
        layer = source.as_memory_data(transform, request.size)
    except UnknownImageSize as error:
        raise SparkdlError(
            f"{error}\nOnly that data tells the size of the images. Give a deploy net, whose "
            "Input layer declares it, or give -resize."
        ) from None
    memory = layer.memory_data_param
    if not (memory.height or layer.transform_param.crop_size):
        # Each image keeps its own size.
        memory.batch_size = 1
    elif shape and _may_fix_batch_size(net):
        # Such a net takes only its own batch size, which Predictor fills up.
        memory.batch_size = shape[0]
    else:
        memory.batch_size = _BATCH_SIZE
    return layer


def _may_fix_batch_size(net: Net) -> bool:
    """Whether a layer other than that of the images may fix the size of a batch."""
    graph = net.graph
    input_layers = {graph.producers[graph.inputs[name]].name for name in net.input_shapes}
    if len(input_layers) > 1:
        return True
    return any(node.layer.proto.type in ("Reshape", "DummyData") for node in graph.nodes)


def _log_summary(request: PredictRequest, net: Net, scores: Scores, net_input: NetInput) -> None:
    """Prints how the images and the net were understood, and warns of likely mistakes."""
    spec = net_input.spec
    image = spec.tops[0].image
    assert image is not None
    slot = net.graph.find(scores.blob)
    shape = net.check_route(net.route((slot,)), spec.top_shapes())[slot]
    dataset = replace(net_input.dataset, classes=request.classes, label_numbers=())
    details = {"images": describe_steps(image), "scores": describe_scores(net, scores)}
    log.info("%s", summarize("Classifying", dataset, math.prod(shape[1:]), details))
    warn_unless_classes(net, scores, shape, spec.batch_size)
    trial_batch_size = spec.batch_size if _may_fix_batch_size(net) else min(2, spec.batch_size)
    warn_if_batch_matters(net, scores, image, trial_batch_size)
    if image.mean is None and image.scale == 1 and not image.std and request.scale is None:
        log.warning(
            "the pixels go in as 0 to 255. If training had a mean or a scale, give -mean or -scale."
        )
