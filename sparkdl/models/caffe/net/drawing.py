"""Draws a net's layers, for `show_network`."""

import math
from typing import Any

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_count, format_shape
from sparkdl.models.caffe.net.graph import Graph, Node, Slot
from sparkdl.models.caffe.net.net import Blueprint, Net, find_input_shapes, prepare, read_net
from sparkdl.report.diagram import Box, draw
from sparkdl.report.pages import Picture, shortened
from sparkdl.storage.files import Storage

_INPUT_COLOUR = "#dcf3e6"
_WEIGHTS_COLOUR = "#dbe8fd"
_LOSS_COLOUR = "#fde7d2"
_PLAIN_COLOUR = "#f1f3f6"


def show_network(path: Any, rankdir: str = "LR", **options: Any) -> Picture:
    """A net's layers, with their shapes and the sizes of their weights.

    `path` is a prototxt, a parsed net or a Net. `rankdir` is "LR", "RL", "TB" or "BT". `options`
    are Net's `phase`, `stages`, `level` and `inputShapes`. Shapes that only missing data could
    tell are left out.
    """
    if rankdir not in ("LR", "RL", "TB", "BT"):
        raise SparkdlError(f'rankdir must be "LR", "RL", "TB" or "BT", not {rankdir!r}.')
    if isinstance(path, Net):
        graph = path.graph
        shapes = path.shapes
        title = path.definition.title
    else:
        graph, shapes, title = _outline(path, **options)
    index = {node: position for position, node in enumerate(graph.nodes)}
    # The dict drops repeated arrows, and keeps the order of the rest.
    arrows = dict.fromkeys(
        (index[graph.producers[slot]], index[node]) for node in graph.nodes for slot in node.bottoms
    )
    boxes = [_box(node, graph, shapes) for node in graph.nodes]
    return Picture(f"a drawing of {title}", draw(boxes, list(arrows), rankdir))


def _outline(
    path: Any,
    phase: str = "TEST",
    stages: Any = (),
    level: int | None = None,
    inputShapes: Any = None,
) -> tuple[Graph, dict[Slot, Shape], str]:
    """Returns the graph, the shapes and the title of a net, without allocating its weights."""
    stated = prepare(read_net(path, phase, stages, level), Storage())
    graph = Graph(stated.definition.layers(stated.state))
    if not graph.nodes:
        raise SparkdlError(f"{stated.definition.title} has no layers for this phase and stage.")
    given = {name: tuple(shape) for name, shape in (inputShapes or {}).items()}
    inputs = find_input_shapes(graph, Blueprint(stated, given), needed=False)
    return graph, graph.infer_shapes(inputs), stated.definition.title


def _box(node: Node, graph: Graph, shapes: dict[Slot, Shape]) -> Box:
    proto = node.layer.proto
    lines = [proto.name, proto.type]
    for slot in node.tops:
        if slot in shapes:
            shape = format_shape(shapes[slot])
            lines.append(f"{graph.names[slot]}: {shape}" if len(node.tops) > 1 else shape)
    sizes = _weight_sizes(node, shapes)
    if sizes:
        lines.append(format_count(sum(sizes), "parameter"))
    return Box([shortened(line, 44) for line in lines], _colour(node))


def _weight_sizes(node: Node, shapes: dict[Slot, Shape]) -> list[int]:
    """The number of values in each of the layer's tensors, or nothing if that is unknown."""
    layer = node.layer
    if layer.blobs:
        return [blob.numel() for blob in layer.blobs]
    if layer.blob_count and all(slot in shapes for slot in node.bottoms):
        specs = layer.blob_specs(*(shapes[slot] for slot in node.bottoms))
        return [math.prod(spec.shape) for spec in specs]
    return []


def _colour(node: Node) -> str:
    if node.layer.blob_count:
        return _WEIGHTS_COLOUR
    if node.layer.is_loss or node.layer.proto.type == "Accuracy":
        return _LOSS_COLOUR
    return _PLAIN_COLOUR if node.bottoms else _INPUT_COLOUR
