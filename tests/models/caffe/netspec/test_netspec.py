"""What tests/parity/test_netspecs.py cannot ask of Caffe 1.0: imports, extras, and running nets."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sparkdl import Config, Net, Solver, caffe
from sparkdl.caffe import NetSpec
from sparkdl.caffe import layers as L
from sparkdl.caffe import params as P
from tests.parity.netspec_cases import NETSPEC_CASES
from tests.support import refusal, write_lmdb

PAGE = Path(__file__).parents[4] / "docs" / "python.md"


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("package", ["caffe", "sparkdl.caffe"])
def test_every_way_to_import_works_without_torch(package):
    first = "import sparkdl.caffe" if package == "caffe" else ""
    run_python(f"""{first}
from {package}.proto.caffe_pb2 import NetParameter
from {package}.proto import caffe_pb2
from {package}.coord_map import crop
from {package}.io import array_to_blobproto
from {package}.net_spec import Top, Function, assign_proto
from {package}.net_spec import *
from {package} import layers as L, params as P, NetSpec, to_proto, Layer, TRAIN, solver_rank
import {package} as caffe
import sys
assert isinstance(caffe.to_proto(layers.Input()), NetParameter)
assert isinstance(L.Input(), Top) and caffe.net_spec.NetSpec is NetSpec
assert not {{"torch", "pyspark"}} & set(sys.modules)
""")


def test_a_caffe_that_is_loaded_already_stays():
    run_python("""
import sys, types
other = sys.modules["caffe"] = types.ModuleType("caffe")
from sparkdl import caffe
assert caffe.layers.Input().to_proto().layer and caffe.proto.caffe_pb2.TEST == 1
assert [name for name in sys.modules if name.startswith("caffe")] == ["caffe"]
assert sys.modules["caffe"] is other
""")


def test_both_modules_have_the_same_names():
    offered = {name for name in vars(sys.modules["caffe"]) if not name.startswith("_")}
    assert offered == set(caffe.__all__)
    with pytest.raises(AttributeError, match=r"NetSpec.*not SGDSolver"):
        _ = caffe.SGDSolver


def small_spec():
    n = NetSpec()
    n.data = L.Input(shape={"dim": [1, 2]})
    n.ip = L.InnerProduct(n.data, num_output=3, axis=1)
    n.prob = L.Softmax(n.ip)
    return n


def test_a_spec_lists_updates_and_deletes_its_tops():
    n = small_spec()
    assert n.keys() == list(n) == ["data", "ip", "prob"]
    assert n.vals() == [n.data, n.ip, n.prob]
    n.update("ip", {"num_output": 5, "bias_term": False})
    del n["prob"]
    del n.data
    assert "ip" in n
    assert "data" not in n
    assert not hasattr(n, "prob")
    first, second = n.to_proto().layer
    assert first.name == "Input1"
    assert str(second.inner_product_param) == "num_output: 5\nbias_term: false\naxis: 1\n"
    with pytest.raises(KeyError, match=r'^the NetSpec has no top "prob"'):
        del n["prob"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))])
def test_a_copy_is_independent(clone):
    n = small_spec()
    other = clone(n)
    assert other.to_proto() == n.to_proto()
    other.update("ip", {"num_output": 5})
    assert other.to_proto() != n.to_proto()


def test_a_notebook_finds_no_display_hooks():
    assert not any(hasattr(each, "_repr_html_") for each in (L, P, P.Pooling, small_spec()))


def test_what_pycaffe_drops_silently_is_refused():
    assert "num_output takes a whole number" in refusal(L.InnerProduct(num_output={}).to_proto)
    assert "give 0 or more" in refusal(L.Input, ntop=-1)


def test_an_empty_list_sets_nothing():
    assert L.Convolution(param=[], pad=[]).to_proto() == L.Convolution().to_proto()


@pytest.mark.parametrize(
    ("name", "output", "shape"),
    [
        ("resnet", "prob", (2, 10)),
        ("fcn", "score", (1, 21, 50, 70)),
        ("lstm", "predict", (4, 2, 30)),
        ("deep", "Eltwise1000", (1, 2)),
    ],
)
def test_a_net_runs(name, output, shape):
    net = Net(NETSPEC_CASES[name].run())
    inputs = {blob: torch.ones(size) for blob, size in net.input_shapes.items()}
    assert net(inputs)[output].shape == shape


def test_a_net_with_a_source_class_trains():
    write_lmdb("db")
    Path("net.prototxt").write_text(str(NETSPEC_CASES["caffe_on_spark"].run()))
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 2 solver_mode: CPU'
    )
    solver = Solver(Config(protoFile="solver.prototxt", modelPath="net.caffemodel"))
    before = solver.net.params["ip"][0].clone()
    solver.step(2)
    assert not torch.equal(solver.net.params["ip"][0], before)


@pytest.mark.parametrize(
    ("widen", "offsets"),
    [
        (lambda x: L.Convolution(x, kernel_h=3, kernel_w=1, pad_h=3, pad_w=1), [2, 1]),
        (lambda x: L.Pooling(x, pooling_param={"kernel_size": 3, "pad": 2}), [1]),
        (L.ReLU, [0]),
    ],
)
def test_a_crop_reads_the_spellings_that_pycaffe_cannot(widen, offsets):
    x = L.Input()
    options = caffe.coord_map.crop(widen(x), x).to_proto().layer[-1].crop_param
    assert (options.axis, options.offset) == (2, offsets)


def test_a_crop_walks_a_deep_net_with_many_paths():
    x = data = L.Input()
    for _ in range(2000):
        x = L.Eltwise(x, L.ReLU(x))
    cropped = caffe.coord_map.crop(L.Convolution(x, kernel_size=1, pad=3), data)
    assert cropped.fn.params["crop_param"]["offset"] == [3]


def test_a_crop_refuses_what_it_cannot_map():
    x = L.Input()
    crop = caffe.coord_map.crop
    assert "given 'data'" in refusal(crop, x, "data")
    assert "needs its kernel_size" in refusal(crop, L.Convolution(x), x)
    assert "one blob" in refusal(crop, L.Pooling(x, global_pooling=True), x)


def test_the_example_in_the_docs():
    code = re.search("## NetSpec\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    variables = {}
    exec(code, variables)
    assert variables["net"]({"data": torch.zeros(1, 1, 28, 28)})["prob"].shape == (1, 10)
    assert Net("deploy.prototxt").params.keys() == {"conv1", "ip1"}
