"""Holds parsed nets and solvers, with the file and the line of each layer for errors."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.prototxt import BlockPath, parse_prototxt
from sparkdl.models.caffe.formats.upgrade import upgrade_net, upgrade_solver
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display, local_path

#: The lines on which the layers of each name begin, in order.
LayerLines = dict[str, list[int]]


@dataclass(frozen=True)
class NetFiles:
    """The files that a net's layers need besides its prototxt."""

    #: The prototxt's folder, if it is a local one.
    folder: str | None = None
    #: The bytes of the small files that layers name. They are sent to executors with the net.
    contents: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class PlacedLayer:
    """A layer, its index in the net, and the words that begin an error about it."""

    proto: pb.LayerParameter
    index: int
    place: str
    files: NetFiles
    #: Its distinct name, such as "conv#2", if another layer has its name.
    alias: str | None = None


@dataclass(frozen=True)
class NetDefinition:
    """A parsed net, with the layers of all its phases."""

    proto: pb.NetParameter
    path: str | None = None
    lines: LayerLines = field(default_factory=dict)
    files: NetFiles = NetFiles()

    @property
    def title(self) -> str:
        return display(self.path) if self.path else "the net"

    def frozen(self) -> "NetDefinition":
        """Returns a copy that later edits of the proto do not change."""
        proto = pb.NetParameter()
        proto.CopyFrom(self.proto)
        with located(self.title):
            upgrade_net(proto)
        return replace(self, proto=proto)

    def with_files(self, state: pb.NetState, storage: Storage) -> "NetDefinition":
        """Returns a copy that holds the files which the layers of `state` name."""
        contents = dict(self.files.contents)
        for layer in self.layers(state):
            name = _named_file(layer.proto)
            if name and name not in contents:
                with located(layer.place):
                    path = storage.find(name, "file", self.path)
                    contents[name] = storage.read(path)
        local = local_path(self.path) if self.path else None
        folder = os.path.dirname(local) if local else None
        return replace(self, files=NetFiles(folder, contents))

    def state(self, phase: "pb.Phase.ValueType", extra: pb.NetState | None = None) -> pb.NetState:
        """Merges `phase`, the net's own `state` and the solver's `extra`. Later ones win."""
        state = pb.NetState(phase=phase)
        state.MergeFrom(self.proto.state)
        state.MergeFrom(extra or pb.NetState())
        return state

    def layers(self, state: pb.NetState) -> list[PlacedLayer]:
        """Returns the layers that their include and exclude rules keep in `state`."""
        lines = {name: iter(numbers) for name, numbers in self.lines.items()}
        kept = []
        for index, layer in enumerate(self.proto.layer):
            line = next(lines[layer.name], None) if layer.name in lines else None
            file_and_line = f"{self.title}, line {line}" if line else self.title
            place = f'{file_and_line}, layer "{layer.name}"'
            if layer.include and layer.exclude:
                raise SparkdlError(f"{place}: it has include and exclude rules. Keep one kind.")
            if layer.include:
                is_kept = _any_met(layer.include, state)
            else:
                is_kept = not _any_met(layer.exclude, state)
            if is_kept:
                kept.append(PlacedLayer(layer, index, place, self.files))
        return kept


@dataclass(frozen=True)
class SolverDefinition:
    """A parsed solver."""

    proto: pb.SolverParameter
    path: str
    #: The lines of the layers of each inline net, by the net's field and its index there.
    inline_lines: dict[tuple[str, int], LayerLines]

    def inline_net(self, name: str, index: int = 0) -> NetDefinition:
        """A net that is written inside the solver, in the field `name`."""
        net = getattr(self.proto, name)
        proto = net[index] if name == "test_net_param" else net
        return NetDefinition(proto, self.path, self.inline_lines.get((name, index), {}))


def parse_net(data: bytes, path: str) -> NetDefinition:
    proto = pb.NetParameter()
    blocks = parse_prototxt(data, proto, display(path))
    lines = _layer_lines(proto, (), blocks)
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


def _named_file(layer: pb.LayerParameter) -> str:
    """The file that the layer reads when it is built, or "" if it reads none."""
    if layer.type == "InfogainLoss" and len(layer.bottom) == 2:
        return layer.infogain_loss_param.source
    return layer.torch_param.pickle


def _layer_lines(
    net: pb.NetParameter, outer: BlockPath, blocks: dict[BlockPath, int]
) -> LayerLines:
    """`outer` is the block that holds an inline net, and is empty for a net's own file."""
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
