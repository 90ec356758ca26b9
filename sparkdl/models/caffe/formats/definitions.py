"""Nets and solvers as their files define them, with the means to say where a layer stands."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.prototxt import BlockPath, parse_prototxt
from sparkdl.models.caffe.formats.upgrade import upgrade_net, upgrade_solver
from sparkdl.storage.files import Storage, display, local_path

#: The lines on which the layers of each name begin, in order.
LayerLines = dict[str, list[int]]


@dataclass(frozen=True)
class NetFiles:
    """What a net's layers need from around its prototxt."""

    #: The prototxt's folder, if it is a local one.
    folder: str | None = None
    #: The small files that layers name, by those names. They travel with the net.
    contents: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class PlacedLayer:
    """A layer, its index in the net, and the words that begin an error about it."""

    proto: pb.LayerParameter
    index: int
    place: str
    files: NetFiles
    #: What the net calls it, if another layer has its name.
    alias: str | None = None


@dataclass(frozen=True)
class NetDefinition:
    proto: pb.NetParameter
    path: str | None = None
    lines: LayerLines = field(default_factory=dict)
    files: NetFiles = NetFiles()

    @property
    def title(self) -> str:
        return display(self.path) if self.path else "the net"

    def frozen(self) -> "NetDefinition":
        """A copy that later edits of the proto do not reach."""
        proto = pb.NetParameter()
        proto.CopyFrom(self.proto)
        with located(self.title):
            upgrade_net(proto)
        return replace(self, proto=proto)

    def with_files(self, state: pb.NetState, storage: Storage) -> "NetDefinition":
        contents = dict(self.files.contents)
        for layer in self.layers(state):
            proto = layer.proto
            matrix = proto.type == "InfogainLoss" and len(proto.bottom) == 2
            name = proto.infogain_loss_param.source if matrix else proto.torch_param.pickle
            if name and name not in contents:
                with located(layer.place):
                    contents[name] = storage.read(storage.find(name, "file", self.path))
        local = local_path(self.path) if self.path else None
        return replace(self, files=NetFiles(local and os.path.dirname(local), contents))

    def state(self, phase: "pb.Phase.ValueType", extra: pb.NetState | None = None) -> pb.NetState:
        """The state that a solver builds this net in: its own `state`, then the solver's."""
        state = pb.NetState(phase=phase)
        state.MergeFrom(self.proto.state)
        state.MergeFrom(extra or pb.NetState())
        return state

    def layers(self, state: pb.NetState) -> list[PlacedLayer]:
        """The layers whose rules admit `state`."""
        lines = {name: iter(numbers) for name, numbers in self.lines.items()}
        kept = []
        for index, layer in enumerate(self.proto.layer):
            line = next(lines.get(layer.name, iter(())), None)
            place = f'{self.title}, {f"line {line}, " if line else ""}layer "{layer.name}"'
            if layer.include and layer.exclude:
                raise SparkdlError(f"{place}: it has include and exclude rules. Keep one kind.")
            if _any_met(layer.include, state) or not (
                layer.include or _any_met(layer.exclude, state)
            ):
                kept.append(PlacedLayer(layer, index, place, self.files))
        return kept


@dataclass(frozen=True)
class SolverDefinition:
    proto: pb.SolverParameter
    path: str
    inline_lines: dict[tuple[str, int], LayerLines]

    def inline_net(self, name: str, index: int = 0) -> NetDefinition:
        """A net that is written inside the solver, in the field `name`."""
        net = getattr(self.proto, name)
        proto = net[index] if name == "test_net_param" else net
        return NetDefinition(proto, self.path, self.inline_lines.get((name, index), {}))


def parse_net(data: bytes, path: str) -> NetDefinition:
    proto = pb.NetParameter()
    lines = _layer_lines(proto, (), parse_prototxt(data, proto, display(path)))
    with located(display(path)):
        upgrade_net(proto)
    return NetDefinition(proto, path, lines)


def parse_solver(data: bytes, path: str) -> SolverDefinition:
    proto = pb.SolverParameter()
    blocks = parse_prototxt(data, proto, display(path))
    inline = {("net_param", 0): proto.net_param, ("train_net_param", 0): proto.train_net_param}
    inline |= {("test_net_param", index): net for index, net in enumerate(proto.test_net_param)}
    lines = {key: _layer_lines(net, (key,), blocks) for key, net in inline.items()}
    with located(display(path)):
        upgrade_solver(proto)
    return SolverDefinition(proto, path, lines)


def _layer_lines(
    net: pb.NetParameter, outer: BlockPath, blocks: dict[BlockPath, int]
) -> LayerLines:
    names = {("layer", index): layer.name for index, layer in enumerate(net.layer)}
    names |= {("layers", index): old.name or old.layer.name for index, old in enumerate(net.layers)}
    lines: LayerLines = {}
    for key, name in names.items():
        if line := blocks.get((*outer, key)):
            lines.setdefault(name, []).append(line)
    return lines


def _any_met(rules: Sequence[pb.NetStateRule], state: pb.NetState) -> bool:
    stages = set(state.stage)
    return any(
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
        for rule in rules
    )
