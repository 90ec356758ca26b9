"""Reads a solver and its nets, and follows both changes on disk and edits in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import DATA_LAYER_TYPES
from sparkdl.models.caffe.formats.definitions import (
    NetDefinition,
    PlacedLayer,
    SolverDefinition,
    parse_net,
    parse_solver,
)
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

D = TypeVar("D", NetDefinition, SolverDefinition)


@dataclass(frozen=True)
class StatedNet:
    """A net, and the NetState (phase, level and stages) that the solver builds it in."""

    definition: NetDefinition
    state: pb.NetState

    def data_layers(self) -> list[PlacedLayer]:
        layers = self.definition.layers(self.state)
        return [layer for layer in layers if layer.proto.type in DATA_LAYER_TYPES]

    def frozen(self) -> "StatedNet":
        return replace(self, definition=self.definition.frozen())

    def with_files(self, storage: Storage) -> "StatedNet":
        return replace(self, definition=self.definition.with_files(self.state, storage))


@dataclass
class _ParsedFile:
    data: bytes
    definition: Any
    #: The proto, serialized right after parsing. Comparing with it shows later edits.
    as_parsed: bytes


class SolverFiles:
    """A solver's file and the files of its nets.

    Each call reads the files again, and parses those that have changed.
    """

    def __init__(self, path: str, storage: Storage) -> None:
        self._path = path
        self._storage = storage
        self._loaded: dict[tuple[str, object], _ParsedFile] = {}

    def solver(self) -> SolverDefinition:
        return self._load(self._storage.find(self._path, "solver"), parse_solver)

    def train_net(self) -> StatedNet:
        solver = self.solver()
        fields = ("net", "net_param", "train_net", "train_net_param")
        given = [name for name in fields if solver.proto.HasField(name)]  # type: ignore[arg-type]
        if len(given) != 1:
            found = f"sets {' and '.join(given)}" if given else "names no net"
            raise SparkdlError(
                f"{display(solver.path)} {found}. Set exactly one of {', '.join(fields)}."
            )
        net = self._net(solver, given[0])
        return StatedNet(net, net.state(pb.TRAIN, solver.proto.train_state))

    def test_nets(self) -> list[StatedNet]:
        """Returns the net for each `test_iter`.

        They are in Caffe's order: each `test_net_param`, each `test_net`, and then the solver's
        `net` for the rest.
        """
        solver = self.solver()
        proto = solver.proto
        name = display(solver.path)
        nets = [
            self._net(solver, field, index)
            for field in ("test_net_param", "test_net")
            for index in range(len(getattr(proto, field)))
        ]
        if proto.HasField("net") or proto.HasField("net_param"):
            nets += [self.train_net().definition] * (len(proto.test_iter) - len(nets))
        if len(nets) != len(proto.test_iter):
            raise SparkdlError(
                f"{name} has {len(proto.test_iter)} test_iter for {len(nets)} test nets. "
                "Give one for each."
            )
        if nets and len(proto.test_state) not in (0, len(nets)):
            raise SparkdlError(
                f"{name} has {len(proto.test_state)} test_state for {len(nets)} test nets. "
                "Give one for each, or none."
            )
        states = proto.test_state or [pb.NetState()] * len(nets)
        return [
            StatedNet(net, net.state(pb.TEST, state))
            for net, state in zip(nets, states, strict=False)
        ]

    def test_net(self) -> StatedNet:
        """Returns the net that tests and gives features. It needs no `test_iter`."""
        solver = self.solver()
        own = [field for field in ("test_net_param", "test_net") if getattr(solver.proto, field)]
        net = self._net(solver, own[0]) if own else self.train_net().definition
        first_state = next(iter(solver.proto.test_state), None)
        return StatedNet(net, net.state(pb.TEST, first_state))

    def _net(self, solver: SolverDefinition, field: str, index: int = 0) -> NetDefinition:
        if field.endswith("_param"):
            return solver.inline_net(field, index)
        path = solver.proto.test_net[index] if field == "test_net" else getattr(solver.proto, field)
        with located(display(solver.path)):
            found = self._storage.find(path, "net", solver.path)
        return self._load(found, parse_net)

    def _load(self, path: str, parse: Callable[[bytes, str], D]) -> D:
        data = self._storage.read(path)
        loaded = self._loaded.get((path, parse))
        if loaded is None or loaded.data != data:
            definition = parse(data, path)
            as_parsed = definition.proto.SerializePartialToString()
            if loaded is not None:
                in_memory = loaded.definition.proto
                if in_memory.SerializePartialToString() not in (loaded.as_parsed, as_parsed):
                    raise SparkdlError(
                        f"{display(path)} has changed on disk, and was edited in memory too. "
                        "To drop the edits in memory, set protoFile again."
                    )
                # The user may hold the old message to edit it later, so it is updated in place.
                in_memory.CopyFrom(definition.proto)
                definition = replace(definition, proto=in_memory)
            loaded = _ParsedFile(data, definition, as_parsed)
            self._loaded[path, parse] = loaded
        current: D = loaded.definition
        return current


class GivenFiles(SolverFiles):
    """A solver and its net that were made in memory. `path` stands for the solver's file."""

    def __init__(
        self, solver: pb.SolverParameter, net: NetDefinition, path: str, storage: Storage
    ) -> None:
        super().__init__(path, storage)
        solver.net = net.title
        self._given_solver = SolverDefinition(solver, path, {})
        self._given_net = net

    def solver(self) -> SolverDefinition:
        return self._given_solver

    def _net(self, solver: SolverDefinition, field: str, index: int = 0) -> NetDefinition:
        return self._given_net if field == "net" else super()._net(solver, field, index)
