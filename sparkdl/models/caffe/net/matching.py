"""Decides which of a model's layers gives its weights to which layer of a net."""

from collections import Counter, defaultdict

import numpy as np

from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.models import Blobs, Weights
from sparkdl.models.caffe.formats.namesakes import LayerIdentity, distinct_names, match_layers
from sparkdl.models.caffe.net.graph import Graph, Node


def match_model(model: Weights, graph: Graph) -> Weights:
    """Returns the same weights, each under the name of the node that takes them.

    The weights that no node takes get names that no node has.
    """
    # A file that gives no identities was written with the net's own distinct names.
    known = graph.identities | dict(model.identities)
    stored = {key: known.get(key, LayerIdentity(key)) for key in model.layers}
    sources = match_layers(graph.identities, stored)
    for key in sources.values():
        if key in model.damage:
            raise SparkdlError(model.damage[key])
    used = set(sources.values())
    unused = [key for key in stored if key not in used]
    _warn_of_choices(model, graph, stored, sources)
    names = distinct_names([*graph.identities, *unused])[len(graph.identities) :]
    sources.update(zip(names, unused, strict=True))
    return Weights(model.name, {name: model.layers[key] for name, key in sources.items()})


def repeats(graph: Graph) -> set[str]:
    """Names the nodes that share all their tensors with the first layer of the same name."""
    return {
        node.name
        for first, *others in _group_by_name(graph)
        for node in others
        if _share_all_tensors(first, node)
    }


def warn_of_namesakes(graph: Graph) -> None:
    """Points out layers of one name that have different tensors, since Caffe mixes those up."""
    for first, *others in _group_by_name(graph):
        separate = [node for node in others if not _share_all_tensors(first, node)]
        if separate:
            warn_once(
                f"{separate[0].place}: an earlier layer has the same name, but other weights. "
                f'sparkdl keeps them apart, and calls this one "{separate[0].name}". Caffe mixes '
                "them up when it tests the net or loads its model. Give each layer its own name."
            )


def _group_by_name(graph: Graph) -> list[list[Node]]:
    """The layers that have weights, grouped by their names in the prototxt."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.layer.blob_count:
            groups[node.layer.proto.name].append(node)
    return list(groups.values())


def _share_all_tensors(first: Node, second: Node) -> bool:
    return list(map(id, first.layer.stored_blobs)) == list(map(id, second.layer.stored_blobs))


def _warn_of_choices(
    model: Weights, graph: Graph, stored: dict[str, LayerIdentity], sources: dict[str, str]
) -> None:
    """Says which weights a layer got, where the model has more of that name than the net."""
    in_net = Counter(each.name for each in graph.identities.values())
    in_model = Counter(each.name for each in stored.values())
    for key in sources.values():
        name = stored[key].name
        if in_model[name] <= in_net[name]:
            continue
        keys = [other for other, each in stored.items() if each.name == name]
        if not all(_are_equal(model.layers[key], model.layers[other]) for other in keys):
            warn_once(
                f'{model.name} has {len(keys)} layers called "{name}", with different weights, '
                f"and the net has {in_net[name]}. It takes number {keys.index(key) + 1}. "
                "To choose another, give the net's layer the same top as that one."
            )


def _are_equal(first: Blobs, second: Blobs) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(array, second[key]) for key, array in first.items()
    )
