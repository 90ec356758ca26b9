"""A solver and its nets, kept in step with their files and with edits in memory."""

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
from sparkdl.storage.files import Storage, display

D = TypeVar("D", NetDefinition, SolverDefinition)


@dataclass(frozen=True)
class StatedNet:
    """A net, and the state that the solver builds it in."""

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
class _Loaded:
    data: bytes
    definition: Any
    #: The proto as it was parsed, which shows whether it has been edited since.
    pristine: bytes


class SolverFiles:
    """Each call reads the files again, and parses those that have changed."""

    def __init__(self, path: str, storage: Storage) -> None:
        self._path, self._storage = path, storage
        self._loaded: dict[tuple[str, object], _Loaded] = {}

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
        """The net for each `test_iter`, in Caffe's order: inline, named, and then the solver's."""
        solver = self.solver()
        proto, name = solver.proto, display(solver.path)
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
        """The net that tests and gives features, which needs no `test_iter`."""
        solver = self.solver()
        own = [field for field in ("test_net_param", "test_net") if getattr(solver.proto, field)]
        net = self._net(solver, own[0]) if own else self.train_net().definition
        return StatedNet(net, net.state(pb.TEST, next(iter(solver.proto.test_state), None)))

    def _net(self, solver: SolverDefinition, field: str, index: int = 0) -> NetDefinition:
        if field.endswith("_param"):
            return solver.inline_net(field, index)
        path = solver.proto.test_net[index] if field == "test_net" else getattr(solver.proto, field)
        with located(display(solver.path)):
            found = self._storage.find(path, "net", solver.path)
        return self._load(found, parse_net)

    def _load(self, path: str, parse: Callable[[bytes, str], D]) -> D:
        data, loaded = self._storage.read(path), self._loaded.get((path, parse))
        if loaded is None or loaded.data != data:
            definition = parse(data, path)
            pristine = definition.proto.SerializePartialToString()
            if loaded is not None:
                live = loaded.definition.proto
                if live.SerializePartialToString() not in (loaded.pristine, pristine):
                    raise SparkdlError(
                        f"{display(path)} has changed on disk, and was edited in memory too. "
                        "To drop the edits in memory, set protoFile again."
                    )
                # Whoever holds the message keeps holding the one that is used.
                live.CopyFrom(definition.proto)
                definition = replace(definition, proto=live)
            loaded = self._loaded[path, parse] = _Loaded(data, definition, pristine)
        current: D = loaded.definition
        return current


class GivenFiles(SolverFiles):
    """A solver and its net that were made in memory. `path` stands for the solver's file."""

    def __init__(
        self, solver: pb.SolverParameter, net: NetDefinition, path: str, storage: Storage
    ) -> None:
        super().__init__(path, storage)
        solver.net = net.title
        self._given, self._given_net = SolverDefinition(solver, path, {}), net

    def solver(self) -> SolverDefinition:
        return self._given

    def _net(self, solver: SolverDefinition, field: str, index: int = 0) -> NetDefinition:
        return self._given_net if field == "net" else super()._net(solver, field, index)
