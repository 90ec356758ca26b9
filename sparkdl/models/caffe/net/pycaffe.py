"""Imitates what Python layers and NetSpec scripts use of pycaffe, and offers it as `caffe`."""

import math
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import array_to_blob, blob_to_array, check_shape
from sparkdl.models.caffe.formats.datum import raw_pixels
from sparkdl.models.caffe.netspec import coordinates, errors, fields, graph, keywords, namespaces
from sparkdl.models.caffe.netspec.spec import NetSpec

#: This process's place among the trainers: its rank, and their number.
position = (0, 1)


class Blob:
    """A pycaffe blob, whose `data` and `diff` are float32 arrays that a layer writes into."""

    def __init__(self, *shape: int) -> None:
        self._data: Array = np.zeros(0, np.float32)
        self._diff: Array = self._data
        self.shape: Shape = ()
        self.reshape(*shape)

    def reshape(self, *shape: int) -> None:
        """Changes the shape. As in Caffe, the values stay unless the blob outgrows its memory."""
        if any(size != int(size) for size in shape):
            raise TypeError(f"a blob's sizes are whole numbers, not {shape}")
        sizes = tuple(map(int, shape))
        check_shape(sizes, "a blob")
        self.shape = sizes
        if self.count > len(self._data):
            self._data = np.zeros(self.count, np.float32)
            self._diff = np.zeros(self.count, np.float32)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def data(self) -> Array:
        return self._data[: self.count].reshape(self.shape)

    @property
    def diff(self) -> Array:
        return self._diff[: self.count].reshape(self.shape)

    num = property(lambda self: self._size(0))
    channels = property(lambda self: self._size(1))
    height = property(lambda self: self._size(2))
    width = property(lambda self: self._size(3))

    def _size(self, axis: int) -> int:
        return self.shape[axis] if axis < len(self.shape) else 1


class BlobVec(list[Blob]):
    def add_blob(self, *shape: int) -> None:
        self.append(Blob(*shape))


class Layer:
    """The base of a layer's class, which defines `setup`, `reshape`, `forward` and `backward`."""

    type = "Python"

    def __init__(self, *_: object) -> None:
        pass


def instantiate(layer_class: Any, blobs: BlobVec) -> Any:
    """Makes an instance of the user's class, which has its `blobs` before its constructor runs."""
    layer = layer_class.__new__(layer_class)
    layer.blobs = blobs
    # pycaffe passes the layer's parameter to the constructor. A user's constructor can only hand
    # it on to the base class, so None serves.
    code = getattr(layer_class.__init__, "__code__", None)
    if code is not None and code.co_argcount > 1:
        layer.__init__(None)
    else:
        layer.__init__()
    return layer


def offer() -> None:
    """Make `import caffe` give this imitation, unless a module of that name is loaded."""
    if "caffe" in sys.modules:
        return
    register_submodules("caffe")
    sys.modules["caffe._caffe"] = imitation()
    sys.modules["caffe"] = imitation()


def register_submodules(package: str) -> None:
    """Makes imports such as `from PACKAGE.proto import caffe_pb2` work."""
    for name, member in vars(imitation()).items():
        if isinstance(member, ModuleType):
            sys.modules[f"{package}.{name}"] = member
    sys.modules[f"{package}.proto.caffe_pb2"] = pb


@cache
def imitation() -> ModuleType:
    """Returns the module that stands in for pycaffe."""
    return _module(
        "caffe",
        Layer=Layer,
        TRAIN=pb.TRAIN,
        TEST=pb.TEST,
        log=log.info,
        solver_rank=lambda: position[0],
        solver_count=lambda: position[1],
        proto=_module("caffe.proto", caffe_pb2=pb),
        io=_module(
            "caffe.io",
            blobproto_to_array=blob_to_array,
            array_to_blobproto=_to_proto,
            datum_to_array=lambda datum: raw_pixels(datum).copy(),
        ),
        # The job has chosen the device already.
        set_mode_cpu=_do_nothing,
        set_mode_gpu=_do_nothing,
        set_device=_do_nothing,
        NetSpec=NetSpec,
        layers=namespaces.layers,
        params=namespaces.params,
        to_proto=graph.to_proto,
        net_spec=_net_spec_module(),
        coord_map=_coord_map_module(),
    )


def _net_spec_module() -> ModuleType:
    return _module(
        "caffe.net_spec",
        NetSpec=NetSpec,
        layers=namespaces.layers,
        params=namespaces.params,
        to_proto=graph.to_proto,
        Top=graph.Top,
        Function=graph.Function,
        Layers=namespaces.Layers,
        Parameters=namespaces.Parameters,
        assign_proto=fields.assign_proto,
        param_name_dict=keywords.param_name_dict,
    )


def _coord_map_module() -> ModuleType:
    return _module(
        "caffe.coord_map",
        crop=coordinates.crop,
        coord_map=coordinates.coord_map,
        coord_map_from_to=coordinates.coord_map_from_to,
        compose=coordinates.compose,
        inverse=coordinates.inverse,
        PASS_THROUGH_LAYERS=coordinates.PASS_THROUGH_LAYERS,
        UndefinedMapException=errors.UndefinedMapException,
        AxisMismatchException=errors.AxisMismatchException,
    )


def _do_nothing(*_: object) -> None:
    pass


def _to_proto(array: Array) -> pb.BlobProto:
    blob = pb.BlobProto()
    array_to_blob(blob, array)
    return blob


def _module(name: str, **members: object) -> ModuleType:
    """Makes a module with these members."""

    def missing(member: str) -> None:
        raise AttributeError(f"sparkdl gives {name}.{{{', '.join(members)}}}, not {member}")

    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members, __getattr__=missing)
    return module
