"""Gives each layer its tensors: shared, loaded from a model, or freshly filled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_count, format_names, format_shape, located
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import blob_to_array, check_shape, fits
from sparkdl.models.caffe.formats.models import Blobs, Weights
from sparkdl.models.caffe.formats.namesakes import match_layers
from sparkdl.models.caffe.layers.base import RENAME, BlobSpec
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.net.fillers import check_filler
from sparkdl.models.caffe.net.graph import Graph, Node, Slot


@dataclass
class Learnable:
    """One of the net's tensors, however many layers share it, and how it is trained."""

    tensor: nn.Parameter
    layer: str
    spec: BlobSpec
    #: The `param` blocks of all its layers, merged.
    rules: pb.ParamSpec
    loaded: bool = False

    @property
    def lr_mult(self) -> float:
        return self.rules.lr_mult if self.spec.learned else 0.0


@dataclass
class LoadReport:
    """Names the layers that a model gave weights, those only in it, and those only in the net."""

    loaded: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"  loaded: {format_names(self.loaded)}\n"
            f"  skipped (not in the net): {format_names(self.skipped, 100)}\n"
            f"  fresh (not in the model): {format_names(self.fresh, 100)}"
        )


def stored_shapes(node: Node, models: Sequence[Weights]) -> list[Shape] | None:
    """The shapes of a layer's blobs, if a model has them all."""
    indices = range(node.layer.blob_count)
    for model in models:
        blobs = model.layers.get(node.name)
        if blobs and set(blobs) == set(indices):
            return [blobs[index].shape for index in indices]
    return None


def needs_bottoms(node: Node, models: Sequence[Weights]) -> bool:
    """Whether only the shapes of its bottoms can tell what tensors it has."""
    layer = node.layer
    if layer.needs_shapes or isinstance(layer, ModuleLayer):
        return layer.needs_shapes
    return bool(layer.blob_count) and stored_shapes(node, models) is None


class Parameters:
    """The tensors of one net. `learnables` is in the order of a solver state's history.

    The models that its methods take must come from `match_model`, so that their layers have the
    names of the graph's nodes.
    """

    def __init__(self, graph: Graph, force_backward: bool) -> None:
        self.learnables: list[Learnable] = []
        self._graph = graph
        self._force_backward = force_backward
        #: The shared tensors, by the name in their `param` blocks.
        self._named: dict[str, Learnable] = {}
        self._of_layer: dict[str, list[Learnable]] = {}
        #: A torch module is shared whole. Another net finds it by its layer's name, and another
        #: layer of this net by the name in its `param` block.
        self._module_layers: dict[str, ModuleLayer] = {}
        self._named_modules: dict[str, ModuleLayer] = {}
        self._loaded_modules: set[nn.Module] = set()
        self._borrowed_modules: set[nn.Module] = set()

    def allocate(
        self,
        shapes: Mapping[Slot, Shape],
        models: Sequence[Weights],
        shared_from: "Parameters | None",
    ) -> None:
        """Creates each layer's tensors, with no values yet.

        A layer that the net `shared_from` has too, by name, uses that net's tensors. This is how a
        test net follows the training net.
        """
        specs_of_nodes = []
        for node in self._graph.nodes:
            with located(node.place):
                specs_of_nodes.append((node, self._specs(node, shapes, models)))
        shared_tensors: dict[str, list[Learnable]] = {}
        shared_modules: dict[str, ModuleLayer] = {}
        if shared_from is not None:
            shared_tensors, shared_modules = shared_from._shared_with(self._graph)
        for node, specs in specs_of_nodes:
            if not node.layer.blob_count:
                continue
            with located(node.place):
                if isinstance(node.layer, ModuleLayer):
                    self._add_module(node.name, node.layer, shared_modules.get(node.name))
                else:
                    self._allocate(node, specs, shared_tensors.get(node.name))
        for learnable in self.learnables:
            needs_gradient = learnable.lr_mult != 0 or self._force_backward
            learnable.tensor.requires_grad_(learnable.spec.learned and needs_gradient)

    def initialize(self, models: Sequence[Weights]) -> LoadReport:
        """Load from the prototxt's own blobs, then from each model in turn, and fill the rest."""
        nodes = [node for node in self._graph.nodes if node.layer.blob_count]
        for node in nodes:
            with located(node.place):
                if node.layer.proto.blobs:
                    self._load(node, _inline_blobs(node), "the prototxt")
                for model in models:
                    if node.name in model.layers:
                        self._load(node, model.layers[node.name], model.name)
        report = LoadReport()
        filled: set[int] = set()
        for node in nodes:
            own = self._of_layer[node.name]
            loaded = all(each.loaded for each in own)
            if isinstance(node.layer, ModuleLayer):
                loaded = node.layer.module in self._loaded_modules | self._borrowed_modules
            if loaded:
                report.loaded.append(node.name)
            else:
                report.fresh.append(node.name)
            for each in own:
                if not each.loaded and id(each) not in filled:
                    filled.add(id(each))
                    with located(node.place):
                        each.spec.initialize(each.tensor)
        stored = dict.fromkeys(name for model in models for name in model.layers)
        report.skipped = [name for name in stored if name not in self._of_layer]
        return report

    def _shared_with(
        self, graph: Graph
    ) -> tuple[dict[str, list[Learnable]], dict[str, ModuleLayer]]:
        """This net's tensors and modules, by the names of the nodes of `graph` that use them."""
        sources = match_layers(graph.identities, self._graph.identities)
        tensors = {name: self._of_layer[source] for name, source in sources.items()}
        modules = {
            name: self._module_layers[source]
            for name, source in sources.items()
            if source in self._module_layers
        }
        return tensors, modules

    def _specs(
        self, node: Node, shapes: Mapping[Slot, Shape], models: Sequence[Weights]
    ) -> Sequence[BlobSpec]:
        """Describes the layer's tensors, and checks its `param` blocks and its fillers."""
        layer = node.layer
        param_count = len(layer.proto.param)
        if isinstance(layer, ModuleLayer) and layer.blob_count:
            return ()
        inline = len(layer.proto.blobs)
        if inline > layer.blob_count:
            warn_once(
                f"{node.place}: the prototxt gives it {format_count(inline, 'blob')} for "
                f"{format_count(layer.blob_count, 'tensor')}, and the extra ones have no effect, "
                "here as in Caffe."
            )
        require(
            param_count <= max(layer.blob_count, inline),
            f"it has {format_count(param_count, 'param block')} for "
            f"{format_count(layer.blob_count, 'tensor')}. Remove the extra ones.",
        )
        if not layer.blob_count:
            return ()
        if all(slot in shapes for slot in node.bottoms):
            specs = layer.blob_specs(*(shapes[slot] for slot in node.bottoms))
        else:
            specs = layer.blob_specs_from(stored_shapes(node, models) or ())
        for spec in specs:
            check_shape(spec.shape, "its weights")
        for spec in specs[inline:]:
            check_filler(spec.filler)
        return specs

    def _allocate(
        self, node: Node, specs: Sequence[BlobSpec], shared: Sequence[Learnable] | None
    ) -> None:
        require(
            shared is None or len(shared) == len(specs),
            "it has a different number of tensors than in the training net.",
        )
        own: list[Learnable] = []
        self._of_layer[node.name] = own
        for index, spec in enumerate(specs):
            rules = pb.ParamSpec()
            if index < len(node.layer.proto.param):
                rules.CopyFrom(node.layer.proto.param[index])
            if rules.name in self._named:
                learnable = _share(self._named[rules.name], spec, rules)
            elif shared:
                learnable = _borrow(shared[index], spec)
            else:
                tensor = nn.Parameter(torch.empty(spec.shape))
                learnable = Learnable(tensor, node.name, spec, rules)
                self.learnables.append(learnable)
            if rules.name:
                self._named[rules.name] = learnable
            own.append(learnable)
            node.layer.add_blob(learnable.tensor, spec.shape)

    def _add_module(self, name: str, layer: ModuleLayer, shared: ModuleLayer | None) -> None:
        """Adds the parameters of the layer's module, or has the layer share another's module.

        One `param` block applies to all of the module's parameters. Several apply to one each.
        """
        blocks = layer.proto.param
        self._of_layer[name] = []
        self._module_layers[name] = layer
        owner = layer
        if blocks and blocks[0].name:
            owner = self._named_modules.setdefault(blocks[0].name, layer)
        if owner is layer and shared is not None:
            owner = shared
            self._borrowed_modules.add(owner.module)
        if owner is not layer:
            layer.share(owner)
            return
        tensors = list(layer.module.parameters())
        has_block_for_each = len(blocks) == len(tensors) and not any(block.name for block in blocks)
        require(
            len(blocks) <= 1 or has_block_for_each,
            f"it has {len(blocks)} param blocks. Give one for the whole module, or one with no "
            f"name for each of its {len(tensors)} parameters.",
        )
        for index, tensor in enumerate(tensors):
            if not blocks:
                rules = pb.ParamSpec()
            elif len(blocks) == 1:
                rules = blocks[0]
            else:
                rules = blocks[index]
            spec = BlobSpec(tuple(tensor.shape), learned=tensor.requires_grad)
            self.learnables.append(Learnable(tensor, name, spec, rules))

    @torch.no_grad()
    def _load(self, node: Node, blobs: Blobs, source: str) -> None:
        if isinstance(node.layer, ModuleLayer):
            if node.layer.module not in self._borrowed_modules:
                node.layer.load(blobs, source)
                self._loaded_modules.add(node.layer.module)
            return
        own = self._of_layer[node.name]
        # An HDF5 model stores a shared tensor only with its first layer, so those may be absent.
        absent = [each for index, each in enumerate(own) if index not in blobs]
        require(
            set(blobs) <= set(range(len(own))) and all(each.rules.name for each in absent),
            f"{source} has {format_count(len(blobs), 'tensor')} for it, but this layer has "
            f"{len(own)}. Check {node.layer.blob_count_hint}. {RENAME}",
        )
        for key, array in blobs.items():
            index = int(key)
            shape = node.layer.blob_shapes[index]
            tensor = own[index].tensor
            is_vector = node.layer.blobs_are_vectors and _is_same_vector(array.shape, shape)
            require(
                fits(array.shape, shape) or is_vector,
                f"the weights in {source} are {format_shape(array.shape)}, but this layer needs "
                f"{format_shape(shape)}. {RENAME}",
            )
            # A tensor that belongs to the training net keeps the values that it has there.
            if any(own[index] is each for each in self.learnables):
                tensor.copy_(torch.from_numpy(array).reshape(tensor.shape))
                own[index].loaded = True


def _is_same_vector(stored: Shape, needed: Shape) -> bool:
    """Whether two shapes differ only in their axes of size 1."""
    return [size for size in stored if size != 1] == [size for size in needed if size != 1]


def _inline_blobs(node: Node) -> Blobs:
    """The weights that the prototxt holds. As in Caffe, any shape of the right size will do."""
    stored = node.layer.proto.blobs[: node.layer.blob_count]
    blobs: Blobs = dict(enumerate(map(blob_to_array, stored)))
    for index, shape in enumerate(node.layer.blob_shapes[: len(blobs)]):
        array = blobs[index]
        if array.size == math.prod(shape) and not fits(array.shape, shape):
            warn_once(
                f"{node.place}: its blob of {format_shape(array.shape)} in the prototxt is read "
                f"as {format_shape(shape)}, row by row. Give it that shape."
            )
            blobs[index] = array.reshape(shape)
    return blobs


def _share(owner: Learnable, spec: BlobSpec, rules: pb.ParamSpec) -> Learnable:
    """Checks that a layer can use the tensor of `owner`, and merges its `rules` into those."""
    owner_shape = owner.spec.shape
    has_same_size = math.prod(owner_shape) == math.prod(spec.shape)
    may_reshape = rules.share_mode == rules.PERMISSIVE and has_same_size
    require(
        may_reshape or owner_shape == spec.shape,
        f'it shares "{rules.name}" with layer "{owner.layer}", where that is '
        f"{format_shape(owner_shape)}, but needs {format_shape(spec.shape)}.",
    )
    for name in ("lr_mult", "decay_mult"):
        if rules.HasField(name):
            if owner.rules.HasField(name) and getattr(owner.rules, name) != getattr(rules, name):
                raise SparkdlError(
                    f'it shares "{rules.name}" with layer "{owner.layer}", but their {name} '
                    "differ. Give both the same."
                )
            setattr(owner.rules, name, getattr(rules, name))
    return owner


def _borrow(shared: Learnable, spec: BlobSpec) -> Learnable:
    """Returns a Learnable for the training net's tensor, with a copy of its rules."""
    require(
        shared.spec.shape == spec.shape,
        f"its weights are {format_shape(shared.spec.shape)} in the training net, but it needs "
        f"{format_shape(spec.shape)} here. Give both phases images of one size.",
    )
    rules = pb.ParamSpec()
    rules.CopyFrom(shared.rules)
    return Learnable(shared.tensor, shared.layer, spec, rules, loaded=True)
