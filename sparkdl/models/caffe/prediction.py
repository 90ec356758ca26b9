"""Classifies images with a net and a model alone: no solver, and no labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from sparkdl.models.caffe.inputs.describing import ReadOptions
from sparkdl.models.caffe.inputs.image_input import (
    ImageInput,
    UnknownImageSize,
    describe_steps,
    resizes,
)
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.inputs.opening import Opener, open_feeds
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs
from sparkdl.models.caffe.net.net import Blueprint, Net, prepare
from sparkdl.storage.files import Storage

_BATCH_SIZE = 32


@dataclass(frozen=True)
class PredictRequest:
    net: str
    model: str
    #: A file, or numbers with commas between. Both replace what a data layer of the net says.
    mean: str | None = None
    scale: float | None = None
    blob: str | None = None
    classes: Classes = ()
    accelerator: str = "auto"
    skips_bad_records: bool = False
    #: The height and the width of images before the crop, if not the net's own.
    size: tuple[int, int] | None = None


def plan_prediction(question: PredictRequest, storage: Storage, opener: Opener) -> InferenceJob:
    """The net, with the images of `opener` as its input and its scores as the only blob.

    It prints how it has understood the images and the net.
    """
    path = storage.find(question.net, "net")
    definition = parse_net(storage.read(path), path)
    stated = prepare(StatedNet(definition, definition.state(pb.TEST)), storage)
    models = (read_model(storage, question.model),)
    net = Net(Blueprint(stated, {}, models))
    scores = Scores(question.blob) if question.blob else find_scores(net.graph)
    with located(definition.title):
        route = net.route((net.graph.find(scores.blob),))
    if len(route.inputs) != 1:
        raise SparkdlError(
            f'the blob "{scores.blob}" needs the inputs {format_names(route.inputs)}, but predict '
            "gives only an image. Name the scores with -blob."
        )
    (top,) = route.inputs
    reading = ReadOptions(storage, path, skips_bad_records=question.skips_bad_records)
    layer = _data_layer(question, net, top, reading)
    placed = PlacedLayer(layer, 0, "the input", NetFiles())
    (feed,) = open_feeds([placed], replace(reading, resize=resizes(layer)), opener)
    feed = replace(feed, spec=feed.spec.for_inference())
    _announce(question, net, scores, feed)
    blob = scores.blob
    if added := scores.added_layer():
        stated.definition.proto.layer.append(added)
        blob = added.top[0]
    # Other tops of the net's own data layer keep their declared shapes, and are never read.
    fed = NetWithInputs(stated, (feed,), None, question.classes)
    return InferenceJob(fed, models, (blob,), 0, DeviceRequest(question.accelerator, None, 0))


def best_classes(
    scores: Array, count: int, classes: Classes
) -> Iterator[tuple[list[int], list[float]]]:
    """For each row: its best classes, and their scores."""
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
    question: PredictRequest, net: Net, top: str, reading: ReadOptions
) -> pb.LayerParameter:
    placed = net.graph.producers[net.graph.inputs[top]].placed
    shape = net.input_shapes.get(top)
    source = ImageInput(placed, top, shape, reading, fetches_source=True, may_run_singly=True)
    transform = source.own_transform()
    if question.scale is not None:
        transform.scale = question.scale
    if question.mean:
        transform.ClearField("mean_file")
        del transform.mean_value[:]
        numbers = [as_number(each) for each in question.mean.split(",")]
        if None in numbers:
            transform.mean_file = reading.storage.find(question.mean, "mean")
        else:
            transform.mean_value.extend(number or 0 for number in numbers)
    try:
        layer = source.as_memory_data(transform, question.size)
    except UnknownImageSize as error:
        raise SparkdlError(
            f"{error}\nOnly that data tells the size of the images. Give a deploy net, whose "
            "Input layer declares it, or give -resize."
        ) from None
    memory = layer.memory_data_param
    if not (memory.height or layer.transform_param.crop_size):
        # Each image keeps its own size.
        memory.batch_size = 1
    elif shape and _has_written_shapes(net):
        # Such a net takes only its own batch size, which Predictor fills up.
        memory.batch_size = shape[0]
    else:
        memory.batch_size = _BATCH_SIZE
    return layer


def _has_written_shapes(net: Net) -> bool:
    """Whether a layer other than that of the images may fix the size of a batch."""
    graph = net.graph
    input_layers = {graph.producers[graph.inputs[name]].name for name in net.input_shapes}
    if len(input_layers) > 1:
        return True
    return any(node.layer.proto.type in ("Reshape", "DummyData") for node in graph.nodes)


def _announce(question: PredictRequest, net: Net, scores: Scores, feed: NetInput) -> None:
    """Prints how the images and the net were understood, and warns of what misleads."""
    spec = feed.spec
    image = spec.tops[0].image
    assert image is not None
    route = net.route((net.graph.find(scores.blob),))
    shape = net.check_route(route, spec.top_shapes())[net.graph.find(scores.blob)]
    dataset = replace(feed.dataset, classes=question.classes, label_numbers=())
    more = {"images": describe_steps(image), "scores": describe_scores(net, scores)}
    log.info("%s", summarize("Classifying", dataset, math.prod(shape[1:]), more))
    warn_unless_classes(net, scores, shape, spec.batch_size)
    trial_batch_size = spec.batch_size if _has_written_shapes(net) else min(2, spec.batch_size)
    warn_if_batch_matters(net, scores, image, trial_batch_size)
    if image.mean is None and image.scale == 1 and not image.std and question.scale is None:
        log.warning(
            "the pixels go in as 0 to 255. If training had a mean or a scale, give -mean or -scale."
        )
