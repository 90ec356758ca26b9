"""`show_network`."""

import math
from typing import Any

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_count, format_shape
from sparkdl.models.caffe.net.graph import Graph, Node, Slot
from sparkdl.models.caffe.net.net import Blueprint, Net, find_input_shapes, prepare, read_net
from sparkdl.report.diagram import Box, draw
from sparkdl.report.pages import Picture, shortened
from sparkdl.storage.files import Storage


def show_network(path: Any, rankdir: str = "LR", **options: Any) -> Picture:
    """A net's layers, with their shapes and the sizes of their weights.

    `path` is a prototxt, a parsed net or a Net. `rankdir` is "LR", "RL", "TB" or "BT". `options`
    are Net's `phase`, `stages`, `level` and `inputShapes`. Shapes that only missing data could
    tell are left out.
    """
    if rankdir not in ("LR", "RL", "TB", "BT"):
        raise SparkdlError(f'rankdir must be "LR", "RL", "TB" or "BT", not {rankdir!r}.')
    graph, shapes, title = (
        (path.graph, path.shapes, path.definition.title)
        if isinstance(path, Net)
        else _outline(path, **options)
    )
    index = {node: at for at, node in enumerate(graph.nodes)}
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
    """No weights are allocated."""
    stated = prepare(read_net(path, phase, stages, level), Storage())
    graph = Graph(stated.definition.layers(stated.state))
    if not graph.nodes:
        raise SparkdlError(f"{stated.definition.title} has no layers for this phase and stage.")
    given = {name: tuple(shape) for name, shape in (inputShapes or {}).items()}
    inputs = find_input_shapes(graph, Blueprint(stated, given), needed=False)
    return graph, graph.infer_shapes(inputs), stated.definition.title


def _box(node: Node, graph: Graph, shapes: dict[Slot, Shape]) -> Box:
    layer, lines = node.layer, [node.layer.proto.name, node.layer.proto.type]
    for slot in filter(shapes.__contains__, node.tops):
        lines.append(f"{graph.names[slot]}: " * (len(node.tops) > 1) + format_shape(shapes[slot]))
    sizes = [blob.numel() for blob in layer.blobs]
    if not sizes and layer.blob_count and all(slot in shapes for slot in node.bottoms):
        sizes = [
            math.prod(spec.shape)
            for spec in layer.blob_specs(*(shapes[slot] for slot in node.bottoms))
        ]
    if sizes:
        lines.append(format_count(sum(sizes), "parameter"))
    judges = layer.is_loss or layer.proto.type == "Accuracy"
    colour = (
        "#dbe8fd"
        if layer.blob_count
        else "#fde7d2"
        if judges
        else "#f1f3f6"
        if node.bottoms
        else "#dcf3e6"
    )
    return Box([shortened(line, 44) for line in lines], colour)
