"""Layers that share a name. The values are those that Caffe 1.0 gave, where it keeps them apart."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl import Net
from sparkdl.cli import export
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import array_to_blob
from sparkdl.models.caffe.formats.models import parse_model
from sparkdl.models.caffe.formats.namesakes import distinct_names
from sparkdl.models.caffe.formats.weight_files import serialize_safetensors
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.support import assert_same_weights, input_layer, make_net, make_solver, write_project

INPUT = input_layer("x", 1, 2)
ONES = """layer { name: "x" type: "DummyData" top: "x"
  dummy_data_param { shape { dim: [1, 2] } data_filler { value: 1 } } }"""
SHARED = 'param { name: "w" } param { name: "b" }'
RELU = 'layer { name: "ip" type: "ReLU" bottom: "a" top: "a" }'
MIXED_UP = "an earlier layer has the same name, but other weights"
in_each_format = pytest.mark.parametrize("as_hdf5", [False, True])


def dense(top, value=0, options="", name="ip"):
    return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "x" top: "{top}" {options}
      inner_product_param {{ num_output: 1 weight_filler {{ value: {value} }} }} }}"""


def outputs(net):
    return {name: top.item() for name, top in net({"x": [[1, 2]]}).items()}


def save(text, as_hdf5):
    path = "m.h5" if as_hdf5 else "m.caffemodel"
    Path(path).write_bytes(model_bytes(make_net(INPUT + text), as_hdf5))
    return path


def write_caffes_model(*layers):
    """Each of `layers` is the top and the arrays of a layer called "ip"."""
    model = pb.NetParameter(name="n")
    for top, *arrays in layers:
        saved = model.layer.add(name="ip", top=[top])
        for array in arrays:
            array_to_blob(saved.blobs.add(), np.float32(array))
    Path("caffes").write_bytes(model.SerializeToString())


def test_an_alias_is_never_another_layers_name():
    assert distinct_names(["a", "a", "a#2", "a", "", ""]) == ["a", "a#3", "a#2", "a#4", "", "#2"]


def test_layers_that_share_all_their_weights_count_as_one(capsys):
    net = make_net(INPUT + dense("a", 1, SHARED) + dense("b", 2, SHARED))
    assert outputs(net) == {"a": 3, "b": 3}
    assert list(net.params) == ["ip"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["ip", ""])
def test_layers_with_weights_of_their_own_are_kept_apart(name, capsys):
    text = INPUT + dense("a", 1, name=name) + dense("b", 2, name=name)
    make_net(text)
    net = make_net(text)
    assert outputs(net) == {"a": 3, "b": 6}
    assert net.params[name][0].tolist() == [[1, 1]]
    assert net.params[f"{name}#2"][0].tolist() == [[2, 2]]
    assert capsys.readouterr().err.count(MIXED_UP) == 1


def test_layers_that_share_only_some_weights_are_pointed_out(capsys):
    net = make_net(INPUT + dense("a", 1, 'param { name: "w" }') + dense("b", 2, SHARED))
    assert list(net.params) == ["ip", "ip#2"]
    assert MIXED_UP in capsys.readouterr().err


def test_the_layer_with_weights_keeps_the_name():
    relu = 'layer { name: "ip" type: "ReLU" bottom: "x" top: "x" }'
    assert list(make_net(INPUT + relu + dense("a")).params) == ["ip"]


@in_each_format
@pytest.mark.parametrize("name", ["ip", ""])
def test_a_model_gives_each_layer_its_own_weights_back(name, as_hdf5):
    numbers = range(1, 12)
    path = save("".join(dense(f"y{each}", each, name=name) for each in numbers), as_hdf5)
    renamed = "".join(dense(f"z{each}", name=name) for each in numbers)
    net = make_net(INPUT + renamed, weights=path)
    assert outputs(net) == {f"z{each}": 3 * each for each in numbers}


@in_each_format
@pytest.mark.parametrize(("top", "expected"), [("a", 3), ("b", 6), ("other", 6)])
def test_one_layer_takes_the_weights_with_its_top_or_else_the_last(top, expected, as_hdf5, capsys):
    path = save(dense("a", 1) + dense("b", 2), as_hdf5)
    assert outputs(make_net(INPUT + dense(top), weights=path)) == {top: expected}
    assert f"It takes number {expected // 3}." in capsys.readouterr().err


def test_safetensors_remember_which_layer_is_which():
    model = parse_model(Path(save(dense("a", 1) + dense("b", 2), False)).read_bytes(), "m")
    Path("m.safetensors").write_bytes(serialize_safetensors(model))
    assert outputs(make_net(INPUT + dense("b"), weights="m.safetensors")) == {"b": 6}


def test_caffes_model_has_an_entry_for_every_layer():
    write_caffes_model(("a", [[3, 4]], [5]), ("a",), ("b", [[6, 7]], [8]))
    net = make_net(INPUT + dense("a") + RELU + dense("b"), weights="caffes")
    assert outputs(net) == {"a": 16, "b": 28}


def test_a_layer_that_the_model_lacks_is_reported_as_fresh():
    write_caffes_model(("b", [[3, 4]], [5]))
    net = make_net(INPUT + dense("a", 1) + dense("b"), weights="caffes")
    assert outputs(net) == {"a": 3, "b": 16}
    assert (net.load_report.fresh, net.load_report.loaded) == (["ip"], ["ip#2"])


def test_a_model_has_no_empty_entry_under_the_name_of_a_layer_with_weights():
    saved = pb.NetParameter.FromString(Path(save(dense("a") + RELU, False)).read_bytes())
    assert [len(layer.blobs) for layer in saved.layer if layer.name == "ip"] == [2]


def write_twins(second="", **settings):
    body = dense("a", 1, f"loss_weight: 1 {second}") + dense("b", 2, "loss_weight: 2")
    solver = {"base_lr": 0.1, "momentum": None, "weight_decay": None, "max_iter": 3}
    write_project(ONES, body, records=0, **solver | settings)


@pytest.mark.parametrize(
    ("rule", "scores"), [("", {"a": 1.1, "b": 2.2}), ("include { phase: TRAIN }", {"b": 2.2})]
)
def test_training_gives_caffes_weights_and_the_test_net_uses_them(rule, scores):
    write_twins(rule, test_iter=1, test_interval=3)
    solver = make_solver()
    solver.solve()
    assert solver.net.params["ip"][0][0].tolist() == pytest.approx([0.7, 0.7])
    assert solver.net.params["ip#2"][0][0].tolist() == pytest.approx([1.4, 1.4])
    found = {name: value for name, (value,) in solver.history[-1]["validation"].items()}
    assert found == pytest.approx(scores)


@pytest.mark.parametrize(("kind", "ending"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_resuming_equals_an_unbroken_run(kind, ending):
    write_twins(momentum=0.5, snapshot=2, snapshot_format=kind)
    unbroken = make_solver()
    unbroken.solve()
    resumed = make_solver(snapshotStateFile=f"snap_iter_2.solverstate{ending}")
    assert resumed.iter == 2
    resumed.solve()
    assert_same_weights(resumed.net, unbroken.net)


def test_each_torch_module_of_one_name_has_its_own_weights_and_parts():
    Path("mine.py").write_text(
        "from torch import nn\n\ndef make():\n    return nn.Sequential(nn.Linear(2, 1))"
    )
    layer = """layer {{ name: "m" type: "Torch" bottom: "x" top: "{}"
      torch_param {{ factory: "mine.make" }} }}"""
    text = INPUT + layer.format("a") + layer.format("b")
    net = make_net(text)
    Path("m.h5").write_bytes(model_bytes(net, as_hdf5=True))
    expected = outputs(net)
    parts = make_net(text, weights="m.h5")({"x": [[1, 2]]}, blobs=["m#2/0", "m/0"])
    assert [part.item() for part in parts.values()] == [expected["b"], expected["a"]]
    assert expected["a"] != expected["b"]


def test_exports_have_the_weights_of_every_layer():
    model = save(dense("a", 1) + RELU + dense("b", 2), False)
    Path("net.prototxt").write_text(INPUT + dense("a") + RELU + dense("b"))
    for output in ("m.safetensors", "m.pt2"):
        export.run(["-net", "net.prototxt", "-model", model, "-output", output])
    assert outputs(Net("net.prototxt", weights="m.safetensors")) == {"a": 3, "b": 6}
    tops = torch.export.load("m.pt2").module()(torch.tensor([[1.0, 2.0]] * 2))
    assert [top[0].item() for top in tops] == [3, 6]


@in_each_format
def test_real_caffe_loads_our_model(caffe, as_hdf5):
    model = save(dense("a", 2, SHARED) + RELU + dense("b", 2, SHARED), as_hdf5)
    Path("net.prototxt").write_text(INPUT + dense("a", 0, SHARED) + RELU + dense("b", 0, SHARED))
    program = f"""import caffe
net = caffe.Net("net.prototxt", caffe.TEST, weights="{model}")
net.blobs["x"].data[...] = [[1, 2]]
net.forward()
print(net.blobs["a"].data.item(), net.blobs["b"].data.item())"""
    assert subprocess.check_output([caffe / "bin/python", "-c", program]).split() == [b"6.0"] * 2
