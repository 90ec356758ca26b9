"""The fast pass gives what the plain one gives, whatever a module does with its convolutions."""

import copy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from sparkdl.engine.inference.fast_pass import FastPass, may_gain

IMAGES = torch.randn(5, 3, 9, 9, generator=torch.Generator().manual_seed(1))
#: The trial's noise never has such values, so these take the branches that the trial has not.
BRIGHT = IMAGES + 100


def random_norm(**options):
    norm = nn.BatchNorm2d(3, **options)
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return norm


class Block(nn.Module):
    def __init__(self, steps, conv=None, norm=None):
        super().__init__()
        self.steps = steps
        self.conv = conv or nn.Conv2d(3, 3, 3, padding=1)
        self.norm = norm or random_norm()
        self.other_norm = random_norm()
        self.eval()

    def forward(self, x):
        return self.steps(self, x)


def usual(block, x):
    return F.relu(block.norm(block.conv(x)))


def residual(block, x):
    y = block.norm(block.conv(x))
    y += x
    return torch.relu_(y)


def output_used_twice(block, x):
    y = block.conv(x)
    return block.norm(y) + y


def output_used_twice_if_bright(block, x):
    y = block.conv(x)
    normalized = block.norm(y)
    return normalized + y if x.mean() > 50 else normalized


def output_changed_after_norm(block, x):
    y = block.conv(x)
    normalized = block.norm(y)
    y.relu_()
    return torch.cat([normalized, y])


def shared_weights(block, x):
    return block.norm(block.conv(x)) * block.other_norm(block.conv(x)) - block.conv(x)


def norm_after_other_steps(block, x):
    rectified = block.norm(block.conv(x).relu())
    return rectified * block.norm(block.conv(x) + x) * block.other_norm(block.norm(block.conv(x)))


def other_additions(block, x):
    y = block.conv(x)
    y += y
    return y * (block.conv(x) + x[:1]) * torch.add(block.conv(x), x, alpha=2) * (block.conv(x) + 1)


def input_overwritten(block, x):
    y = block.conv(x)
    x.relu_()
    return block.norm(y) * x


def input_overwritten_if_bright(block, x):
    y = block.conv(x)
    if x.mean() > 50:
        x.neg_()
    return y * x


def input_overwritten_through_data(block, x):
    y = block.conv(x)
    if x.mean() > 50:
        x.data.neg_()
    return y * x


def residual_overwritten_if_bright(block, x):
    shortcut = x * 2
    y = block.conv(x) + shortcut
    if x.mean() > 50:
        shortcut.neg_()
    return y


def views(block, x):
    return usual(block, x).view(len(x), -1)


def views_if_bright(block, x):
    y = usual(block, x)
    return y.view(len(x), -1) if x.mean() > 50 else y.flatten(1)


def writes_through_reshape(block, x):
    y = block.conv(x)
    y.reshape(len(x), -1).clamp_(-20, 20)
    return y


def strides_if_bright(block, x):
    y = block.conv(x)
    return y.as_strided((len(x), 9), (243, 1)) if x.mean() > 50 else y


def takes_gradients(block, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(usual(block, x).square().sum(), x)[0]


def run_both_ways(module, fast_pass, batches=(IMAGES, BRIGHT, IMAGES[:1])):
    state = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        for images in batches:
            expected = module(images.clone())
            found = fast_pass.run(module, images.clone())
            assert type(found) is torch.Tensor
            tolerance = 1e-5 * float(expected.abs().max())
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def operators(action):
    with torch.no_grad(), torch.profiler.profile() as profile:
        action()
    return Counter(event.name for event in profile.events())


@pytest.mark.parametrize("most_kept_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("steps", "stays_fast"),
    [
        (usual, True),
        (residual, True),
        (output_used_twice, True),
        (output_used_twice_if_bright, True),
        (output_changed_after_norm, True),
        (shared_weights, True),
        (norm_after_other_steps, True),
        (other_additions, True),
        (input_overwritten, True),
        (input_overwritten_if_bright, False),
        (input_overwritten_through_data, False),
        (residual_overwritten_if_bright, False),
        (views, False),
        (views_if_bright, False),
        (writes_through_reshape, False),
        (strides_if_bright, False),
        (takes_gradients, False),
    ],
)
def test_any_forward_keeps_its_results(steps, stays_fast, most_kept_bytes):
    fast_pass = FastPass(most_kept_bytes)
    run_both_ways(Block(steps), fast_pass)
    assert fast_pass.is_in_use == stays_fast


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifting(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x + 1)


def hooked():
    conv = nn.Conv2d(3, 3, 3)
    conv.register_forward_hook(lambda _module, _inputs, output: output.clamp(max=20))
    return conv


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"conv": nn.Conv2d(3, 3, (3, 2), (2, 1), (1, 2), (1, 3), groups=3, bias=False)},
        lambda: {"conv": nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")},
        lambda: {"conv": nn.Sequential(nn.Conv2d(3, 3, 3, padding="same"), nn.Conv2d(3, 3, 1))},
        lambda: {"conv": nn.Conv2d(3, 3, 9)},
        lambda: {"conv": parametrizations.weight_norm(nn.Conv2d(3, 3, 3))},
        lambda: {"conv": Doubling(3, 3, 3)},
        lambda: {"conv": hooked()},
        lambda: {"norm": Shifting(3)},
        lambda: {"norm": random_norm(affine=False, eps=0.5)},
        lambda: {"norm": random_norm(track_running_stats=False)},
        lambda: {"norm": torch.jit.trace(random_norm().eval(), IMAGES)},
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_any_layers_keep_their_results(parts):
    fast_pass = FastPass()
    run_both_ways(Block(usual, **parts()), fast_pass)
    assert fast_pass.is_in_use


@pytest.mark.parametrize("steps", [usual, residual])
def test_the_norm_is_folded_and_the_weights_are_packed_once(steps):
    module = Block(steps)
    fast_pass = FastPass()
    run_both_ways(module, fast_pass)
    ran = operators(lambda: fast_pass.run(module, IMAGES))
    assert ran["mkldnn::_convolution_pointwise"] == ran["aten::relu_"] == 1
    assert not {"aten::batch_norm", "aten::rsqrt", "aten::add", "aten::relu"} & set(ran)


def test_an_output_that_is_used_twice_is_computed_once():
    module = Block(output_used_twice)
    fast_pass = FastPass()
    run_both_ways(module, fast_pass)
    assert operators(lambda: fast_pass.run(module, IMAGES))["mkldnn::_convolution_pointwise"] == 1


def test_weights_beyond_the_limit_are_not_kept():
    module = nn.Sequential(Block(usual), Block(usual), Block(usual))
    fast_pass = FastPass(most_kept_bytes=2 * module[0].conv.weight.nbytes)
    run_both_ways(module, fast_pass)
    ran = operators(lambda: fast_pass.run(module, IMAGES))
    assert (ran["mkldnn::_convolution_pointwise"], ran["aten::conv2d"]) == (2, 1)


def test_changed_weights_are_folded_again():
    module = Block(usual)
    fast_pass = FastPass()
    run_both_ways(module, fast_pass)
    module.norm.running_mean.add_(1)
    run_both_ways(module, fast_pass)
    module.conv.weight.data = -module.conv.weight.data
    run_both_ways(module, fast_pass)
    assert fast_pass.is_in_use


def test_an_output_that_the_module_keeps_has_its_values():
    def keeps(block, x):
        block.kept = block.conv(x)
        return block.norm(block.kept)

    module = Block(keeps)
    with torch.no_grad():
        FastPass().run(module, IMAGES)
        torch.testing.assert_close(module.kept + 0, module.conv(IMAGES))


def test_nan_is_not_hidden():
    module = Block(usual)
    images = IMAGES.clone()
    images[0, 0, 0, 0] = torch.nan
    with torch.no_grad():
        assert torch.equal(FastPass().run(module, images).isnan(), module(images).isnan())


def test_a_bad_batch_raises_the_modules_own_error_and_the_next_is_fast():
    module = Block(usual)
    fast_pass = FastPass()
    run_both_ways(module, fast_pass)
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 3 channels"):
        fast_pass.run(module, IMAGES[:, :2])
    assert fast_pass.is_in_use


def test_the_trial_draws_nothing_and_leaves_a_random_module_plain():
    module = Block(lambda block, x: F.dropout(usual(block, x)))
    with torch.no_grad():
        torch.manual_seed(0)
        expected = module(IMAGES)
        torch.manual_seed(0)
        assert torch.equal(FastPass().run(module, IMAGES), expected)


def test_autocast_gives_bfloat16():
    module = nn.Sequential(Block(usual), Block(residual))
    fast_pass = FastPass()
    with torch.no_grad():
        exact = module(IMAGES)
        with torch.autocast("cpu"):
            found = fast_pass.run(module, IMAGES)
    assert fast_pass.is_in_use
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 0.01 * exact.norm()


def test_the_rounding_of_autocast_hides_no_difference():
    def reads_the_layout(block, x):
        y = usual(block, x)
        return y if y.is_contiguous() else 1.1 * y

    module = Block(reads_the_layout)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(FastPass().run(module, IMAGES), module(IMAGES))


def test_a_model_with_weights_in_bfloat16_is_fast_under_autocast():
    module = nn.Sequential(Block(usual), nn.Flatten(), nn.Linear(243, 8).bfloat16())
    fast_pass = FastPass()
    with torch.no_grad(), torch.autocast("cpu"):
        found = fast_pass.run(module, IMAGES)
        expected = module(IMAGES)
    assert fast_pass.is_in_use
    assert (found - expected).norm() < 0.05 * expected.norm()


def run_code_that_reads_memory():
    def through_dlpack(block, x):
        return 2 * torch.from_dlpack(torch.utils.dlpack.to_dlpack(block.conv(x)))

    @torch.jit.script
    def swish(x):
        return x * torch.sigmoid(x)

    run_both_ways(Block(through_dlpack), FastPass())
    # TorchScript may fuse a function's steps into one kernel after its first few calls.
    run_both_ways(Block(lambda block, x: swish(block.conv(x))), FastPass(), [IMAGES] * 4)


def test_code_that_reads_a_tensors_memory_does_not_end_the_process():
    code = f"import {__name__} as tests; tests.run_code_that_reads_memory()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_still_gives_zeros_at_its_padding():
    def encodes(block, x):
        tokens = block.conv(x).flatten(2)[..., :8]
        is_padding = (torch.arange(3) == 2) & (x.mean((1, 2, 3))[:, None] > 50)
        return block.encoder(tokens, src_key_padding_mask=is_padding)

    module = Block(encodes)
    module.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    run_both_ways(module.eval(), FastPass())


def test_onednn_is_not_used_where_the_user_has_turned_it_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    module = Block(usual)
    fast_pass = FastPass()
    run_both_ways(module, fast_pass)
    assert not any("mkldnn" in name for name in operators(lambda: fast_pass.run(module, IMAGES)))


@pytest.mark.gpu
def test_on_a_gpu():
    module = nn.Sequential(Block(usual), Block(residual)).cuda()
    fast_pass = FastPass()
    with torch.no_grad():
        expected = module(IMAGES.cuda())
        found = fast_pass.run(module, IMAGES.cuda())
    assert fast_pass.is_in_use
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_compiled_module_is_left_alone():
    assert may_gain(Block(usual))
    assert not may_gain(nn.Sequential(torch.compile(Block(usual), backend="eager")))
    assert not may_gain(nn.Linear(2, 2))
    module = Block(usual)
    module.forward = torch.compile(module.forward, backend="eager")
    assert not may_gain(module)
