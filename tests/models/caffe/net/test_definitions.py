"""What Caffe 1.0 does not run on a CPU, against its definition. And the layers' refusals."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import LAYER_TYPES, OPTIONS_READ
from tests.parity.layer_cases import conv, pool, recurrent, simple
from tests.parity.layers import one, whole
from tests.support import input_layer, make_net, refusal

DOCS = (Path(__file__).parents[4] / "docs" / "caffe.md").read_text()
FORK_DOCS = (Path(__file__).parents[4] / "docs" / "forks.md").read_text()


def run(case, *values, **options):
    """The top, and the gradient of its sum for the first bottom."""
    inputs = [torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in values]
    y = make_net(case.prototxt(), **options)(dict(zip(case.inputs, inputs, strict=True)))["y"]
    y.sum().backward()
    return y.detach().numpy(), inputs[0].grad.numpy()


def test_clip():
    y, gradient = run(simple("Clip", "min: -1 max: 2", (5,)), [-3, -1, 0, 2, 4])
    assert (y.tolist(), gradient.tolist()) == ([-1, -1, 0, 2, 2], [0, 1, 1, 1, 0])


@pytest.mark.parametrize("beta", [1, 0.5])
def test_swish(beta):
    x = np.linspace(-3, 3, 7)
    y, gradient = run(simple("Swish", f"beta: {beta}", (7,)), x)
    sigmoid = 1 / (1 + np.exp(-beta * x))
    np.testing.assert_allclose(y, x * sigmoid, atol=1e-6)
    np.testing.assert_allclose(gradient, beta * y + sigmoid * (1 - beta * y), atol=1e-6)


@pytest.mark.parametrize("option", ["round_mode: FLOOR", "ceil_mode: false"])
def test_pooling_that_rounds_down(option):
    x = np.arange(25).reshape(1, 1, 5, 5)
    y, _ = run(pool(f"kernel_size: 2 stride: 2 {option}", x.shape), x)
    assert y.tolist() == [[[[6, 8], [16, 18]]]]


def test_stochastic_pooling():
    x = np.tile([[1, 3], [0, 4]], (4000, 1, 1, 1))
    case = pool("pool: STOCHASTIC kernel_size: 2", x.shape)
    assert run(case, x)[0][0].item() == pytest.approx(26 / 8)
    torch.manual_seed(0)
    y, gradient = run(case, x, phase="TRAIN")
    np.testing.assert_allclose(gradient.mean(0)[0], x[0, 0] / 8, atol=0.03)
    assert ((gradient * x).sum((1, 2, 3)) == y.ravel()).all()


def test_filter_passes_gradients_to_the_rows_that_it_keeps():
    y, gradient = run(one("Filter", x=(3,), keep=(3,)), [5, 6, 7], [1, 0, 2])
    assert (y.tolist(), gradient.tolist()) == ([5, 7], [1, 0, 1])


def test_layers_after_a_filter_take_an_empty_batch():
    rest = """layer { name: "r" type: "Reshape" bottom: "y" top: "r"
      reshape_param { shape { dim: [0, -1] } } }
    layer { name: "ip" type: "InnerProduct" bottom: "r" top: "ip"
      inner_product_param { num_output: 2 } }"""
    net = make_net(one("Filter", x=(3, 2, 2), keep=(3,)).prototxt() + rest)
    assert net({"x": torch.ones(3, 2, 2), "keep": torch.zeros(3)})["ip"].shape == (0, 2)


def test_dummy_data_draws_anew_for_each_batch():
    options = 'dummy_data_param { shape { dim: 9 } data_filler { type: "gaussian" } }'
    net = make_net(one("DummyData", options).prototxt())
    assert not torch.equal(net()["y"], net()["y"])


def test_an_lstm_goes_on_where_the_last_batch_ended():
    net = make_net(recurrent("LSTM", 'weight_filler { type: "xavier" }', (6, 2, 4)).prototxt())
    x, cont = torch.randn(6, 2, 4), torch.ones(6, 2)
    cont[0] = 0
    parts = [net({"x": x[at : at + 3], "cont": cont[at : at + 3]})["y"] for at in (0, 3)]
    torch.testing.assert_close(torch.cat(parts), net({"x": x, "cont": cont})["y"])


def test_a_block_for_another_type_of_layer_is_pointed_out(capsys):
    make_net(one("Sigmoid", "relu_param { negative_slope: 1 }", x=(2,)).prototxt())
    assert "a Sigmoid layer does not read relu_param" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (simple("Clip", "min: 1"), "needs both min and max"),
        (pool("kernel_size: 2 ceil_mode: true round_mode: FLOOR"), "disagree"),
        (simple("Reshape", "shape { dim: [5, -1] }"), "12 values do not fill 5 x -1"),
        (simple("Slice", "slice_point: 9", tops="a b"), "at most 4"),
        (simple("Eltwise", w=(4, 3)), "3 x 4 and 4 x 3"),
        (simple("Scale", w=(3,)), "does not match its first, 3 x 4, from axis 1"),
        (simple("Crop", "axis: 1", like=(3, 5)), "does not fit in 4"),
        (simple("Log", "base: 1"), "no logarithm to base 1"),
        (simple("Tile", "tiles: 2000000000"), "at most 2,147,483,647 values"),
        (simple("Embed", "num_output: 99999 input_dim: 99999"), "at most 2,147,483,647 values"),
        (simple("SPP", "pyramid_height: 9", (1, 1, 4, 4)), "too small for 8 x 8 bins"),
        (one("BatchNorm", "param { lr_mult: 1 }", x=(2, 2)), "put a Scale layer after it"),
        (simple("LSTM", "num_output: 2", cont=(4, 3)), "time x stream"),
        (simple("InfogainLoss", 'source: "h"', label=whole((3,), 4)), '"h" does not exist'),
        (conv("num_output: 1 kernel_size: 1 pad: 9", "Deconvolution"), "leaves nothing"),
        (conv("num_output: 1 kernel_size: 1 stride_h: 2"), "give both"),
        (conv("num_output: 1 kernel_size: 1 stride_h: 2", "Deconvolution"), "give both"),
        (pool("kernel_size: 2 kernel_h: 2 kernel_w: 2"), "give either kernel_size"),
        (simple("Scale", "num_axes: -2"), "num_axes must be 0 or more"),
        (one("ContrastiveLoss", x=(3, 2), w=(3, 2), label=(2,)), "one label for each pair"),
        (one("HingeLoss", x=(3, 2), label=(4,)), "needs 3 labels"),
        (one("MultiBoxLoss", x=(1,)), "supply it with sparkdl.register_layer"),
    ],
)
def test_refusals_name_the_layer_and_the_cause(case, expected):
    message = refusal(make_net, case.prototxt())
    assert 'layer "it"' in message
    assert expected in message


def test_a_dropout_ratio_of_1_is_refused_in_training():
    net = make_net(simple("Dropout", "dropout_ratio: 1", (1,)).prototxt(), phase="TRAIN")
    assert 'layer "it": dropout_ratio is 1' in refusal(net, {"x": [3]})


def test_embed_gives_zeros_for_padding():
    options = "num_output: 1 input_dim: 3 weight_filler { value: 5 }"
    (rows,) = make_net(simple("Embed", options, (2,)).prototxt())({"x": [0, -1]}).values()
    assert rows.tolist() == [[5], [0]]


@pytest.mark.parametrize(
    "case",
    [
        one("HingeLoss", x=(3, 2), label=(3, 2)),
        one("ContrastiveLoss", x=(3, 2), w=(3, 2), label=(6,)),
    ],
)
def test_labels_that_a_loss_does_not_read_are_pointed_out(case, capsys):
    make_net(case.prototxt())
    assert 'layer "it" reads only the first 3 of its' in capsys.readouterr().err


def test_an_index_out_of_range():
    net = make_net(simple("Embed", "num_output: 2 input_dim: 3", (1,)).prototxt())
    assert "index 3, but has 3 rows" in refusal(net, {"x": [3]})
    assert "index -2, but has 3 rows" in refusal(net, {"x": [-2]})


def test_transposed_columns_follow_a_given_batch_size():
    data = """layer { name: "d" type: "CoSData" top: "words" top: "label" cos_data_param {
      batch_size: 2
      top { type: INT_ARRAY channels: 5 sample_num_axes: 1 transpose: true }
      top { type: INT } } }"""
    assert make_net(data).input_shapes == {"words": (5, 2), "label": (2, 1, 1, 1)}
    net = make_net(data + input_layer("x", 1), inputShapes={"words": (5, 7)})
    assert net.input_shapes["label"] == (7, 1, 1, 1)


def rows_under(heading, page=DOCS):
    table = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [
        [re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:]]
        for row in re.findall(r"(?m)^\| `.*", table)
    ]


def test_the_docs_list_every_layer_with_its_options():
    rows = rows_under("Layers") + rows_under("Layers", FORK_DOCS)
    listed = {name: options for names, options, *_ in rows for name in names}
    assert listed == {name: OPTIONS_READ[name] for name in LAYER_TYPES}


def test_the_docs_list_every_solver_field():
    listed = [name for names, *_ in rows_under("Solver") for name in names]
    assert sorted(listed) == sorted(pb.SolverParameter.DESCRIPTOR.fields_by_name)
