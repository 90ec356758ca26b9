import pytest
import torch

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.net.fillers import fill

FAN_IN, FAN_OUT = 20 * 25, 60 * 25


def filled(**options):
    torch.manual_seed(0)
    return fill(torch.empty(60, 20, 5, 5), pb.FillerParameter(**options))


@pytest.mark.parametrize(
    ("options", "mean", "variance"),
    [
        ({"value": 3}, 3, 0),
        ({"type": "uniform", "min": 1, "max": 4}, 2.5, 9 / 12),
        ({"type": "gaussian", "mean": 1, "std": 0.5}, 1, 0.25),
        ({"type": "xavier"}, 0, 1 / FAN_IN),
        ({"type": "xavier", "variance_norm": "FAN_OUT"}, 0, 1 / FAN_OUT),
        ({"type": "msra"}, 0, 2 / FAN_IN),
        ({"type": "msra", "variance_norm": "AVERAGE"}, 0, 4 / (FAN_IN + FAN_OUT)),
    ],
)
def test_moments(options, mean, variance):
    blob = filled(**options)
    assert blob.mean().item() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert blob.var().item() == pytest.approx(variance, rel=0.03)


def test_xavier_is_uniform():
    assert filled(type="xavier").abs().max().item() == pytest.approx((3 / FAN_IN) ** 0.5, rel=0.01)


def test_sparse_keeps_that_many_weights_for_each_input():
    kept = filled(type="gaussian", sparse=6).count_nonzero(0).float().mean()
    assert kept.item() == pytest.approx(6, rel=0.1)


def test_positive_unitball_rows_sum_to_one():
    blob = filled(type="positive_unitball")
    assert blob.min() >= 0
    torch.testing.assert_close(blob.sum((1, 2, 3)), torch.ones(60))
