"""Lists the paths that a net and its sources read, without opening any records."""

import sys
from contextlib import suppress
from itertools import product

from sparkdl.data.labels import classes_beside
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import DATA_LAYER_TYPES, read_origin
from sparkdl.models.caffe.formats.definitions import NetDefinition
from sparkdl.models.caffe.formats.hdf5 import is_hdf5
from sparkdl.models.caffe.inputs.opening import CLASSES_FILE
from sparkdl.storage.files import Storage
from sparkdl.storage.protection import ReadPaths
from sparkdl.storage.text import decode_text

#: The fields, in any block of a layer, that name a file or a folder which the layer reads.
PATH_FIELDS = ("source", "mean_file", "root_folder", "pickle")


def add_model(read: ReadPaths, path: str | None) -> None:
    if path:
        read.add(path, classes_beside(path))


def add_net(read: ReadPaths, net: NetDefinition, storage: Storage) -> None:
    """The prototxt, and the files and sources that its layers name, in any phase."""
    read.add(net.path)
    for layer in net.proto.layer:
        read.add(_code_file(layer))
        blocks = [block for field, block in layer.ListFields() if field.name.endswith("_param")]
        blocks += [top.transform_param for top in layer.cos_data_param.top]
        # A layer that is wrong may be of a phase that this job does not run.
        with suppress(SparkdlError):
            for block, name in product(blocks, PATH_FIELDS):
                if path := getattr(block, name, ""):
                    read.add(*storage.places(path, net.path))
            if layer.type in DATA_LAYER_TYPES:
                add_source(read, read_origin(layer), storage, net.path)


def add_source(
    read: ReadPaths, origin: Origin, storage: Storage, named_in: str | None = None
) -> None:
    if origin.label_file:
        read.add(*storage.places(origin.label_file, named_in))
    if not origin.path:
        return
    places = list(storage.places(origin.path, named_in))
    read.add(*places)
    if origin.kind in ("frame", "sequence"):
        read.tables.extend({storage.spark_path(origin.path), *places})
    elif origin.kind == "custom":
        read.custom_sources.extend(places)
    elif origin.kind == "lmdb":
        read.add(*(f"{place}/{name}" for place in places for name in ("data.mdb", CLASSES_FILE)))
    elif origin.kind == "hdf5":
        _add_hdf5_files(read, storage.find(origin.path, "source", named_in), storage)


def _add_hdf5_files(read: ReadPaths, source: str, storage: Storage) -> None:
    """Each line of the list may be one path, or several with blanks between."""
    if is_hdf5(storage.head(source, 8)):
        return
    for line in decode_text(storage.read(source)).split("\n"):
        whole_line = line.strip().strip('"').replace("\\", "/")
        for path in filter(None, {whole_line, *line.split()}):
            read.add(*storage.places(path, source))


def _code_file(layer: pb.LayerParameter) -> str | None:
    """The file of the user's module that the layer runs, once that has been imported."""
    name = layer.python_param.module or layer.torch_param.factory or layer.source_class
    module_name = name.partition(":")[0]
    module = sys.modules.get(module_name) or sys.modules.get(module_name.rpartition(".")[0])
    return getattr(module, "__file__", None)
