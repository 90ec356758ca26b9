"""Averages never use the two forms of torch's avg_pool2d whose gradients are wrong."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parity.layer_cases import LAYER_CASES
from tests.parity.modes import make_trial

AVERAGING = [
    name
    for name, case in LAYER_CASES.items()
    if "pool: AVE" in case.layers or "WITHIN_CHANNEL" in case.layers
]


class BackwardPasses(TorchDispatchMode):
    """Records the padding, ceil_mode and count_include_pad of each backward pass of avg_pool2d."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.avg_pool2d_backward.default:
            self.seen.append(args[4:7])
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", AVERAGING)
def test_the_faulty_kernels_are_avoided(name):
    trial = make_trial(name)
    total = trial.weighted_sum(trial.forward(trial.inputs))
    with BackwardPasses() as passes:
        total.backward()
    assert passes.seen
    for padding, ceil_mode, count_include_pad in passes.seen:
        assert not any(padding), "CUDA's channels-last kernel would misplace the gradient"
        assert not (ceil_mode and count_include_pad), "the compiler would divide by too much"
