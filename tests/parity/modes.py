"""What the tests share that run the parity cases in other precisions, layouts and devices."""

import numpy as np
import torch

from tests.parity import recordings
from tests.parity.layer_cases import LAYER_CASES
from tests.parity.layers import Trial, agree

CPU = torch.device("cpu")
#: bfloat16 has 8 significant bits, so this is eight roundings of a blob's largest value.
BF16_TOLERANCE = 8 * 2**-8
#: The built-in layers that may round a float32 bottom.
MULTIPLYING = {"Convolution", "Deconvolution", "InnerProduct", "LSTM", "RNN"}


def make_trial(name, device="cpu"):
    return Trial(LAYER_CASES[name], recordings.load("layers", name), device)


def uses_autocast(trial):
    return any(layer.proto.type in MULTIPLYING for layer in trial.net.layers)


def check_results(name, results, expected, rounded=False):
    """`rounded` allows the errors of bfloat16. Otherwise the results must be Caffe's."""
    assert results
    for key, ours in results.items():
        if rounded:
            _nearly_agree(f"{name}, {key}", ours, expected[key])
        else:
            agree(f"{name}, {key}", ours, expected[key])


def _nearly_agree(what, ours, theirs):
    ours = ours.detach().float().numpy()
    assert ours.shape == theirs.shape, what
    # The maximum of an empty window is the lowest value of its type, and sets no scale.
    largest = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=0)
    np.testing.assert_allclose(
        ours, theirs, rtol=2**-8, atol=BF16_TOLERANCE * largest + 1e-6, err_msg=what
    )
