"""What a trial trains: a solver, its net and its settings, all of which can be set by key."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from sparkdl.config import SETTINGS, Config, given_settings
from sparkdl.config.settings import positive, whole
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError, SparkdlError, suggest, suggest_or_list
from sparkdl.models.caffe.config_files import files_of, use_definitions
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, parse_net
from sparkdl.models.caffe.inputs.read_paths import PATH_FIELDS
from sparkdl.search.fields import NET_FIELDS, find_field, is_integer_field, set_field
from sparkdl.storage.paths import local_path

#: The search decides these for each trial.
OWN_SETTINGS = (
    "isTraining",
    "isTest",
    "isFeature",
    "features",
    "modelPath",
    "snapshotStateFile",
    "overwrite",
    "reportPath",
)


@dataclass
class Candidate:
    solver: pb.SolverParameter
    net: pb.NetParameter
    conf: Config
    solver_path: str
    #: The prototxt beside which files and Python layers are looked for.
    named_in: str

    @classmethod
    def of(cls, conf: Config, with_net: bool = True) -> "Candidate":
        """Copies a Config's solver and net. Separate nets for training and testing are merged."""
        given = files_of(conf).solver()
        solver = copy.deepcopy(given.proto)
        if len(solver.test_iter) > 1:
            raise SparkdlError(
                "a search scores one test net, but the solver has several test_iter."
            )
        for name in NET_FIELDS:
            solver.ClearField(name)
        if not with_net:
            return cls(solver, pb.NetParameter(), conf, solver_path=given.path, named_in=given.path)
        named_in = files_of(conf).train_net().definition.path or given.path
        return cls(solver, _merged_net(conf), conf, solver_path=given.path, named_in=named_in)

    def copy(self) -> "Candidate":
        return copy.deepcopy(self)

    def take_net(self, built: object) -> None:
        """Replaces the net with what the user's `build` has returned."""
        if isinstance(built, str):
            built = parse_net(built.encode(), "the built net").proto
        if not isinstance(built, pb.NetParameter):
            raise SettingError(
                f"build must return a prototxt's text or a NetParameter, not {built!r}."
            )
        self.net = _with_absolute_paths(NetDefinition(built, self.named_in), self.conf)

    def update(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            try:
                if key in SETTINGS:
                    _refuse_own_setting(key)
                    setattr(self.conf, key, value)
                for message, field in self.fields(key):
                    set_field(message, field, value)
            except SettingError:
                raise
            except (TypeError, ValueError) as error:
                raise SettingError(f'"{key}" cannot be {value!r}: {error}') from None

    def fields(self, key: str) -> Iterator[tuple[Any, Any]]:
        """Yields each message and field that `key` names. Several layers may share a name."""
        if key in SETTINGS:
            return
        owners: dict[str, list[Any]] = {"solver": [self.solver]}
        for layer in self.net.layer:
            owners.setdefault(layer.name, []).append(layer)
        # A layer's name may hold dots itself, so the longest name that fits is meant.
        fitting = [name for name in owners if key.startswith(f"{name}.")]
        name = max(fitting, key=len, default="")
        if not name:
            hint = suggest(key, SETTINGS)
            if "." in key:
                hint = suggest_or_list(key.partition(".")[0], owners)
            elif key in self.solver.DESCRIPTOR.fields_by_name:
                hint = f' Did you mean "solver.{key}"?'
            raise SettingError(
                f'"{key}" is not a setting, and begins with neither "solver." '
                f"nor a layer's name.{hint}"
            )
        path = key.removeprefix(f"{name}.").split(".")
        for message in owners[name]:
            yield find_field(message, path, key)

    def takes_integers(self, key: str) -> bool:
        if key in SETTINGS:
            return SETTINGS[key].convert in (positive, whole)
        return any(is_integer_field(field) for _, field in self.copy().fields(key))

    def as_config(self) -> Config:
        """Returns a Config of its own, which uses copies of this solver and this net."""
        copied = self.copy()
        net = NetDefinition(copied.net, self.named_in)
        use_definitions(copied.conf, copied.solver, net, self.solver_path)
        return copied.conf

    def prototxts(self, net_path: str) -> tuple[bytes, bytes]:
        """Returns the solver's prototxt and the net's, with paths that work from any folder."""
        storage = storage_of_config(self.conf)
        solver = copy.deepcopy(self.solver)
        solver.net = net_path
        paths = [path.strip() for entry in solver.weights for path in entry.split(",")]
        solver.weights[:] = [storage.find(path, "model", self.solver_path) for path in paths]
        net = _with_absolute_paths(NetDefinition(self.net, self.named_in), self.conf)
        solver_text = self._comments() + text_format.MessageToString(solver)
        net_text = text_format.MessageToString(net)
        return solver_text.encode(), net_text.encode()

    def _comments(self) -> str:
        """Lists the settings that no prototxt holds. The global batch, for one, depends on them."""
        lines = ["If this folder moves, correct the path of the net."]
        for name, value in given_settings(self.conf).items():
            is_path = name in ("protoFile", "outputPath")
            if not is_path and value and value != SETTINGS[name].default:
                lines.append(f"Trained with {name}: {value!r}")
        return "".join(f"# {line}\n" for line in lines)


def serialize_definitions(conf: Config, with_net: bool) -> bytes:
    """Serializes the solver and its nets as written, so that moving them changes nothing."""
    files = files_of(conf)
    nets = (files.train_net(), files.test_net()) if with_net else ()
    protos = (files.solver().proto, *(each.definition.proto for each in nets))
    return b"".join(each.SerializePartialToString() for each in protos)


def _merged_net(conf: Config) -> pb.NetParameter:
    """Returns one net for both phases. Layers of separate nets are each given their phase."""
    files = files_of(conf)
    train = files.train_net()
    test = files.test_net()
    net = _with_absolute_paths(train.definition, conf)
    if test.definition.proto is train.definition.proto:
        return net
    del net.layer[:]
    for phase, stated in ((pb.TRAIN, train), (pb.TEST, test)):
        definition = NetDefinition(_with_absolute_paths(stated.definition, conf))
        for placed in definition.layers(stated.state):
            layer = net.layer.add()
            layer.CopyFrom(placed.proto)
            layer.ClearField("include")
            layer.ClearField("exclude")
            layer.include.add(phase=phase)
    return net


def _refuse_own_setting(name: str) -> None:
    if name in (*OWN_SETTINGS, "protoFile", "outputPath"):
        raise SettingError(f"a search sets {name} itself. Remove it.")


def _with_absolute_paths(definition: NetDefinition, conf: Config) -> pb.NetParameter:
    """Returns a copy of the net in which the paths of the files that exist are absolute."""
    net = definition.frozen().proto
    storage = storage_of_config(conf)
    for layer in net.layer:
        blocks = [value for field, value in layer.ListFields() if field.name.endswith("_param")]
        for block, name in itertools.product(blocks, PATH_FIELDS):
            path = getattr(block, name, "")
            if not (path and local_path(path)):
                continue
            found = next(filter(storage.exists, storage.places(path, definition.path)), None)
            if found:
                # Caffe puts root_folder before each listed path as plain text.
                ending = "/" if name == "root_folder" else ""
                setattr(block, name, found.rstrip("/") + ending)
    return net
