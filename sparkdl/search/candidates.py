"""A solver, its net and its settings as one thing, whose fields are set by key."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from sparkdl.config import SETTINGS, Config, given_settings
from sparkdl.config.settings import positive, whole
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError, SparkdlError, suggest, suggest_or_list
from sparkdl.models.caffe.config_files import files_of, use_definitions
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, parse_net
from sparkdl.models.caffe.inputs.read_paths import PATH_FIELDS
from sparkdl.models.caffe.layers.base import OPTIONS_READ
from sparkdl.storage.files import local_path

#: The search decides these for each trial.
OWN_SETTINGS = (
    *("isTraining", "isTest", "isFeature", "features"),
    *("modelPath", "snapshotStateFile", "overwrite", "reportPath"),
)
_NET_FIELDS: Final = (
    *("net", "train_net", "test_net"),
    *("net_param", "train_net_param", "test_net_param"),
)
#: The empty blocks that an index may add, as `param.1` does to a layer that lists no `param`.
_MOST_ADDED = 8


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
        """Separate nets for training and testing become one, whose paths are absolute."""
        given = files_of(conf).solver()
        solver = copy.deepcopy(given.proto)
        if len(solver.test_iter) > 1:
            raise SparkdlError(
                "a search scores one test net, but the solver has several test_iter."
            )
        for name in _NET_FIELDS:
            solver.ClearField(name)
        if not with_net:
            return cls(solver, pb.NetParameter(), conf, given.path, given.path)
        named_in = files_of(conf).train_net().definition.path or given.path
        return cls(solver, _one_net(conf), conf, given.path, named_in)

    def copy(self) -> "Candidate":
        return copy.deepcopy(self)

    def take_net(self, built: object) -> None:
        """What a user's `build` has returned."""
        if isinstance(built, str):
            built = parse_net(built.encode(), "the built net").proto
        if not isinstance(built, pb.NetParameter):
            raise SettingError(
                f"build must return a prototxt's text or a NetParameter, not {built!r}."
            )
        self.net = _located(NetDefinition(built, self.named_in), self.conf)

    def update(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            try:
                if key in SETTINGS:
                    setattr(self.conf, _free_setting(key), value)
                for message, field in self.fields(key):
                    _assign(message, field, value)
            except (TypeError, ValueError) as error:
                if isinstance(error, SettingError):
                    raise
                raise SettingError(f'"{key}" cannot be {value!r}: {error}') from None

    def fields(self, key: str) -> Iterator[tuple[Any, Any]]:
        """The message and the field that `key` names. Layers of both phases may have one name."""
        if key in SETTINGS:
            return
        owners: dict[str, list[Any]] = {"solver": [self.solver]}
        for layer in self.net.layer:
            owners.setdefault(layer.name, []).append(layer)
        name = max((each for each in owners if key.startswith(f"{each}.")), key=len, default="")
        if not name:
            hint = suggest(key, SETTINGS)
            if "." in key:
                hint = suggest_or_list(key.partition(".")[0], owners)
            elif key in self.solver.DESCRIPTOR.fields_by_name:
                hint = f' Did you mean "solver.{key}"?'
            raise SettingError(
                f'"{key}" is not a setting, and begins with neither "solver." nor a layer\'s '
                f"name.{hint}"
            )
        for message in owners[name]:
            yield _descend(message, key.removeprefix(f"{name}.").split("."), key)

    def is_whole(self, key: str) -> bool:
        if key in SETTINGS:
            return SETTINGS[key].convert in (positive, whole)
        return any(_is_whole(field) for _, field in self.copy().fields(key))

    def as_config(self) -> Config:
        made = self.copy()
        net = NetDefinition(made.net, self.named_in)
        use_definitions(made.conf, made.solver, net, self.solver_path)
        return made.conf

    def prototxts(self, net_path: str) -> tuple[bytes, bytes]:
        """The solver's and the net's, which work from any folder."""
        solver = copy.deepcopy(self.solver)
        solver.net, find = net_path, storage_of_config(self.conf).find
        paths = [path.strip() for entry in solver.weights for path in entry.split(",")]
        solver.weights[:] = [find(path, "model", self.solver_path) for path in paths]
        net = _located(NetDefinition(self.net, self.named_in), self.conf)
        notes = ["If this folder moves, correct the path of the net."]
        # The global batch, for one, depends on what no prototxt holds.
        settings = {
            name: value
            for name, value in given_settings(self.conf).items()
            if name not in ("protoFile", "outputPath") and value and value != SETTINGS[name].default
        }
        notes += [f"Trained with {name}: {value!r}" for name, value in settings.items()]
        heading = "".join(f"# {note}\n" for note in notes)
        texts = heading + text_format.MessageToString(solver), text_format.MessageToString(net)
        return texts[0].encode(), texts[1].encode()


def definitions(conf: Config, with_net: bool) -> bytes:
    """The solver and its nets as they are written, wherever they and their data lie."""
    files = files_of(conf)
    nets = (files.train_net(), files.test_net()) if with_net else ()
    protos = (files.solver().proto, *(each.definition.proto for each in nets))
    return b"".join(each.SerializePartialToString() for each in protos)


def _one_net(conf: Config) -> pb.NetParameter:
    train, test = files_of(conf).train_net(), files_of(conf).test_net()
    net = _located(train.definition, conf)
    if test.definition.proto is train.definition.proto:
        return net
    del net.layer[:]
    for phase, stated in ((pb.TRAIN, train), (pb.TEST, test)):
        for placed in NetDefinition(_located(stated.definition, conf)).layers(stated.state):
            net.layer.append(placed.proto)
            del net.layer[-1].include[:], net.layer[-1].exclude[:]
            net.layer[-1].include.add(phase=phase)
    return net


def _free_setting(name: str) -> str:
    if name in (*OWN_SETTINGS, "protoFile", "outputPath"):
        raise SettingError(f"a search sets {name} itself. Remove it.")
    return name


def _descend(message: Any, path: Sequence[str], key: str) -> tuple[Any, Any]:
    name, *rest = path
    known = message.DESCRIPTOR.fields_by_name
    is_layer = isinstance(message, pb.LayerParameter)
    if name in _NET_FIELDS:
        raise SettingError(f'"{key}" cannot be set. Name a layer, or give Search a build function.')
    if name not in known:
        hint = suggest_or_list(name, known)
        for block in OPTIONS_READ.get(message.type, ()) if is_layer else ():
            if name in known[block].message_type.fields_by_name:
                hint = f' Did you mean "{message.name}.{block}.{name}"?'
        raise SettingError(f'"{key}": {message.DESCRIPTOR.name} has no field "{name}".{hint}')
    is_block = is_layer and name.endswith("_param")
    if is_block and name not in (own := OPTIONS_READ.get(message.type, [name])):
        raise SettingError(
            f'"{key}": a {message.type} layer does not read {name}.{suggest_or_list(name, own)}'
        )
    if (known[name].type == FieldDescriptor.TYPE_MESSAGE) != bool(rest):
        raise SettingError(f'"{key}" must end at a field that holds a value.')
    if not rest:
        return message, known[name]
    inner = getattr(message, name)
    if hasattr(inner, "add"):
        index, *rest = rest
        if not (index.isdecimal() and int(index) < len(inner) + _MOST_ADDED and rest):
            raise SettingError(f'"{key}": {name} is repeated, so give its index, as in {name}.0.')
        while len(inner) <= int(index):
            inner.add()
        inner = inner[int(index)]
    return _descend(inner, rest, key)


def _assign(message: Any, field: Any, value: Any) -> None:
    def typed(one: Any) -> Any:
        if field.enum_type and isinstance(one, str):
            if one not in (names := field.enum_type.values_by_name):
                raise ValueError(suggest_or_list(one, names).strip())
            return names[one].number
        is_round = isinstance(one, float) and one.is_integer()
        return int(one) if is_round and _is_whole(field) else one

    if hasattr(held := getattr(message, field.name), "extend"):
        held[:] = list(map(typed, value if isinstance(value, list | tuple) else [value]))
    else:
        setattr(message, field.name, typed(value))


def _is_whole(field: Any) -> bool:
    kinds = (field.CPPTYPE_INT32, field.CPPTYPE_INT64, field.CPPTYPE_UINT32, field.CPPTYPE_UINT64)
    return field.cpp_type in kinds


def _located(definition: NetDefinition, conf: Config) -> pb.NetParameter:
    """A copy whose files are found from anywhere."""
    net, storage = definition.frozen().proto, storage_of_config(conf)
    for layer in net.layer:
        blocks = [value for field, value in layer.ListFields() if field.name.endswith("_param")]
        for block, name in itertools.product(blocks, PATH_FIELDS):
            if (path := getattr(block, name, "")) and local_path(path):
                found = next(filter(storage.exists, storage.places(path, definition.path)), None)
                if found:
                    setattr(block, name, found.rstrip("/") + "/" * (name == "root_folder"))
    return net
