import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl import Net
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.support import (
    BODY,
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    input_layer,
    make_net,
    memory_layer,
    refusal,
    write_project,
)

INPUTS = input_layer("data", 2, 3, 8, 8) + input_layer("label", 2)
X = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


def layer(kind, bottoms="x", tops="y", options="", name="it"):
    blobs = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {options} }}\n'


def dense(name, bottom, outputs, options=""):
    options += f' inner_product_param {{ num_output: {outputs} weight_filler {{ type: "msra" }} }}'
    return layer("InnerProduct", bottom, name, options, name)


def test_outputs_and_chosen_blobs():
    net = make_net(INPUTS + BODY)
    assert list(net({"data": X, "label": [0, 2]})) == ["accuracy", "loss"]
    ran = []
    for each in net.layers:
        each.register_forward_hook(lambda module, *_: ran.append(module.proto.name))
    conv = net({"data": X.numpy()}, blobs=["conv"])["conv"]
    assert ran == ["conv", "relu"]
    assert conv.is_contiguous()
    torch.testing.assert_close(conv, torch.conv2d(X, *net.params["conv"]).relu())


def test_params_are_live_and_inputs_get_gradients():
    net, x = make_net(INPUTS + BODY), X.clone().requires_grad_()
    net({"data": x}, blobs=["ip"])["ip"].sum().backward()
    assert x.grad.abs().sum() > 0
    with torch.no_grad():
        net.params["ip"][0].zero_()
        net.params["ip"][1].fill_(2)
    assert net({"data": x}, blobs="ip")["ip"].tolist() == [[2, 2, 2]] * 2


def test_in_place_layers_change_neither_inputs_nor_other_readers():
    text = input_layer("x", 2, 3) + layer("ReLU", "x", "x", name="first") + dense("h", "x", 9)
    net = make_net(text + layer("Split", "h", "before", name="s") + layer("ReLU", "h", "h"))
    x = torch.tensor([[-1.0, 2, 3], [4, -5, 6]])
    blobs = net({"x": x}, blobs=["before", "h"])
    assert x.min() == -5
    assert blobs["before"].min() < 0
    assert torch.equal(blobs["h"], blobs["before"].relu())


@pytest.mark.parametrize(
    ("rules", "options", "kept"),
    [
        ("include { phase: TRAIN }", {}, False),
        ("include { phase: TRAIN }", {"phase": "TRAIN"}, True),
        ('include { stage: ["a", "b"] }', {"stages": ["a"]}, False),
        ('include { stage: ["a", "b"] }', {"stages": ["b", "a"]}, True),
        ('include { stage: "a" } include { stage: "bb" }', {"stages": "bb"}, True),
        ('include { not_stage: "a" }', {"stages": ["a"]}, False),
        ("include { min_level: 1 max_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ("exclude { phase: TEST }", {}, False),
        ("exclude { min_level: 1 }", {}, True),
    ],
)
def test_rules_choose_the_layers(rules, options, kept):
    net = make_net(input_layer("x", 1) + layer("ReLU", options=rules), **options)
    assert list(net({"x": [1.0]})) == ["y" if kept else "x"]


def test_train_and_eval_switch_dropout():
    text = input_layer("x", 1) + layer("Dropout", options="dropout_param { dropout_ratio: 0.75 }")
    net, ones = make_net(text, phase="TRAIN"), {"x": torch.ones(20000)}
    dropped = net(ones)["y"]
    assert set(dropped.tolist()) == {0, 4}
    assert dropped.mean().item() == pytest.approx(1, abs=0.1)
    assert torch.equal(net.eval()(ones)["y"], ones["x"])


def test_sharing():
    first = input_layer("x", 1, 2) + dense("a", "x", 3, 'param { name: "w" lr_mult: 1 }')
    loose = make_net(first + dense("b", "a", 2, 'param { name: "w" share_mode: PERMISSIVE }'))
    assert len(list(loose.parameters())) == 3
    assert torch.equal(loose.params["a"][0].view(2, 3), loose.params["b"][0])
    assert "is 3 x 2, but needs 2 x 3" in refusal(
        make_net, first + dense("b", "a", 2, 'param { name: "w" }')
    )
    assert "lr_mult differ" in refusal(
        make_net, first + dense("b", "x", 3, 'param { name: "w" lr_mult: 2 }')
    )


def blob(*shape):
    values = list(range(1, np.prod(shape) + 1))
    return f"blobs {{ shape {{ dim: {list(shape)} }} data: {values} }}"


@pytest.mark.parametrize(
    ("kind", "options", "expected", "warning"),
    [
        (
            "InnerProduct",
            f"{blob(4)} {blob(1, 2)} inner_product_param {{ num_output: 2 }}",
            [6, 13],
            "its blob of 4 in the prototxt is read as 2 x 2",
        ),
        (
            "InnerProduct",
            f"{blob(1, 2)} {blob(1)} param {{}} param {{}} "
            'inner_product_param { num_output: 1 bias_term: false weight_filler { type: "?" } }',
            [5],
            "2 blobs for 1 tensor",
        ),
        ("ReLU", f"{blob(1)} param {{}}", [1, 2], "1 blob for 0 tensors"),
    ],
)
def test_weights_in_the_prototxt_give_caffes_values(kind, options, expected, warning, capsys):
    net = make_net(input_layer("x", 1, 2) + layer(kind, options=options))
    assert net({"x": [[1, 2]]})["y"].tolist() == [expected]
    assert warning in capsys.readouterr().err


def test_copies_and_double_precision():
    net = make_net(INPUTS + DROPOUT_BODY)
    expected = net({"data": X}, blobs=["ip"])["ip"]
    for other in (copy.deepcopy(net).double(), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(other({"data": X}, blobs=["ip"])["ip"].float(), expected)


def test_a_training_net_builds_without_its_data():
    write_project()
    opened = Net("net.prototxt")
    Path("m.caffemodel").write_bytes(model_bytes(opened, as_hdf5=False))
    shutil.rmtree("db")
    assert "inputShapes" in refusal(Net, "net.prototxt")
    assert Net("net.prototxt", inputShapes={"data": (5, 3, 8, 8)}).params["ip"][0].shape == (3, 36)
    assert make_net(memory_layer() + BODY).params["ip"][0].shape == (3, 36)
    loaded = Net("net.prototxt", weights="m.caffemodel")
    assert_same_weights(loaded, opened)
    assert torch.equal(*(net({"data": X}, blobs=["ip"])["ip"] for net in (loaded, opened)))


@pytest.mark.parametrize("head", [INPUTS, data_layer()])
def test_weights_of_the_wrong_shape(head):
    Path("old.caffemodel").write_bytes(model_bytes(make_net(INPUTS + BODY), as_hdf5=False))
    Path("net.prototxt").write_text(head + BODY.replace("num_output: 3", "num_output: 5"))
    message = refusal(Net, "net.prototxt", weights="old.caffemodel")
    assert (
        'layer "ip": the weights in old.caffemodel are 3 x 36, but this layer needs 5 x 36'
        in message
    )
    assert message.endswith("rename the layer.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            layer("Relu"),
            'line 2, layer "it": the layer type "Relu" is unknown. Did you mean "ReLU"?',
        ),
        (layer("ReLU", "xx"), 'has its bottom "xx" as a top. Did you mean "x"?'),
        (layer("ReLU", "x x"), "it has 2 bottoms, but ReLU takes 1"),
        (layer("ReLU", name="a") + layer("TanH"), 'its top "y" is already a top of layer "a"'),
        (layer("ReLU", options="loss_weight: [1, 2]"), "once for each top"),
        (layer("ReLU", options="param {}"), "1 param block for 0 tensors"),
        (layer("ReLU", options="include {} exclude {}"), "include and exclude"),
        (layer("Convolution", options="convolution_param { num_output: 1 }"), "needs kernel_size"),
        (
            layer("Convolution", options="convolution_param { num_output: 1 kernel_size: 9 }"),
            "its kernel covers 9 x 9, but its input is only 4 x 4",
        ),
        (
            layer("Pooling", options="pooling_param { kernel_size: 2 pad: 2 }"),
            "pad must be smaller",
        ),
        (layer("SoftmaxWithLoss", "x x"), "needs 32 labels, but its labels are 2 x 3 x 4 x 4"),
        (dense("a", "x", 2) + layer("Concat", "a x"), "its bottoms are 2 x 2 and 2 x 3 x 4 x 4"),
        (dense("a", "x", 2**30), "a blob holds at most 2,147,483,647 values"),
        (dense("a", "x", 2).replace("msra", "xaiver"), 'Did you mean "xavier"?'),
    ],
)
def test_bad_net(text, message):
    Path("net.prototxt").write_text(input_layer("x", 2, 3, 4, 4) + text)
    assert message in refusal(Net, "net.prototxt")


def test_bad_calls():
    net = make_net(INPUTS + BODY)
    assert "needs the input label" in refusal(net, {"data": X})
    assert 'Did you mean "data"?' in refusal(net, {"dta": X})
    assert 'no blob "pol". Did you mean "pool"?' in refusal(net, {"data": X}, blobs=["pol"])
    assert 'a layer, whose top is "conv"' in refusal(net, {"data": X}, blobs=["relu"])
    assert "give the inputs by name" in refusal(net, X)
    assert 'layer "loss": it got the label 3' in refusal(net, {"data": X, "label": [0, 3]})
    larger = {"data": np.zeros((2, 3, 12, 12))}
    assert "its weights are 3 x 36, but a bottom of 2 x 4 x 5 x 5" in refusal(net, larger, ["ip"])
