"""The solver and the nets that a Config names."""

from sparkdl.config import Config, solver_cache
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition
from sparkdl.models.caffe.formats.solver_files import GivenFiles, SolverFiles, StatedNet


def files_of(conf: Config) -> SolverFiles:
    """Returns the same object until `protoFile` is set again, so that edits in memory last."""
    cache = solver_cache(conf)
    if "files" not in cache:
        if not conf.protoFile:
            raise SettingError("no solver is given. Name its prototxt with -conf (protoFile).")
        cache["files"] = SolverFiles(conf.protoFile, storage_of_config(conf))
    files: SolverFiles = cache["files"]
    return files


def use_definitions(
    conf: Config, solver: pb.SolverParameter, net: NetDefinition, solver_path: str
) -> None:
    """Makes `conf` use a solver and a net that were made in memory, in place of its files."""
    solver_cache(conf)["files"] = GivenFiles(solver, net, solver_path, storage_of_config(conf))


def train_data_layer_id(conf: Config) -> int:
    """Returns the index of the training net's first data layer, or -1."""
    return _first_data_layer_id(files_of(conf).train_net())


def test_data_layer_id(conf: Config) -> int:
    """Returns the index of the first test data layer in the training net's definition, or -1."""
    files = files_of(conf)
    net = files.test_net()
    if net.definition.proto is not files.train_net().definition.proto:
        return -1
    return _first_data_layer_id(net)


def _first_data_layer_id(net: StatedNet) -> int:
    layers = net.data_layers()
    return layers[0].index if layers else -1
