"""torch's usual layers give on XLA what they give on the CPU, forward and backward."""

import copy

import pytest
import torch
from torch import nn

from sparkdl.engine.accelerator import Accelerator
from tests.xla.compilations import needs_xla

pytestmark = needs_xla

#: Each takes 3 x 4 x 6 x 6.
LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm2d(4),
    "frozen BatchNorm": lambda: nn.BatchNorm2d(4).eval(),
    "InstanceNorm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "LayerNorm": lambda: nn.LayerNorm(6),
    "RMSNorm": lambda: nn.RMSNorm(6),
    "ELU": lambda: nn.ELU(0.6),
    "ELU in place": lambda: nn.ELU(0.6, inplace=True),
    "SELU": nn.SELU,
    "SELU in place": lambda: nn.SELU(inplace=True),
    "CELU": lambda: nn.CELU(0.6),
    "GELU": nn.GELU,
    "SiLU": nn.SiLU,
    "Mish": nn.Mish,
    "Hardswish": nn.Hardswish,
    "Hardsigmoid": nn.Hardsigmoid,
    "ReLU6": nn.ReLU6,
    "PReLU": lambda: nn.PReLU(4),
    "Softplus": nn.Softplus,
    "LogSigmoid": nn.LogSigmoid,
    "MaxPool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "AvgPool": lambda: nn.AvgPool2d(3, 2, 1),
    "overhanging AvgPool": lambda: nn.AvgPool2d(3, 2, ceil_mode=True),
    "AdaptiveAvgPool": lambda: nn.AdaptiveAvgPool2d(2),
    "Upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "ConvTranspose": lambda: nn.ConvTranspose2d(4, 2, 3, 2),
    "Transformer": lambda: on_sequences(nn.TransformerEncoderLayer(36, 2, 8, dropout=0)),
    "LSTM": lambda: on_sequences(nn.LSTM(36, 5)),
    "GRU": lambda: on_sequences(nn.GRU(36, 5)),
}


def on_sequences(layer):
    return nn.Sequential(nn.Flatten(2), layer)


def results(layer, x):
    x = x.requires_grad_()
    y = layer(x.clone())
    y = y[0] if isinstance(y, tuple) else y
    (y * torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.device)).sum().backward()
    return [y, x.grad, *(each.grad for each in layer.parameters()), *layer.buffers()]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_agrees_with_the_cpu(name):
    xla = Accelerator.of("xla")
    layer = LAYERS[name]()
    moved = copy.deepcopy(layer)
    xla.place(moved)
    x = 2 * torch.randn(3, 4, 6, 6)
    found = results(moved, xla.upload(x))
    xla.end_step()
    torch.testing.assert_close(found, results(layer, x), rtol=1e-4, atol=1e-4, check_device=False)
