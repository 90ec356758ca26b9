"""Under bfloat16, which holds whole numbers only up to 256, blobs of whole numbers stay exact."""

import pytest
import torch

from tests.parity.layer_cases import pool, simple
from tests.parity.layers import one
from tests.support import make_net

#: Most of these would be rounded.
NUMBERS = torch.arange(1000.0)


def run(case, **inputs):
    """Its outputs. An input that is bfloat16 stands for the top of a convolution."""
    net = make_net(case.prototxt(), phase=case.phase)
    with torch.autocast("cpu", torch.bfloat16):
        return net.run(inputs, tuple(map(net.graph.find, net.graph.outputs)))


def rounded(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("options", ["", "axis: 1", "top_k: 2", "out_max_val: true"])
def test_argmax(options):
    (y,) = run(simple("ArgMax", options, (1000, 1000)), x=torch.eye(1000).bfloat16())
    assert y.flatten(1)[:, 0].tolist() == NUMBERS.tolist()


def test_a_pooling_mask():
    case = pool("kernel_size: 1", (1, 1, 25, 40), tops="y mask")
    mask, _ = run(case, x=rounded(1, 1, 25, 40))
    assert mask.flatten().tolist() == NUMBERS.tolist()


@pytest.mark.parametrize(
    "case",
    [
        simple("Reshape", "shape { dim: [-1, 10] }", (1000, 1)),
        simple("Flatten", "", (1000, 1)),
        simple("Slice", "", (1000, 1)),
        simple("Tile", "tiles: 1", (1000, 1)),
        simple("Power", "", (1000, 1)),
        simple("Scale", "", (1000, 1)),
        simple("Bias", "", (1000, 1)),
        simple("ReLU", "", (1000, 1)),
        simple("PReLU", "", (1000, 1)),
        simple("Reduction", "axis: 1", (1000, 1)),
        pool("kernel_size: 1", (1000, 1, 1, 1)),
        pool("pool: AVE kernel_size: 1", (1000, 1, 1, 1)),
    ],
    ids=lambda case: case.layers.split('"')[3],
)
def test_labels_pass_through(case):
    (y,) = run(case, x=NUMBERS.reshape(case.inputs["x"]))
    assert y.flatten().tolist() == NUMBERS.tolist()


@pytest.mark.parametrize(
    "case",
    [
        one("Concat", x=(1000, 1), w=(1000, 1)),
        simple("Eltwise", "operation: PROD", (1000, 1), w=(1000, 1)),
        simple("Eltwise", "coeff: [0, 1]", (1000, 1), w=(1000, 1)),
        simple("Scale", "axis: 0", (1000, 1), w=(1000, 1)),
    ],
    ids=["Concat", "PROD", "SUM", "Scale"],
)
def test_labels_that_meet_a_rounded_blob(case):
    (y,) = run(case, x=rounded(1000, 1), w=NUMBERS[:, None])
    assert y[:, -1].tolist() == NUMBERS.tolist()


def test_indices_choose_the_right_rows():
    (y,) = run(one("BatchReindex", x=(1000,), i=(1000,)), x=NUMBERS, i=NUMBERS.flip(0))
    assert y.tolist() == NUMBERS.flip(0).tolist()
    (y,) = run(one("Filter", x=(1000,), keep=(1000,)), x=NUMBERS, keep=rounded(1000))
    assert y.tolist() == NUMBERS.tolist()


def test_an_embedding_as_a_table_of_labels():
    case = simple("Embed", "num_output: 1 input_dim: 1000", (1000,))
    net = make_net(case.prototxt())
    net.params["it"][0].detach().copy_(NUMBERS.flip(0)[:, None])
    with torch.autocast("cpu", torch.bfloat16):
        assert net({"x": NUMBERS})["y"].flatten().tolist() == NUMBERS.flip(0).tolist()


def test_counts():
    (total,) = run(simple("Reduction", "", (999,)), x=rounded(999))
    assert total.item() == 999
    (flags,) = run(simple("Threshold", "", (1,)), x=rounded(1))
    assert (flags * 999).item() == 999


def test_accuracy_over_many_classes():
    case = one("Accuracy", x=(1000, 1000), label=(1000,))
    labels = NUMBERS.clone()
    labels[0] = 1
    (accuracy,) = run(case, x=torch.eye(1000).bfloat16(), label=labels)
    assert accuracy.item() == pytest.approx(0.999, abs=1e-6)


def test_batchnorms_running_sums_go_on_growing():
    net = make_net(simple("BatchNorm", "moving_average_fraction: 1").prototxt(), phase="TRAIN")
    for blob in net.params["it"]:
        blob.fill_(998)
    with torch.autocast("cpu", torch.bfloat16):
        net.run({"x": rounded(3, 4)}, (net.graph.find("y"),))
    means, variances, weight = net.params["it"]
    assert (means[0].item(), variances[0].item(), weight.item()) == (999, 998, 999)


def test_an_lstms_cell_goes_on_counting():
    """With all its gates open, the cell grows by 1 in each step."""
    options = "num_output: 1 expose_hidden: true bias_filler { value: 50 }"
    state = (1, 1, 1)
    case = simple("LSTM", options, (3, 1, 1), cont=(3, 1), h=state, c=state, tops="y hT cT")
    start = 256 * rounded(*state)
    cell, _, _ = run(case, x=rounded(3, 1, 1), cont=rounded(3, 1), h=rounded(*state), c=start)
    assert cell.item() == 259


def test_a_limit_that_bfloat16_cannot_hold():
    (y,) = run(simple("Clip", "min: 999 max: 3.4e38", (1,)), x=rounded(1))
    assert y.item() == 999


def test_stochastic_pooling_can_pick_every_value_of_a_large_window():
    case = pool("pool: STOCHASTIC global_pooling: true", (400, 1, 1, 1000), phase="TRAIN")
    x = rounded(400, 1, 1, 1000).requires_grad_()
    torch.manual_seed(0)
    (y,) = run(case, x=x)
    y.sum().backward()
    picks = x.grad.flatten(1).argmax(1)
    late = picks[picks > 512]
    assert set((late % 8).tolist()) == set(range(8))
