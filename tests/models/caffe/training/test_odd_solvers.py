"""Odd solvers and nets that Caffe 1.0 trains. The expected weights are the ones that it gave."""

from pathlib import Path

import numpy as np
import pytest

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import array_to_blob
from sparkdl.models.caffe.formats.models import SavedLayer, serialize_model
from tests.support import input_layer, make_solver, refusal, write_project

ONES = """layer { name: "x" type: "DummyData" top: "x"
  dummy_data_param { shape { dim: [1, 2] } data_filler { value: 1 } } }"""
DENSE = """layer { name: "ip" type: "InnerProduct" bottom: "x" top: "y"
  inner_product_param { num_output: 1 weight_filler { value: 1 } } }"""
SUM = DENSE + 'layer { type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }'
SQUARE = (
    DENSE + 'layer { type: "Power" bottom: "y" top: "l" loss_weight: 1 power_param { power: 2 } }'
)
PLAIN = {"base_lr": 0.1, "momentum": None, "weight_decay": None, "max_iter": 3}


def write(body=SUM, data=ONES, **settings):
    write_project(data, body, records=0, **PLAIN | settings)


def trained(**settings):
    """The values of all the tensors, in order."""
    solver = make_solver(**settings)
    solver.solve()
    return [value for tensor in solver.net.parameters() for value in tensor.flatten().tolist()]


@pytest.mark.parametrize(
    ("settings", "weight", "warning"),
    [
        ({"base_lr": None}, 1, "it sets no base_lr"),
        ({"base_lr": -0.1}, 1.3, "base_lr is negative"),
        ({"gamma": "nan"}, 0.7, "gamma has no effect"),
        ({"delta": -1}, 0.7, "delta has no effect"),
        ({"clip_gradients": "nan"}, 0.7, "nothing is clipped"),
        ({"display": -2}, 0.7, "display is -2, which acts as 2"),
        ({"max_iter": -1}, 1, "max_iter is -1, which acts as 0"),
        ({"test_interval": -1}, 0.7, "test_interval is -1"),
        ({"test_interval": 1, "test_iter": -1}, 0.7, "test_iter is -1"),
        ({"regularization_type": '"none"'}, 0.7, "no effect without weight_decay"),
        ({"lr_policy": '"step"', "stepsize": 2}, 0.8, "gamma is 0"),
        ({"lr_policy": '"step"', "stepsize": 1, "gamma": -0.5}, 0.925, "gamma is -0.5"),
        ({"lr_policy": '"step"', "stepsize": -2, "gamma": 0.5}, 0.6, "stepsize is negative"),
        ({"lr_policy": '"exp"'}, 0.9, "gamma is 0"),
        ({"lr_policy": '"multistep"', "stepvalue": 2}, 0.8, "gamma is 0"),
        ({"lr_policy": '"inv"', "gamma": -0.1, "power": 0.5}, 0.6828, "raises the rate"),
        ({"body": SQUARE, "type": '"Adam"', "momentum": 1.5}, 0.6951, "momentum is 1.5"),
        ({"body": SQUARE, "type": '"Adam"', "momentum": -0.5}, 0.7384, "momentum is -0.5"),
        ({"body": SQUARE, "type": '"Adam"', "momentum2": 1}, 1, "momentum2 is 1"),
        ({"body": SQUARE, "type": '"Adam"', "delta": -0.01}, 0.709, "delta is -0.01"),
        ({"body": SQUARE, "type": '"AdaDelta"', "momentum": 1}, 0.376, "momentum is 1"),
    ],
)
def test_odd_settings_train_as_in_caffe_with_a_warning(settings, weight, warning, capsys):
    write(**settings)
    assert trained() == pytest.approx([weight, weight, weight - 1], abs=1e-4)
    assert warning in capsys.readouterr().err


def test_a_negative_snapshot_interval_counts_as_its_size():
    write(snapshot=-2, snapshot_after_train="false")
    trained()
    assert [path.name for path in Path().glob("*.solverstate")] == ["snap_iter_2.solverstate"]


@pytest.mark.parametrize(("policy", "message"), [(None, "no lr_policy"), ('"poly"', "a max_iter")])
def test_a_run_of_no_iterations_needs_no_rate(policy, message):
    write(lr_policy=policy, max_iter=0)
    assert trained() == [1, 1, 0]
    assert message in refusal(make_solver().step)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_lr": "nan"}, "base_lr is not a number"),
        ({"type": '"Adam"', "momentum2": 2}, "momentum2 is 2"),
        ({"test_interval": -1, "test_iter": 1}, "test_interval is -1"),
        ({"lr_policy": '"inv"', "gamma": -3, "power": 0.5}, "Check gamma and power"),
    ],
)
def test_settings_that_fail_in_caffe_or_give_nan(settings, message):
    write(**settings)
    assert message in refusal(trained)


def test_a_net_with_no_loss_only_decays(capsys):
    write(DENSE, weight_decay=0.5)
    assert trained() == pytest.approx([0.8574, 0.8574, 0], abs=1e-4)
    assert "its layers run but learn nothing" in capsys.readouterr().err


def test_a_net_with_no_loss_gathers_statistics():
    threes = ONES.replace("[1, 2]", "[2, 1]").replace("value: 1", "value: 3")
    write('layer { name: "bn" type: "BatchNorm" bottom: "x" top: "y" }', threes)
    assert trained() == pytest.approx([8.991, 0, 2.997], abs=1e-4)


def test_a_deploy_net_does_not_train():
    write(DENSE, input_layer("x", 1, 2))
    assert "A deploy net has none" in refusal(make_solver)


def test_a_top_that_is_read_may_have_too_many_loss_weights(capsys):
    reader = 'layer { type: "TanH" bottom: "y" top: "z" }'
    write(DENSE.replace('top: "y"', 'top: "y" loss_weight: [2, 3]') + reader)
    assert trained() == pytest.approx([0.4, 0.4, -0.6])
    assert "more loss_weight than tops" in capsys.readouterr().err


def test_a_top_that_is_read_may_be_the_only_one_with_a_loss_weight():
    parts = """layer { type: "Slice" bottom: "y" top: "a" top: "b" loss_weight: 2 }
    layer { type: "TanH" bottom: "a" top: "z" }"""
    write(DENSE.replace("num_output: 1", "num_output: 2") + parts)
    assert trained() == pytest.approx([0.4, 0.4, 1, 1, -0.6, 0])


@pytest.mark.parametrize(
    ("iteration", "first", "expected"),
    [(None, [[1, 1]], [1.7, 2.7, 3.7]), (1, [1, 1], [2, 3, 4])],
)
def test_a_state_with_no_iteration_or_a_flat_history_resumes(iteration, first, expected):
    layer = SavedLayer(pb.LayerParameter(name="ip"), [np.float32([[3, 4]]), np.float32([5])])
    Path("m").write_bytes(serialize_model("n", [layer], as_hdf5=False))
    state = pb.SolverState(iter=iteration, learned_net="m")
    for values in (first, [1]):
        array_to_blob(state.history.add(), np.float32(values))
    Path("state").write_bytes(state.SerializeToString())
    write(momentum=0.5)
    assert trained(snapshotStateFile="state") == pytest.approx(expected)
