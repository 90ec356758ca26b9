"""A Caffe net as an image model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from sparkdl.engine.imports import Use
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_names, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.imports import uses_of_layers
from sparkdl.models.caffe.layers.bn import BN
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.normalization import BatchNorm
from sparkdl.models.caffe.net import pycaffe
from sparkdl.models.caffe.net.graph import Graph, Node
from sparkdl.models.caffe.net.net import Blueprint, Net
from sparkdl.models.vision.backbone import Backbone, Readout
from sparkdl.models.vision.custom_layers import CustomLayers

#: The last layer of one of these types is a classifier's head.
_HEAD_TYPES = ("InnerProduct", "Convolution", "Torch")


@dataclass(frozen=True, eq=False, kw_only=True)
class CaffeBackbone(Backbone):
    #: Its first layer is a MemoryData layer that says the same as `preprocessing`.
    definition: NetDefinition
    weights: Weights = field(repr=False)
    #: The blob that is its result.
    output: str
    #: Takes the user's layers along when the backbone is pickled.
    custom_layers: CustomLayers = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "custom_layers", CustomLayers(self.definition))

    @property
    def input(self) -> str:
        return self.definition.proto.layer[0].top[0]

    def build(self, batch_size: int) -> Net:
        shapes = {self.input: (batch_size, *self.preprocessing.shape)}
        return Net(Blueprint(self._stated_net(), shapes, [self.weights]))

    def _stated_net(self) -> StatedNet:
        return StatedNet(self.definition.frozen(), pb.NetState(phase=pb.TEST))

    def _late_imports(self) -> Iterable[Use]:
        return uses_of_layers(self._stated_net())

    def set_rank(self, rank: int, size: int) -> None:
        pycaffe.position = (rank, size)

    def build_for_training(self, batch_size: int) -> Net:
        """Stored statistics become buffers, since that is what trainers keep in step."""
        net = self.build(batch_size)
        for layer in (node.layer for node in net.graph.nodes):
            if isinstance(layer, BatchNorm | BN):
                # A BN's first two tensors are its scale and its shift.
                first = 2 if isinstance(layer, BN) else 0
                for name, statistic in list(layer.named_parameters())[first:]:
                    delattr(layer, name)
                    layer.register_buffer(name, statistic.detach())
        return net

    def with_weights_of(self, module: Net) -> "CaffeBackbone":
        layers = {
            node.name: {key: _as_array(blob) for key, blob in node.layer.keyed_blobs().items()}
            for node in module.graph.nodes
            if node.layer.blob_count
        }
        return replace(self, weights=Weights("the model", layers, module.graph.identities))

    def run(self, module: Net, images: Tensor, layer: str | None) -> Tensor:
        slot = module.graph.find(layer or self.output)
        (output,) = module.run({self.input: images}, (slot,))
        return output

    def run_final(self, module: Net, images: Tensor, layer: str | None) -> Tensor:
        module.weights_are_final = True
        return self.run(module, images, layer)

    def readout(self, layer: str | None, batch_size: int) -> Readout:
        with own_torch_generator():
            net = self.build(batch_size)
        slot = net.graph.find(layer or self.output)
        route = net.route((slot,))
        used = {step.node.name for step in route.steps}
        if fresh := [name for name in net.load_report.fresh if name in used]:
            raise SparkdlError(
                f"{self.weights.name} has no weights for {format_names(fresh)}, so the results "
                "would be random. Give the model that was trained with this prototxt."
            )
        if route.detectors:
            raise SparkdlError(
                f'the blob "{net.graph.names[slot]}" holds detections, whose number differs from '
                "image to image, but a stage gives vectors of one size. Choose an earlier layer, "
                "or get the boxes from sparkdl predict."
            )
        image = self.preprocessing.shape
        shapes = {batch_size: net.check_route(route, {self.input: (batch_size, *image)})[slot]}
        larger = batch_size + 1
        with suppress(SparkdlError):
            shapes[larger] = net.check_route(route, {self.input: (larger, *image)})[slot]
        if larger not in shapes:
            return Readout.of_full_batches(layer, batch_size, shapes[batch_size])
        return Readout.compare(layer, batch_size, shapes)

    def freeze(self, module: Net, patterns: Sequence[str]) -> list[nn.Module]:
        layers = [node.layer for node in frozen_nodes(module.graph, patterns)]
        for layer in layers:
            layer.requires_grad_(False)
        if layers and not any(each.requires_grad for each in module.parameters()):
            raise SparkdlError("frozenLayers leaves nothing to train. Freeze fewer layers.")
        # Dropout is no weight and no statistic, so it goes on in a frozen net.
        return [layer for layer in layers if isinstance(layer, ModuleLayer | BatchNorm | BN)]

    def parameter_groups(self, module: Net, rate: float, decay: float) -> list[dict[str, Any]]:
        """One group for each pair of lr_mult and decay_mult."""
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for each in module.tensors.learnables:
            if each.tensor.requires_grad:
                groups[each.lr_mult, each.rules.decay_mult].append(each.tensor)
        return [
            {"params": tensors, "lr": rate * lr_mult, "weight_decay": decay * decay_mult}
            for (lr_mult, decay_mult), tensors in groups.items()
        ]

    def title(self, module: Net) -> str:
        return self.definition.proto.name or "Net"


def head_node(graph: Graph) -> Node | None:
    heads = [node for node in graph.nodes if node.layer.proto.type in _HEAD_TYPES]
    return heads[-1] if heads else None


def frozen_nodes(graph: Graph, patterns: Sequence[str]) -> list[Node]:
    """A name stands for all layers that have it, and NAME#2 for the second of them alone."""
    head = head_node(graph)
    frozen: set[Node] = set()
    for pattern in patterns:
        matches = {
            node
            for node in graph.nodes
            if fnmatchcase(node.name, pattern) or fnmatchcase(node.layer.proto.name, pattern)
        }
        if not matches:
            hint = suggest_or_list(pattern, [node.name for node in graph.nodes])
            raise SparkdlError(f'the net has no layer "{pattern}".{hint}')
        frozen |= matches - {head} if "*" in pattern else matches
    return [node for node in graph.nodes if node in frozen]


def _as_array(blob: Tensor) -> Any:
    return blob.detach().cpu().numpy()
