"""The part of pycaffe that builds nets and that Python layers use.

Import this in place of `caffe`. Importing it also makes `import caffe` give the same names.
"""

from sparkdl.models.caffe.formats.caffe_pb2 import TEST, TRAIN
from sparkdl.models.caffe.net import pycaffe as _pycaffe
from sparkdl.models.caffe.net.pycaffe import Layer, offer
from sparkdl.models.caffe.netspec.graph import to_proto
from sparkdl.models.caffe.netspec.namespaces import layers, params
from sparkdl.models.caffe.netspec.spec import NetSpec

__all__ = [
    "TEST",
    "TRAIN",
    "Layer",
    "NetSpec",
    "coord_map",
    "io",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "solver_count",
    "solver_rank",
    "to_proto",
]

_caffe = _pycaffe.imitation()
coord_map = _caffe.coord_map
io = _caffe.io
log = _caffe.log
net_spec = _caffe.net_spec
proto = _caffe.proto
set_device = _caffe.set_device
set_mode_cpu = _caffe.set_mode_cpu
set_mode_gpu = _caffe.set_mode_gpu
solver_count = _caffe.solver_count
solver_rank = _caffe.solver_rank
# A name of pycaffe's that is missing gets an error that lists those that are here.
__getattr__ = _caffe.__getattr__

_pycaffe.register_submodules(__name__)
offer()
