"""Every parity case in bfloat16, with channels last, with final weights, and on other devices."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.net import fused_layers, fusion
from tests.parity.layer_cases import LAYER_CASES
from tests.parity.modes import CPU, check_results, make_trial, uses_autocast

RUNS_NUMPY = "a Python layer copies its bottoms to NumPy"
#: The cases that cannot run on tensors that have only shapes.
NEED_VALUES = {
    "filter": "its tops' sizes depend on the values",
    "python_early_gradient": RUNS_NUMPY,
    "python_edits_a_bottom": RUNS_NUMPY,
    "python_in_place": RUNS_NUMPY,
    "python_loss": RUNS_NUMPY,
    "python_with_weights": RUNS_NUMPY,
}
NEED_NO_VALUES = [name for name in LAYER_CASES if name not in NEED_VALUES]
each_case = pytest.mark.parametrize("name", LAYER_CASES)


def run_in_bf16(trial):
    def forward(inputs):
        with Accelerator.of(CPU, "bf16").autocast():
            return trial.forward(inputs)

    return trial.run(forward)


def change_inputs(trial, change):
    trial.inputs = {
        name: change(x.detach()).requires_grad_() if x.requires_grad else x
        for name, x in trial.inputs.items()
    }


def channels_last(x):
    """The same values with axis 1 innermost, for any number of axes."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


@each_case
def test_bf16_rounds_only_in_the_layers_that_multiply_matrices(name):
    trial = make_trial(name)
    check_results(name, run_in_bf16(trial), trial.answer, rounded=uses_autocast(trial))


@each_case
def test_layer_takes_bf16_bottoms(name):
    """As it does after a convolution. Rounding makes ties, so float32 gets the same values."""
    exact = make_trial(name)
    change_inputs(exact, lambda x: x.bfloat16().float())
    expected = {key: x.detach().numpy() for key, x in exact.run().items()}
    trial = make_trial(name)
    change_inputs(trial, lambda x: channels_last(x.bfloat16()))
    check_results(name, run_in_bf16(trial), expected, rounded=True)


@each_case
def test_layer_takes_bottoms_and_gradients_with_channels_last(name):
    trial = make_trial(name)
    trial.inputs = {
        blob: channels_last(x.detach()).requires_grad_(x.requires_grad)
        for blob, x in trial.inputs.items()
    }

    def forward(inputs):
        outputs = trial.forward(inputs)
        for top in outputs.values():
            if top.requires_grad:
                top.register_hook(channels_last)
        return outputs

    check_results(name, trial.run(forward), trial.answer)


@each_case
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@torch.no_grad()
def test_layer_with_final_weights(name, precision):
    trial = make_trial(name)
    trial.net.weights_are_final = True
    with Accelerator.of(CPU, precision).autocast():
        results = trial.run()
    rounded = precision == "bf16" and uses_autocast(trial)
    check_results(name, results, trial.answer, rounded)


@pytest.mark.parametrize(
    ("name", "final", "expected"),
    [
        ("fused_train", False, [fused_layers.ScaledNorm, fused_layers.PoolThenRectify]),
        ("fused_test", False, [fused_layers.ScaledNorm, fused_layers.PoolThenRectify]),
        ("fused_test", True, [fused_layers.FinalConvolution]),
        ("fused_relu_pool", False, [fused_layers.PoolThenRectify]),
        ("fused_relu_pool_wide_pad", False, [fused_layers.PoolThenRectify]),
    ],
)
def test_the_cases_for_fused_layers_are_fused(name, final, expected):
    graph = make_trial(name).net.graph
    nodes = fusion.fuse(graph.nodes, {graph.find("y")}, final)
    assert [
        type(node.layer) for node in nodes if isinstance(node.layer, fused_layers.Fused)
    ] == expected


@pytest.mark.parametrize("name", NEED_NO_VALUES)
@pytest.mark.parametrize("final", [False, True])
def test_layer_stays_on_its_device(name, final):
    """The meta device finds a tensor that was made on the CPU, as a GPU would."""
    trial = make_trial(name, "meta")
    trial.net.weights_are_final = final
    with torch.set_grad_enabled(not final):
        results = trial.run()
    assert results
    for key, x in results.items():
        assert x.is_meta, key
        assert x.shape == trial.answer[key].shape, key


@pytest.mark.parametrize("name", NEED_VALUES)
def test_the_cases_left_off_the_meta_device_need_values(name):
    trial = make_trial(name, "meta")
    with pytest.raises(NotImplementedError, match=r"meta tensor|nonzero"):
        trial.run()


class Casts(TorchDispatchMode):
    """Records each change from one floating-point type to another."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation is torch.ops.aten._to_copy.default and args[0].is_floating_point():
            self.seen.append((args[0].dtype, result.dtype))
        return result


@contextmanager
def bf16_autocast(device):
    """torch.autocast would turn itself off where there is no GPU."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, torch.bfloat16)
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


@torch.no_grad()
def types_under_autocast(name, device, dtype):
    """The casts of a forward pass and the types of its tops, from tensors with no values."""
    trial = make_trial(name)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in trial.net.modules():
            for tensors in (module._parameters, module._buffers):
                for key, x in tensors.items():
                    tensors[key] = torch.empty(x.shape, device=device)
        inputs = {
            blob: torch.empty(x.shape, device=device, dtype=dtype if x.requires_grad else None)
            for blob, x in trial.inputs.items()
        }
        with bf16_autocast(device), Casts() as casts:
            outputs = trial.forward(inputs)
    return casts.seen, {blob: top.dtype for blob, top in outputs.items()}


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.skipif(
    torch.__version__ < "2.13" and not torch.cuda.is_available(),
    reason="the fake CUDA tensors of an older torch may need a GPU's driver",
)
@pytest.mark.parametrize("name", NEED_NO_VALUES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpu_rounds_in_the_same_places_as_a_cpu(name, dtype):
    """So the tests above hold under CUDA's autocast lists too. This needs no GPU."""
    assert types_under_autocast(name, "cuda", dtype) == types_under_autocast(name, "cpu", dtype)
