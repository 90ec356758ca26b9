"""A net's graph: which layer reads which blob, and which layers must run to give some blobs."""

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
from sparkdl.models.caffe.layers.detection_output import DetectionOutput
from sparkdl.models.caffe.layers.inputs import Input
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.torch_layer import SubmoduleOutput

#: One version of a blob. An in-place layer reads one slot and writes another of the same name.
Slot = int


@dataclass(frozen=True, eq=False)
class Node:
    """A layer, with the slots that it reads and writes."""

    layer: Layer
    placed: PlacedLayer
    bottoms: tuple[Slot, ...]
    tops: tuple[Slot, ...]

    @property
    def name(self) -> str:
        """Its distinct name in the net. Later layers of one name are NAME#2, NAME#3 and so on."""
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
    #: Whether the layer may overwrite its bottom.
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

    @property
    def detectors(self) -> list[Node]:
        """Its DetectionOutput layers, whose tops have a row for each box and not for each image."""
        return [step.node for step in self.steps if isinstance(step.node.layer, DetectionOutput)]


class Graph:
    """The layers of a net in one state, connected by slots."""

    def __init__(self, layers: Sequence[PlacedLayer]) -> None:
        self.nodes: list[Node] = []
        #: The name and the producer of each slot.
        self.names: list[str] = []
        self.producers: list[Node] = []
        #: `slots` has the last version of each blob, and `inputs` the first of each input.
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
        """Returns the slot of a blob's last version.

        A name of the form LAYER/SUBMODULE is the output of a part of a torch module. A node that
        gives it is added to the graph when it is first asked for.
        """
        if blob in self.slots:
            return self.slots[blob]
        for node in self.nodes:
            if isinstance(node.layer, ModuleLayer) and blob.startswith(f"{node.name}/"):
                layer = SubmoduleOutput(node.layer, blob.removeprefix(f"{node.name}/"))
                return self._add_submodule_output(node, layer, blob)
        tops = next((node.layer.proto.top for node in self.nodes if node.name == blob), None)
        if tops:
            hint = f' That is a layer, whose top is "{tops[0]}".'
        else:
            hint = suggest_or_list(blob, self.slots)
        raise SparkdlError(f'the net has no blob "{blob}".{hint}')

    def route(self, slots: Iterable[Slot], with_effects: bool = False) -> Route:
        """Finds the layers that `slots` depend on. `with_effects` adds those with `has_effects`."""
        kept = set(slots)
        needed = set(kept)
        nodes = []
        for node in reversed(self.nodes):
            runs = needed.intersection(node.tops) or (with_effects and node.layer.has_effects)
            if runs and not isinstance(node.layer, Input):
                nodes.append(node)
                needed.update(node.bottoms)
        nodes.reverse()
        inputs = {name: slot for name, slot in self.inputs.items() if slot in needed}
        return Route(inputs, self.schedule(nodes, kept))

    def schedule(self, nodes: Sequence[Node], kept: set[Slot]) -> tuple[Step, ...]:
        """Decides when each value can be freed or overwritten. Those in `kept` must survive."""
        overwritable = {
            slot for node in nodes for slot in node.tops if node.layer.top_can_be_overwritten
        }
        readers = Counter(slot for node in nodes for slot in node.bottoms)
        last_reader = {slot: node for node in nodes for slot in node.bottoms}
        steps = []
        for node in nodes:
            flags = node.layer.proto.propagate_down
            detached = tuple(index for index, flag in enumerate(flags) if not flag)
            released = tuple(slot for slot in set(node.bottoms) - kept if last_reader[slot] is node)
            owns_bottoms = all(
                slot in released and readers[slot] == 1 and slot in overwritable
                for slot in node.bottoms
            )
            in_place = node.layer.can_overwrite and owns_bottoms and not detached
            steps.append(Step(node, detached, in_place, released))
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

    def _add_submodule_output(self, owner: Node, layer: SubmoduleOutput, blob: str) -> Slot:
        slot = len(self.names)
        node = Node(layer, owner.placed, owner.bottoms, (slot,))
        self.nodes.append(node)
        self.producers.append(node)
        self.names.append(blob)
        self.slots[blob] = slot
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
        # A loss that leaves its top unnamed still has one, which takes the layer's name.
        count = len(proto.top) or int(layer.is_loss)
        bottoms = tuple(self.slots[name] for name in proto.bottom)
        tops = tuple(range(len(self.names), len(self.names) + count))
        node = Node(layer, placed, bottoms, tops)
        self.nodes.append(node)
        self.producers += [node] * count
        self.names += proto.top or [proto.name] * count
        for index, (name, slot) in enumerate(zip(proto.top, tops, strict=False)):
            is_in_place = index < len(proto.bottom) and proto.bottom[index] == name
            if name in self.slots and not is_in_place:
                other = self.producers[self.slots[name]].name
                raise SparkdlError(
                    f'its top "{name}" is already a top of layer "{other}". Rename one, or give '
                    "each an include rule for its phase."
                )
            self.slots[name] = slot
            if isinstance(layer, Input):
                self.inputs[name] = slot

    def _add_loss_weights(self, node: Node, read: set[Slot]) -> None:
        """Records the weight of each top in the loss. `read` has the slots that any layer reads."""
        given = node.layer.proto.loss_weight
        weights = given or [float(node.layer.is_loss)]
        weighted = {
            slot: weight for slot, weight in zip(node.tops, weights, strict=False) if weight
        }
        # When a later layer reads a weighted top, Caffe moves the weight to a Split layer, and
        # then no longer checks the number of weights.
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
    """Creates each layer, and gives it an alias if another has its name."""
    created = []
    for placed in placed_layers:
        with located(placed.place):
            created.append((placed, create_layer(placed)))
    # Layers with weights are named first, so that they have the same names here as in a model.
    with_weights = [index for index, (_, layer) in enumerate(created) if layer.blob_count]
    without_weights = [index for index, (_, layer) in enumerate(created) if not layer.blob_count]
    order = with_weights + without_weights
    names = distinct_names([placed_layers[index].proto.name for index in order])
    for index, name in zip(order, names, strict=True):
        placed, layer = created[index]
        if name != placed.proto.name:
            created[index] = (replace(placed, alias=name), layer)
    return created
