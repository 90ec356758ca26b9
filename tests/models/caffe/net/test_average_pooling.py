"""Averages never use the two forms of torch's avg_pool2d whose gradients are wrong."""

import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparkdl.models.caffe.net.exporting import Exported, onnx_bytes, program_bytes
from tests.parity.layer_cases import LAYER_CASES
from tests.parity.layers import agree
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


@pytest.mark.parametrize("name", ["pool_ave", "pool_ave_overhanging", "pool_global"])
def test_exported_averages_are_caffes(name):
    runtime = pytest.importorskip("onnxruntime")
    trial = make_trial(name)
    module = Exported(trial.net, ["y"])
    x = trial.inputs["x"].detach()
    program = torch.export.load(io.BytesIO(program_bytes(module)))
    agree("the program's top", program.module()(x), trial.answer["out:y"])
    (y,) = runtime.InferenceSession(onnx_bytes(module)).run(None, {"x": x.numpy()})
    agree("ONNX's top", torch.from_numpy(y), trial.answer["out:y"])
