"""A net's wiring: which layer reads which value, and which layers an answer needs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, located, suggest_or_list
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats.blobs import check_shape
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.formats.namesakes import LayerIdentity, distinct_names
from sparkdl.models.caffe.layers import create_layer
from sparkdl.models.caffe.layers.base import Layer
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.inputs import Input
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.torch_layer import SubmoduleOutput

#: One version of a blob. An in-place layer reads one slot and writes another of the same name.
Slot = int


@dataclass(frozen=True, eq=False)
class Node:
    layer: Layer
    placed: PlacedLayer
    bottoms: tuple[Slot, ...]
    tops: tuple[Slot, ...]

    @property
    def name(self) -> str:
        """No other layer of the net has this name: later ones are NAME#2, NAME#3 and so on."""
        return self.placed.alias or self.placed.proto.name

    @property
    def place(self) -> str:
        return self.placed.place


@dataclass(frozen=True)
class Step:
    """One layer of a run."""

    node: Node
    #: The positions of the bottoms that get no gradient.
    detached: tuple[int, ...]
    in_place: bool
    #: Slots that no later step reads.
    released: tuple[Slot, ...]


@dataclass(frozen=True)
class Route:
    """The layers that some slots depend on, and the inputs that those layers read."""

    inputs: dict[str, Slot]
    steps: tuple[Step, ...]

    @property
    def carries_state(self) -> bool:
        return any(step.node.layer.carries_state for step in self.steps)


class Graph:
    def __init__(self, layers: Sequence[PlacedLayer]) -> None:
        self.nodes: list[Node] = []
        #: The name and the producer of each slot.
        self.names: list[str] = []
        self.producers: list[Node] = []
        #: The last version of each blob, and the first of each input.
        self.slots: dict[str, Slot] = {}
        self.inputs: dict[str, Slot] = {}
        self.loss_weights: dict[Slot, float] = {}
        for placed, layer in _create_layers(layers):
            with located(placed.place):
                self._append(placed, layer)
        read = {slot for node in self.nodes for slot in node.bottoms}
        for node in self.nodes:
            with located(node.place):
                self._add_loss_weights(node, read)
        #: The layers that have weights, by which a model's or another net's are matched.
        self.identities = {
            node.name: LayerIdentity(node.layer.proto.name, tuple(node.layer.proto.top))
            for node in self.nodes
            if node.layer.blob_count
        }
        #: The blobs that no layer consumes, in name order.
        self.outputs = sorted(name for name, slot in self.slots.items() if slot not in read)

    def find(self, blob: str) -> Slot:
        """A name of the form LAYER/SUBMODULE is the output of a part of a torch module."""
        for node in self.nodes if blob not in self.slots else ():
            if isinstance(node.layer, ModuleLayer) and blob.startswith(f"{node.name}/"):
                return self._tap(
                    node, SubmoduleOutput(node.layer, blob.removeprefix(f"{node.name}/")), blob
                )
        if blob not in self.slots:
            tops = next((node.layer.proto.top for node in self.nodes if node.name == blob), None)
            hint = f' That is a layer, whose top is "{tops[0]}".' if tops else ""
            raise SparkdlError(
                f'the net has no blob "{blob}".{hint or suggest_or_list(blob, self.slots)}'
            )
        return self.slots[blob]

    def route(self, wanted: Iterable[Slot], with_effects: bool = False) -> Route:
        kept = set(wanted)
        needed, nodes = set(kept), []
        for node in reversed(self.nodes):
            runs = needed.intersection(node.tops) or (with_effects and node.layer.has_effects)
            if runs and not isinstance(node.layer, Input):
                nodes.append(node)
                needed.update(node.bottoms)
        nodes.reverse()
        inputs = {name: slot for name, slot in self.inputs.items() if slot in needed}
        return Route(inputs, self.schedule(nodes, kept))

    def schedule(self, nodes: Sequence[Node], kept: set[Slot]) -> tuple[Step, ...]:
        """When each value can be let go of, or overwritten. `kept` are wanted at the end."""
        scratch = {
            slot for node in nodes for slot in node.tops if node.layer.top_can_be_overwritten
        }
        readers = Counter(slot for node in nodes for slot in node.bottoms)
        last_reader = {slot: node for node in nodes for slot in node.bottoms}
        steps = []
        for node in nodes:
            flags = node.layer.proto.propagate_down
            released = [s for s in set(node.bottoms) - kept if last_reader[s] is node]
            in_place = node.layer.can_overwrite and all(
                slot in released and readers[slot] == 1 and slot in scratch for slot in node.bottoms
            )
            detached = tuple(index for index, flag in enumerate(flags) if not flag)
            steps.append(Step(node, detached, in_place and not detached, tuple(released)))
        return tuple(steps)

    def infer_shapes(self, inputs: Mapping[str, Shape]) -> dict[Slot, Shape]:
        """The shape of every slot that these inputs determine."""
        shapes = {self.inputs[name]: shape for name, shape in inputs.items()}
        for name, shape in inputs.items():
            with located(self.producers[self.inputs[name]].place):
                check_shape(shape, f'its top "{name}"')
        for node in self.nodes:
            if not isinstance(node.layer, Input) and all(slot in shapes for slot in node.bottoms):
                shapes |= self.top_shapes(node, shapes)
        return shapes

    def top_shapes(self, node: Node, known: Mapping[Slot, Shape]) -> dict[Slot, Shape]:
        with located(node.place):
            tops = node.layer.top_shapes(*(known[slot] for slot in node.bottoms))
            for slot, shape in zip(node.tops, tops, strict=True):
                check_shape(shape, f'its top "{self.names[slot]}"')
        return dict(zip(node.tops, map(tuple, tops), strict=True))

    def _tap(self, owner: Node, tap: SubmoduleOutput, blob: str) -> Slot:
        slot = self.slots[blob] = len(self.names)
        self.nodes.append(Node(tap, owner.placed, owner.bottoms, (slot,)))
        self.producers.append(self.nodes[-1])
        self.names.append(blob)
        return slot

    def _append(self, placed: PlacedLayer, layer: Layer) -> None:
        proto = placed.proto
        for name in proto.bottom:
            if name not in self.slots:
                raise SparkdlError(
                    f'no earlier layer of this phase has its bottom "{name}" as a top.'
                    + suggest_or_list(name, self.slots)
                )
        require(
            len(proto.propagate_down) in (0, len(proto.bottom)),
            "give propagate_down once for each bottom, or not at all.",
        )
        count = len(proto.top) or int(layer.is_loss)
        tops = tuple(range(len(self.names), len(self.names) + count))
        node = Node(layer, placed, tuple(self.slots[name] for name in proto.bottom), tops)
        self.nodes.append(node)
        self.producers += [node] * count
        self.names += proto.top or [proto.name] * count
        for index, (name, slot) in enumerate(zip(proto.top, tops, strict=False)):
            if name in self.slots and proto.bottom[index : index + 1] != [name]:
                other = self.producers[self.slots[name]].name
                raise SparkdlError(
                    f'its top "{name}" is already a top of layer "{other}". Rename one, or give '
                    "each an include rule for its phase."
                )
            self.slots[name] = slot
            if isinstance(layer, Input):
                self.inputs[name] = slot

    def _add_loss_weights(self, node: Node, read: set[Slot]) -> None:
        """`read` is the slots that some layer has as a bottom."""
        given = node.layer.proto.loss_weight
        weights = given or [float(node.layer.is_loss)]
        weighted = {
            slot: weight for slot, weight in zip(node.tops, weights, strict=False) if weight
        }
        # Caffe does not count the weights once it has moved one of them to a Split layer.
        require(
            len(given) in (0, len(node.tops)) or read.intersection(weighted),
            "give loss_weight once for each top, or not at all.",
        )
        if len(given) > len(node.tops):
            warn_once(
                f"{node.place}: it has more loss_weight than tops, and the extra ones have no "
                "effect, here as in Caffe."
            )
        self.loss_weights |= weighted


def _create_layers(placed_layers: Sequence[PlacedLayer]) -> list[tuple[PlacedLayer, Layer]]:
    """Each layer, with an alias if another has its name."""
    created = []
    for placed in placed_layers:
        with located(placed.place):
            created.append((placed, create_layer(placed)))
    # Layers with weights are named first, so that they have the same names here as in a model.
    order = sorted(range(len(created)), key=lambda index: not created[index][1].blob_count)
    names = distinct_names([placed_layers[index].proto.name for index in order])
    for index, name in zip(order, names, strict=True):
        placed, layer = created[index]
        if name != placed.proto.name:
            created[index] = (replace(placed, alias=name), layer)
    return created
