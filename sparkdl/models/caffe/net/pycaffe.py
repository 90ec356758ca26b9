"""As much of pycaffe as a layer uses, offered to layers' modules as `import caffe`."""

import math
import sys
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

#: This process's place among the trainers: its rank, and their number.
position = (0, 1)


class Blob:
    def __init__(self, *shape: int) -> None:
        self._data: Array = np.zeros(0, np.float32)
        self._diff: Array = self._data
        self.shape: Shape = ()
        self.reshape(*shape)

    def reshape(self, *shape: int) -> None:
        """The values stay, unless the blob outgrows its memory."""
        if any(size != int(size) for size in shape):
            raise TypeError(f"a blob's sizes are whole numbers, not {shape}")
        check_shape(sizes := tuple(map(int, shape)), "a blob")
        self.shape = sizes
        if self.count > len(self._data):
            self._data, self._diff = np.zeros((2, self.count), np.float32)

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
    layer = layer_class.__new__(layer_class)
    layer.blobs = blobs
    # pycaffe passes the layer's parameter, which a constructor of its own only hands on.
    code = getattr(layer_class.__init__, "__code__", None)
    layer.__init__(*[None] * bool(code and code.co_argcount > 1))
    return layer


def offer() -> None:
    """Make `import caffe` give this imitation, unless a module of that name is loaded."""
    if "caffe" in sys.modules:
        return
    caffe = _module(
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
        **dict.fromkeys(("set_mode_cpu", "set_mode_gpu", "set_device"), lambda *_: None),
    )
    sys.modules.update({"caffe._caffe": caffe, "caffe.proto.caffe_pb2": pb})


def _to_proto(array: Array) -> pb.BlobProto:
    array_to_blob(blob := pb.BlobProto(), array)
    return blob


def _module(name: str, **members: object) -> ModuleType:
    def missing(member: str) -> None:
        raise AttributeError(f"sparkdl gives layers {name}.{{{', '.join(members)}}}, not {member}")

    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members, __getattr__=missing)
    return module
