from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

from sparkdl import Net
from sparkdl.cli.main import main
from tests.parity.solver_cases import NORMALIZED, RECURRENT
from tests.support import FIXTURES, assert_same_weights, make_solver, memory_layer, write_project

LRN = """layer { name: "lrn" type: "LRN" bottom: "pool" top: "pool" }
layer { name: "mean" type: "Pooling" bottom: "pool" top: "pool"
  pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "ip" """


def export(output):
    return main(["export", "-net", "net.prototxt", "-model", "m", "-output", output])


def test_each_format_gives_the_nets_outputs_at_another_batch_size(capsys):
    write_project(
        memory_layer(transform="scale: 0.01"), NORMALIZED.replace('layer { name: "ip"', LRN)
    )
    make_solver(modelPath="m").solve()
    x, net = torch.randn(7, 3, 8, 8), Net("net.prototxt", "m")
    expected = net({"data": x}, ["ip"])["ip"].detach()
    assert [export(name) for name in ("n.onnx", "n.pt2", "n.safetensors")] == [0, 0, 0]
    (found,) = onnxruntime.InferenceSession("n.onnx").run(["ip"], {"data": x.numpy()})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    torch.testing.assert_close(torch.export.load("n.pt2").module()(x), expected)
    assert load_file("n.safetensors")["conv.0"].shape == (4, 3, 3, 3)
    assert_same_weights(Net("net.prototxt", "n.safetensors"), net)
    assert export("n.onnx") == 1
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize("stage", ["version_1.stage", "version_2_module.stage"])
def test_a_saved_stage_and_one_of_its_submodules(stage):
    flags = ["export", "-model", str(FIXTURES / stage), "-output"]
    assert main([*flags, "n.onnx"]) == 0
    inputs = {"input0": np.float32([[1], [1]]), "input1": np.float32([[10], [10]])}
    assert onnxruntime.InferenceSession("n.onnx").run(None, inputs)[0].tolist() == [[35], [35]]
    assert main([*flags, "n.pt2"]) == 0
    program = torch.export.load("n.pt2").module()
    assert program(*map(torch.from_numpy, inputs.values())).tolist() == [[35], [35]]
    assert main([*flags, "n.safetensors", "-blobs", "model/module"]) == 0
    assert sorted(load_file("n.safetensors")) == ["model.module.bias", "model.module.weight"]


@pytest.mark.parametrize(
    ("output", "expected"), [("n.bin", "give -outputFormat"), ("n.pt2", "Set expose_hidden")]
)
def test_what_cannot_be_exported(capsys, output, expected):
    write_project(body=RECURRENT, data=memory_layer(transform="scale: 0.01"))
    make_solver(modelPath="m").solve()
    assert export(output)
    assert expected in capsys.readouterr().err
    assert not Path(output).exists()


def test_an_operation_that_onnx_lacks_is_named(capsys):
    layer = """layer { name: "odd" type: "Torch" bottom: "pool" top: "pool" torch_param {
      factory: "torch.nn:FractionalMaxPool2d" args: '{"kernel_size": 1, "output_size": 2}' } }
    layer { name: "ip" """
    write_project(
        memory_layer(transform="scale: 0.01"), NORMALIZED.replace('layer { name: "ip"', layer)
    )
    make_solver(modelPath="m").solve()
    assert export("n.onnx") == 1
    message = capsys.readouterr().err
    assert "no ONNX form" in message
    assert "fractional_max_pool2d" in message
    assert "\x1b" not in message
