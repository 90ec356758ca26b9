"""Decides whether a net's output gives classes for whole images, boxes or masks."""

from collections.abc import Mapping

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.caffe.class_scores import Scores, why_not_trained_on_classes
from sparkdl.models.caffe.layers.convolution import Convolution
from sparkdl.models.caffe.layers.detection_output import DetectionOutput
from sparkdl.models.caffe.layers.shapes import Permute
from sparkdl.models.caffe.locating.boxes import BoxLocator
from sparkdl.models.caffe.locating.locator import Locator
from sparkdl.models.caffe.locating.masks import MaskLocator
from sparkdl.models.caffe.net.graph import Graph, Slot
from sparkdl.models.caffe.net.net import Net

#: A PNG has 16 bits for a pixel, and the largest value stands for no class.
_MAX_MASK_CLASSES = 2**16 - 1


def choose_locator(
    net: Net, scores: Scores, shapes: Mapping[Slot, Shape], task: str | None
) -> tuple[Scores, Locator | None]:
    """Returns the blob to read, and its locator. A classifier has none.

    `shapes` are those of the blobs for one batch, and `task` is what the user has asked for.
    """
    graph = net.graph
    slot = graph.find(scores.blob)
    producer = graph.producers[slot]
    if isinstance(producer.layer, DetectionOutput):
        if task not in (None, "detect"):
            raise SparkdlError(
                f'the blob "{scores.blob}" holds detections. Remove -task, or give another -blob.'
            )
        return scores, BoxLocator(class_count=producer.layer.param.num_classes)
    if task == "detect" or net.route((slot,)).detectors:
        raise SparkdlError(
            f'the blob "{scores.blob}" is not the top of a DetectionOutput layer. For boxes, name '
            "such a top with -blob."
        )
    if task == "classify":
        return scores, None

    map_scores = scores
    if producer.layer.proto.type == "ArgMax":
        # Its values are classes already, but its bottom tells how many there are.
        map_scores = Scores(graph.names[producer.bottoms[0]])
        slot = producer.bottoms[0]
    shape = shapes[slot]
    axis = _class_axis(graph, slot, shapes)
    reason = _why_no_mask(net, map_scores, shapes, axis)
    if reason and task == "segment":
        raise SparkdlError(f'the blob "{scores.blob}" {reason}. Name the scores with -blob.')
    if reason or (task is None and not _looks_like_segmentation(net, map_scores, shape, axis)):
        return scores, None
    return map_scores, MaskLocator(class_count=max(2, shape[axis]), axis=axis)


def _class_axis(graph: Graph, slot: Slot, shapes: Mapping[Slot, Shape]) -> int:
    """Follows the classes from the layer that names their axis, or that has put them on axis 1."""
    shape = shapes[slot]
    producer = graph.producers[slot]
    readers = [node for node in graph.nodes if slot in node.bottoms[:1]]
    for node in [producer, *readers]:
        proto = node.layer.proto
        if proto.type in ("Softmax", "SoftmaxWithLoss"):
            return proto.softmax_param.axis % max(1, len(shape))
        if proto.type == "ArgMax" and proto.argmax_param.HasField("axis"):
            return proto.argmax_param.axis % max(1, len(shape))
    if isinstance(producer.layer, Permute):
        source = producer.bottoms[0]
        source_axis = _class_axis(graph, source, shapes)
        order = producer.layer.order(shapes[source])
        return order.index(source_axis) if source_axis in order else source_axis
    # A layer that keeps the shape and mixes no channels, such as a Sigmoid, keeps the axes too.
    keeps_shape = bool(producer.bottoms) and shapes[producer.bottoms[0]] == shape
    if keeps_shape and not isinstance(producer.layer, Convolution):
        return _class_axis(graph, producer.bottoms[0], shapes)
    return 1


def _why_no_mask(net: Net, scores: Scores, shapes: Mapping[Slot, Shape], axis: int) -> str | None:
    """Returns the rest of a sentence about the blob, if no mask can be made from it."""
    graph = net.graph
    slot = graph.find(scores.blob)
    shape = shapes[slot]
    (image_slot,) = net.route((slot,)).inputs.values()
    if len(shape) != 4 or axis == 0 or shape[0] != shapes[image_slot][0]:
        return f"is {format_shape(shape)}, but a mask needs images x classes x height x width"
    if shape[axis] > _MAX_MASK_CLASSES:
        return f"has {shape[axis]:,} classes, and a mask holds {_MAX_MASK_CLASSES:,}"
    last_layer = scores.added_layer() or graph.producers[slot].layer.proto
    if shape[axis] == 1 and last_layer.type != "Sigmoid":
        return "has one value for each place, and no Sigmoid layer makes that a probability"
    return None


def _looks_like_segmentation(net: Net, scores: Scores, shape: Shape, axis: int) -> bool:
    map_size = [size for index, size in enumerate(shape) if index not in (0, axis)]
    return min(map_size) > 1 and why_not_trained_on_classes(net, scores) is None
