"""Defines Net, which is a prototxt as a torch.nn.Module."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_names, format_shape, located, suggest_or_list
from sparkdl.logs import log, warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import DATA_LAYER_TYPES, LabelRange
from sparkdl.models.caffe.formats.definitions import NetDefinition, parse_net
from sparkdl.models.caffe.formats.models import Weights, read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.upgrade import outdated_fields
from sparkdl.models.caffe.inputs.opening import Replacement, open_inputs
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.layers import unread_options
from sparkdl.models.caffe.layers.inputs import Input
from sparkdl.models.caffe.layers.outputs import HDF5Output, RowSink
from sparkdl.models.caffe.net import tracing
from sparkdl.models.caffe.net.fusion import fuse
from sparkdl.models.caffe.net.graph import Graph, Node, Route, Slot, Step
from sparkdl.models.caffe.net.matching import match_model, repeats, warn_of_namesakes
from sparkdl.models.caffe.net.parameters import Parameters, needs_bottoms
from sparkdl.storage.files import Storage

Path = str | os.PathLike[str]
#: This bounds the memory of checked shapes, which may differ in every batch.
_MAX_CHECKED_SHAPES = 100


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a Net, with no file left to read."""

    net: StatedNet
    input_shapes: Mapping[str, Shape]
    models: Sequence[Weights] = ()
    #: A net whose tensors this one uses, where their layers have the same names.
    donor: "Net | None" = None


class Net(nn.Module):
    """A Caffe net.

        net = Net("deploy.prototxt", weights="model.caffemodel")
        net({"data": x})                   # the blobs that no layer consumes
        net({"data": x}, blobs=["pool5"])  # these blobs, from only the layers that they need

    `phase`, `stages` and `level` choose the layers, and `phase` sets the starting mode.
    `inputShapes` gives or overrides the shapes of inputs, such as {"data": (1, 3, 227, 227)}.
    """

    def __init__(
        self,
        prototxt: Path | pb.NetParameter | Blueprint,
        weights: Path | None = None,
        phase: str = "TEST",
        stages: Iterable[str] = (),
        level: int | None = None,
        inputShapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(prototxt, Blueprint):
            plan = prototxt
        else:
            stated = prepare(read_net(prototxt, phase, stages, level), Storage())
            shapes = {name: tuple(map(int, shape)) for name, shape in (inputShapes or {}).items()}
            models = [read_model(Storage(), os.fspath(weights))] if weights else []
            plan = Blueprint(stated, shapes, models)
        self.definition = plan.net.definition
        state = plan.net.state
        self.graph = Graph(self.definition.layers(state))
        if not self.graph.nodes:
            raise SparkdlError(f"{self.definition.title} has no layers for this phase and stage.")
        self.layers = nn.ModuleList(node.layer for node in self.graph.nodes)
        self.train(state.phase == pb.TRAIN)
        plan = replace(plan, models=[match_model(model, self.graph) for model in plan.models])
        self.input_shapes = find_input_shapes(self.graph, plan)
        self.shapes = self.graph.infer_shapes(self.input_shapes)
        self.tensors: Parameters = Parameters(self.graph, self.definition.proto.force_backward)
        shared_from = plan.donor.tensors if plan.donor else None
        self.tensors.allocate(self.shapes, plan.models, shared_from)
        self.load_report = self.tensors.initialize(plan.models)
        warn_of_namesakes(self.graph)
        self._routes: dict[object, Route] = {}
        self._fused_steps: dict[object, Sequence[Step]] = {}
        #: The combinations of slots and input shapes that `run` has checked already.
        self._checked: set[object] = set()
        #: Set this to promise that the weights, the mode and the device stay as they are, and that
        #: no gradient is needed. More layers are then fused.
        self.weights_are_final = False
        #: Whether every layer logs the lines of `debug_info`. They go to `write`.
        self.debug = self.definition.proto.debug_info
        self.write: Callable[[str], object] = partial(log.info, "%s")
        if weights:
            self._check_loaded(weights)

    @property
    def params(self) -> dict[str, list[Tensor]]:
        """Each layer's own tensors, not copies, in Caffe's order and shapes.

        Later layers of one name are NAME#2, NAME#3 and so on, unless they share all their tensors
        with the first.
        """
        repeated = repeats(self.graph)
        return {
            node.name: node.layer.blobs
            for node in self.graph.nodes
            if node.layer.blob_count and node.name not in repeated
        }

    def forward(
        self, inputs: Mapping[str, Any] | None = None, blobs: Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """Returns `blobs` by name. By default they are the blobs that no layer consumes.

        `inputs` holds a tensor or an array for each input that those blobs depend on.
        """
        if not isinstance(inputs, Mapping | None):
            example = ", ".join(f'"{name}": ...' for name in self.graph.inputs)
            raise SparkdlError(f"give the inputs by name, as in net({{{example}}}).")
        _check_names(self.graph, self.definition, inputs or {})
        # The inputs take the device and the type of the weights, if there are any.
        parameter = next(self.parameters(), None)
        target = torch.float32 if parameter is None else parameter
        tensors = {
            name: torch.as_tensor(value).to(target) for name, value in (inputs or {}).items()
        }
        names = self.graph.outputs if blobs is None else _listed(blobs)
        slots = tuple(map(self.graph.find, names))
        values = self.run(tensors, slots, with_effects=blobs is None)
        return {name: value.contiguous() for name, value in zip(names, values, strict=True)}

    # The methods below are not public. Training and inference use them.

    def run(
        self, inputs: Mapping[str, Tensor], slots: tuple[Slot, ...], with_effects: bool = False
    ) -> list[Tensor]:
        """Returns the values of `slots`, in whatever memory layout their layers left them."""
        route = self.route(slots, with_effects)
        missing = [name for name in route.inputs if name not in inputs]
        if missing:
            raise SparkdlError(
                f"the net needs the input {format_names(missing)} for these blobs. Pass it, or "
                "ask for blobs that do not depend on it, as in net(inputs, blobs=[...])."
            )
        values = {slot: inputs[name] for name, slot in route.inputs.items()}
        key = (slots, with_effects, *(value.shape for value in values.values()))
        if key not in self._checked:
            self.check_route(route, {name: tuple(inputs[name].shape) for name in route.inputs})
            if len(self._checked) >= _MAX_CHECKED_SHAPES:
                self._checked.clear()
            self._checked.add(key)
        # `debug_info` reports each layer as it is written, so nothing is fused for it.
        steps = route.steps if self.debug else self._steps_after_fusion(slots, with_effects)
        for step in steps:
            tops = self._run_step(step, [values[slot] for slot in step.node.bottoms])
            values.update(zip(step.node.tops, tops, strict=True))
            for slot in step.released:
                del values[slot]
        return [values[slot] for slot in slots]

    def statistics(self) -> list[Tensor]:
        """The tensors that a forward pass updates, each once."""
        found = [tensor for node in self.graph.nodes for tensor in node.layer.statistics()]
        return list({id(tensor): tensor for tensor in found}.values())

    def send_rows_to(self, sink: RowSink) -> None:
        """Have the HDF5Output layers hand over their rows, and not write them."""
        for layer in self.layers:
            if isinstance(layer, HDF5Output):
                layer.sink = sink

    def route(self, slots: tuple[Slot, ...], with_effects: bool = False) -> Route:
        """Returns the layers that `slots` depend on, as `Graph.route` does, but from a cache."""
        if (slots, with_effects) not in self._routes:
            self._routes[slots, with_effects] = self.graph.route(slots, with_effects)
        return self._routes[slots, with_effects]

    def check_route(self, route: Route, inputs: Mapping[str, Shape]) -> dict[Slot, Shape]:
        """The shapes along `route`. Raises if inputs of these shapes do not fit the weights."""
        shapes = {slot: inputs[name] for name, slot in route.inputs.items()}
        for step in route.steps:
            node = step.node
            shapes |= self.graph.top_shapes(node, shapes)
            bottoms = [shapes[slot] for slot in node.bottoms]
            needed = [spec.shape for spec in node.layer.blob_specs(*bottoms)]
            for has, needs in zip(node.layer.blob_shapes, needed, strict=True):
                if has != needs:
                    raise SparkdlError(
                        f"{node.place}: its weights are {format_shape(has)}, but a bottom of "
                        f"{format_shape(bottoms[0])} needs {format_shape(needs)}. Give the net "
                        "inputs of the size that it was built for."
                    )
        return shapes

    def label_ranges(self, route: Route) -> dict[str, dict[str, LabelRange]]:
        """Maps each input that holds labels to the labels that each layer on `route` accepts."""
        found: dict[str, dict[str, LabelRange]] = {}
        # This is the input whose values a slot holds, unchanged but for their shape.
        input_of = {slot: name for name, slot in route.inputs.items()}
        for step in route.steps:
            node = step.node
            keeps_values = node.layer.proto.type in ("Split", "Flatten", "Reshape")
            if keeps_values and node.bottoms[0] in input_of:
                input_of |= dict.fromkeys(node.tops, input_of[node.bottoms[0]])
            allowed = node.layer.label_range(*(self.shapes[slot] for slot in node.bottoms))
            if allowed is None:
                continue
            labels = node.bottoms[1] if len(node.bottoms) > 1 else node.bottoms[0]
            if labels in input_of:
                found.setdefault(input_of[labels], {})[node.name] = allowed
        return found

    def _check_loaded(self, weights: Path) -> None:
        """Warns of layers that the user's model has no weights for, and raises if that is all."""
        if not self.load_report.fresh:
            return
        fresh = format_names(self.load_report.fresh)
        if not self.load_report.loaded:
            raise SparkdlError(
                f"{weights} has no weights for any layer of {self.definition.title} ({fresh}). "
                "It is another net's model, or it is truncated."
            )
        log.warning("%s has no weights for these layers, so they are fresh: %s.", weights, fresh)

    def _steps_after_fusion(self, slots: tuple[Slot, ...], with_effects: bool) -> Sequence[Step]:
        key = (slots, with_effects, self.weights_are_final)
        if key not in self._fused_steps:
            nodes = [step.node for step in self.route(slots, with_effects).steps]
            fused = fuse(nodes, set(slots), self.weights_are_final)
            self._fused_steps[key] = self.graph.schedule(fused, set(slots))
        return self._fused_steps[key]

    def _run_step(self, step: Step, bottoms: list[Tensor]) -> Sequence[Tensor]:
        node = step.node
        traced = self.debug or node.layer.traced
        for index in step.detached:
            bottoms[index] = bottoms[index].detach()
        if traced:
            bottoms = tracing.watch_bottoms(node, bottoms, self.write)
        in_place = step.in_place and not traced
        try:
            result = node.layer(*bottoms, in_place=True) if in_place else node.layer(*bottoms)
        except SparkdlError as error:
            raise SparkdlError(f"{node.place}: {error}") from error.__cause__
        except (RuntimeError, IndexError):
            # After a Filter or a Python layer the sizes are known only now. If they are the cause,
            # checking them gives a clearer error than torch's.
            with located(node.place):
                node.layer.top_shapes(*(tuple(bottom.shape) for bottom in bottoms))
            raise
        tops: Sequence[Tensor] = [result] if isinstance(result, Tensor) else result
        if traced:
            tracing.report_layer(node, tops, self.write)
        return tops


def find_input_shapes(graph: Graph, plan: Blueprint, needed: bool = True) -> dict[str, Shape]:
    """Returns the shapes of the inputs: those that are given, or else the declared ones.

    A data layer's records are opened only if the size of some weights depends on them, and no model
    gives that size. If that fails and `needed` is false, the input is left out.
    """
    definition = plan.net.definition
    shapes: dict[str, Shape] = {}
    _check_names(graph, definition, plan.input_shapes)
    for node in graph.nodes:
        if isinstance(node.layer, Input):
            with located(node.place):
                shapes |= node.layer.shapes_with(plan.input_shapes)
    if len(shapes) == len(graph.inputs):
        return shapes
    known = graph.infer_shapes(shapes)
    sized_by_data = [node for node in graph.nodes if needs_bottoms(node, plan.models)]
    unsized = [slot for node in sized_by_data for slot in node.bottoms if slot not in known]
    for name, slot in graph.route(unsized).inputs.items():
        try:
            if name not in shapes:
                shapes = _shapes_of_data(graph.producers[slot], name, definition) | shapes
        except SparkdlError:
            if needed:
                raise
    return shapes


def _shapes_of_data(node: Node, name: str, definition: NetDefinition) -> dict[str, Shape]:
    fix = f'Give Net its shape, as in inputShapes={{"{name}": (1, 3, 227, 227)}}.'
    if node.layer.proto.type not in DATA_LAYER_TYPES:
        raise SparkdlError(f'{node.place}: the input "{name}" has no shape. {fix}')
    try:
        options = ReadOptions(Storage(), definition.path)
        (net_input,) = open_inputs([node.placed], options, Replacement())
    except SparkdlError as error:
        raise SparkdlError(f"{error}\nOr build the net without its data. {fix}") from None
    return net_input.spec.top_shapes()


def _check_names(graph: Graph, definition: NetDefinition, inputs: Iterable[str]) -> None:
    for name in inputs:
        if name not in graph.inputs:
            raise SparkdlError(
                f'{definition.title} has no input "{name}".{suggest_or_list(name, graph.inputs)}'
            )


def prepare(net: StatedNet, storage: Storage) -> StatedNet:
    """Returns a copy that needs no more files to be built, and gives the net's warnings."""
    for layer in net.definition.layers(net.state):
        for name in unread_options(layer):
            warn_once(
                f"{layer.place}: a {layer.proto.type} layer does not read {name}, here as in Caffe."
            )
        for block, name in outdated_fields(layer.proto):
            warn_once(
                f"{layer.place}: {name} has no effect in {block}, here as in Caffe. To apply it, "
                "as a model that an earlier sparkdl trained needs, move it to transform_param."
            )
    return net.frozen().with_files(storage)


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def read_net(
    prototxt: Path | pb.NetParameter, phase: str, stages: Iterable[str], level: int | None
) -> StatedNet:
    """Reads a net, with the state that Net's `phase`, `stages` and `level` ask for."""
    if isinstance(prototxt, pb.NetParameter):
        definition = NetDefinition(prototxt).frozen()
    else:
        storage = Storage()
        path = storage.find(os.fspath(prototxt), "net")
        definition = parse_net(storage.read(path), path)
    phases = {"TRAIN": pb.TRAIN, "TEST": pb.TEST}
    if str(phase).upper() not in phases:
        raise SparkdlError(f'phase must be "TRAIN" or "TEST", not {phase!r}.')
    chosen = pb.NetState(phase=phases[phase.upper()], stage=_listed(stages or ()), level=level)
    return StatedNet(definition, definition.state(chosen.phase, chosen))
