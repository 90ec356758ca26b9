"""Finds the blob that scores a net's classes, and warns when it is not what `predict` needs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.data.images.specs import ImageSpec
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import format_names, format_shape
from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.bn import BN
from sparkdl.models.caffe.layers.normalization import BatchNorm
from sparkdl.models.caffe.net.graph import Graph, Node, Slot
from sparkdl.models.caffe.net.net import Net

_PROBABILITIES = "sparkdl/probabilities"
#: The layer that turns each loss's input into probabilities.
_ACTIVATIONS = {"SoftmaxWithLoss": "Softmax", "SigmoidCrossEntropyLoss": "Sigmoid"}
#: The layers whose first bottom is a score for each class.
_OVER_CLASSES = (*_ACTIVATIONS, "Accuracy", "HingeLoss", "InfogainLoss", "MultinomialLogisticLoss")
NAN_SCORES = (
    "the net gives NaN for an image. Check -mean and -scale, and that the model is trained."
)
_CHOOSE = "To rank another blob, give -blob. To get the values as they are, use -features."


@dataclass(frozen=True)
class Scores:
    """Says where a net has its scores."""

    #: The blob's name in the user's net, before `added_layer` is appended.
    blob: str
    #: In a training net, the loss or the Accuracy layer that reads it.
    loss_node: Node | None = None

    def added_layer(self) -> pb.LayerParameter | None:
        """Returns a layer that gives probabilities in place of the loss, if the loss has one."""
        loss = self.loss_node.layer.proto if self.loss_node else None
        if loss is None or loss.type not in _ACTIVATIONS:
            return None
        layer = pb.LayerParameter(
            name=_PROBABILITIES,
            type=_ACTIVATIONS[loss.type],
            bottom=[self.blob],
            top=[_PROBABILITIES],
        )
        if loss.HasField("softmax_param"):
            layer.softmax_param.CopyFrom(loss.softmax_param)
        return layer


def find_scores(graph: Graph) -> Scores:
    """Finds the last output of a deploy net, or what the main loss of a training net reads."""
    loss_nodes = [
        node for node in graph.nodes if node.layer.is_loss or node.layer.proto.type == "Accuracy"
    ]
    outputs = [graph.find(name) for name in graph.outputs]
    plain_outputs = [
        slot
        for slot in outputs
        if graph.producers[slot] not in loss_nodes and graph.producers[slot].bottoms
    ]
    if loss_nodes and not plain_outputs:
        # An auxiliary loss has a smaller weight. Of equal ones, the last is the main one.
        main = max(
            reversed(loss_nodes), key=lambda node: (node.layer.is_loss, _loss_weight(graph, node))
        )
        return Scores(main.layer.proto.bottom[0], main)
    slot = max(plain_outputs or outputs)
    producer = graph.producers[slot]
    if producer.layer.proto.type == "ArgMax":
        # Its values are the numbers of classes, and ranking those would mean nothing.
        slot = producer.bottoms[0]
    return Scores(graph.names[slot])


def _loss_weight(graph: Graph, node: Node) -> float:
    return max(graph.loss_weights.get(slot, 0) for slot in node.tops)


def describe_scores(net: Net, scores: Scores) -> str:
    """Says, for the summary of a prediction, which values are taken as the scores."""
    graph = net.graph
    producer = graph.producers[graph.find(scores.blob)]
    kind = producer.layer.proto.type
    added = scores.added_layer()
    if added is not None:
        return f'the {added.type.lower()} of "{scores.blob}"'
    text = f'"{scores.blob}", from a layer of the type {kind}'
    if kind not in _ACTIVATIONS.values():
        text += ". They rank classes only if the net is a classifier"
    others = [name for name in graph.outputs if name != scores.blob and name not in graph.inputs]
    if others and not scores.loss_node:
        text += f". For {format_names(others, 5)}, give -blob"
    return text


def warn_unless_classes(net: Net, scores: Scores, shape: Shape, batch_size: int) -> None:
    """Warns unless the blob has one score for each image and class.

    `shape` is that of the scores for a batch of `batch_size` images.
    """
    reason = _why_not_classes(net, scores, shape, batch_size)
    if reason:
        log.warning(
            'the answer is not a class for each image: the blob "%s" %s. %s',
            scores.blob,
            reason,
            _CHOOSE,
        )


def _why_not_classes(net: Net, scores: Scores, shape: Shape, batch_size: int) -> str | None:
    graph = net.graph
    slot = graph.find(scores.blob)
    if shape[:1] != (batch_size,):
        return f"is {format_shape(shape)} for a batch of {batch_size}, and not a row for each image"
    long_axes = [size for size in shape[1:] if size > 1]
    has_spatial_axes = len(shape) == 4 and math.prod(shape[2:]) > 1
    if len(long_axes) > 1 or has_spatial_axes:
        return f"is a map of {format_shape(shape[1:])}, so each class given is a place in that map"
    if graph.producers[slot].layer.proto.type == "ArgMax":
        return "holds the numbers of classes, and not their scores"
    if math.prod(shape[1:]) == 1:
        return "has one value for an image, so the class given is always the first"
    return why_not_trained_on_classes(net, scores)


def why_not_trained_on_classes(net: Net, scores: Scores) -> str | None:
    """Returns the rest of a sentence about the blob, if a loss shows that it scores no classes."""
    loss_node = scores.loss_node
    if loss_node is not None:
        image_inputs = set(net.route((net.graph.find(scores.blob),)).inputs)
        target_inputs = net.route(loss_node.bottoms[1:2]).inputs
        if image_inputs.intersection(target_inputs):
            return "is trained to match the image itself, or another blob that is made from it"
        if loss_node.layer.proto.type not in _OVER_CLASSES:
            return f"is trained by a {loss_node.layer.proto.type} layer, which has no classes"
    return None


def warn_if_batch_matters(net: Net, scores: Scores, image: ImageSpec, batch_size: int) -> None:
    """Warns if an image's scores depend on the other images of its batch.

    `batch_size` must be one that the net takes.
    """
    slot = net.graph.find(scores.blob)
    route = net.route((slot,))
    if route.detectors:
        # Detections have no row for each image, but the scores that they are chosen by do.
        slot = route.detectors[0].bottoms[1]
    cause = None
    for step in route.steps:
        node = step.node
        if isinstance(node.layer, BatchNorm) and node.layer.uses_batch:
            cause = (
                f'Layer "{node.name}" normalizes by the batch, and not by its stored statistics. '
                "Remove its use_global_stats: false, or set that to true."
            )
            break
        if isinstance(node.layer, BN) and node.layer.uses_batch:
            cause = (
                f'Layer "{node.name}" normalizes by the batch. Give a model whose statistics '
                "SegNet's compute_bn_statistics.py has folded in, with bn_mode: INFERENCE. "
                "Changing the mode alone gives wrong answers."
            )
            break
        if node.layer.carries_state:
            cause = f'Layer "{node.name}" carries a state from each batch to the next.'
            break
    if cause is None and batch_size > 1 and _differs_among_others(net, slot, image, batch_size):
        cause = "A layer mixes the images of a batch, or draws at random. Give a deploy net."
    if cause:
        log.warning("an image's answer depends on the rest of its batch. %s", cause)


def _differs_among_others(net: Net, slot: Slot, image: ImageSpec, batch_size: int) -> bool:
    """Whether one image of noise scores differently in two batches: first, and then last."""
    (name,) = net.route((slot,)).inputs
    producer = net.graph.producers[slot]
    # Probabilities of noise can all be 0 or 1, which would hide a difference before them.
    is_probability = producer.layer.proto.type in _ACTIVATIONS.values()
    slots = (slot, producer.bottoms[0]) if is_probability else (slot,)
    with own_torch_generator(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        first_batch = _noise(image, batch_size)
        second_batch = _noise(image, batch_size) / 2
        second_batch[-1] = first_batch[0]
        first_values = net.run({name: first_batch}, slots)
        second_values = net.run({name: second_batch}, slots)
    for first, second in zip(first_values, second_values, strict=True):
        has_rows = first.shape[:1] == second.shape[:1] == (batch_size,)
        if has_rows and (first[0] - second[-1]).abs().max() > 1e-3 * first[0].abs().max():
            return True
    return False


def _noise(image: ImageSpec, count: int) -> Tensor:
    """Returns a batch of random values, about as large as transformed pixels are."""
    spread = 255 * image.scale / min(image.std, default=1)
    return (torch.rand(count, *image.sample_shape) - 0.5) * spread
