"""Plans the answers for images from a net and a model alone: no solver, and no labels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.labels import Classes, as_number
from sparkdl.data.summary import summarize
from sparkdl.engine.devices import DeviceRequest
from sparkdl.errors import SettingError, SparkdlError, format_count, format_names, located
from sparkdl.logs import log
from sparkdl.models.caffe.class_scores import (
    NAN_SCORES,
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
from sparkdl.models.caffe.locating.boxes import BoxLocator
from sparkdl.models.caffe.locating.choice import choose_locator
from sparkdl.models.caffe.locating.locator import Locator
from sparkdl.models.caffe.net.graph import Route
from sparkdl.models.caffe.net.net import Blueprint, Net, prepare
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute

_BATCH_SIZE = 32
#: A batch has fewer images if its largest blob would hold more values than this.
_MAX_BLOB_VALUES = 1 << 26


@dataclass(frozen=True)
class PredictRequest:
    """What the user has asked `sparkdl predict` to do. `net` and `model` are paths."""

    net: str
    model: str
    #: `mean` is a file, or numbers with commas between. It and `scale` replace the net's own.
    mean: str | None = None
    scale: float | None = None
    blob: str | None = None
    #: "classify", "detect" or "segment". Without it, the blob decides.
    task: str | None = None
    #: The most classes or boxes for an image, and the least score of a box.
    count: int | None = None
    min_score: float | None = None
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


class PredictionPlan(NamedTuple):
    job: InferenceJob
    #: Turns the job's blob into boxes or masks. With None, the blob scores whole images.
    locator: Locator | None


def plan_prediction(request: PredictRequest, storage: Storage, opener: Opener) -> PredictionPlan:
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
    options = ReadOptions(storage, path, skips_bad_records=request.skips_bad_records)
    layer = _data_layer(request, net, route, options)
    placed = PlacedLayer(layer, index=0, place="the input", files=NetFiles())
    (net_input,) = open_inputs([placed], replace(options, resize=resizes(layer)), opener)
    spec = net_input.spec.for_inference().with_images(rounds_crop=request.rounds_crop)
    if request.decoding and (image := spec.tops[0].image):
        spec = spec.with_images(decoding=replace(image.decoding, **request.decoding))
    net_input = replace(net_input, spec=spec)
    shapes = net.check_route(route, spec.top_shapes())
    scores, locator = choose_locator(net, scores, shapes, request.task)
    if request.min_score is not None and not isinstance(locator, BoxLocator):
        raise SettingError("-minScore applies to a detector's boxes, and this net gives none.")
    if isinstance(locator, BoxLocator):
        locator = replace(locator, min_score=request.min_score)
    if locator:
        locator = locator.with_options(request.classes, request.count)
    _log_summary(request, net, scores, shapes[net.graph.find(scores.blob)], net_input, locator)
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
    job = InferenceJob(net_with_inputs, models, blobs=(blob,), batches=0, devices=devices)
    return PredictionPlan(job, locator)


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
        raise SparkdlError(NAN_SCORES)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)


def _data_layer(
    request: PredictRequest, net: Net, route: Route, options: ReadOptions
) -> pb.LayerParameter:
    """Returns a MemoryData layer that gives images to the one input of `route`."""
    (top,) = route.inputs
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
        crop = layer.transform_param.crop_size
        one_image = (1, memory.channels, crop or memory.height, crop or memory.width)
        memory.batch_size = _batch_size_that_fits(net, route, {top: one_image})
    return layer


def _batch_size_that_fits(net: Net, route: Route, one_image: Mapping[str, Shape]) -> int:
    """A segmentation net's scores can take a hundred megabytes for each image."""
    try:
        shapes = net.check_route(route, one_image)
    except SparkdlError:
        # The net's own checks report this later, with the shapes of a real batch.
        return _BATCH_SIZE
    largest = max(1, *map(math.prod, shapes.values()))
    return min(_BATCH_SIZE, max(1, _MAX_BLOB_VALUES // largest))


def _may_fix_batch_size(net: Net) -> bool:
    """Whether a layer other than that of the images may fix the size of a batch."""
    graph = net.graph
    input_layers = {graph.producers[graph.inputs[name]].name for name in net.input_shapes}
    if len(input_layers) > 1:
        return True
    return any(_may_write_batch_size(node.layer.proto) for node in graph.nodes)


def _may_write_batch_size(layer: pb.LayerParameter) -> bool:
    if layer.type != "Reshape":
        return layer.type == "DummyData"
    # A first size of 0 keeps the bottom's, as in SSD.
    param = layer.reshape_param
    return not (param.axis == 0 and param.shape.dim[:1] == [0])


def _log_summary(
    request: PredictRequest,
    net: Net,
    scores: Scores,
    shape: Shape,
    net_input: NetInput,
    locator: Locator | None,
) -> None:
    """Prints how the images and the net were understood, and warns of likely mistakes.

    `shape` is that of the scores for one batch.
    """
    spec = net_input.spec
    image = spec.tops[0].image
    assert image is not None
    dataset = replace(net_input.dataset, classes=request.classes, label_numbers=())
    details = {"images": describe_steps(image)}
    if locator:
        details[locator.noun] = locator.describe(scores.blob, shape, image)
        log.info("%s", summarize(locator.activity, dataset, locator.class_count, details))
    else:
        details["scores"] = describe_scores(net, scores)
        log.info("%s", summarize("Classifying", dataset, math.prod(shape[1:]), details))
        warn_unless_classes(net, scores, shape, spec.batch_size)
    trial_batch_size = spec.batch_size if _may_fix_batch_size(net) else min(2, spec.batch_size)
    warn_if_batch_matters(net, scores, image, trial_batch_size)
    if image.mean is None and image.scale == 1 and not image.std and request.scale is None:
        log.warning(
            "the pixels go in as 0 to 255. If training had a mean or a scale, give -mean or -scale."
        )
