"""Keeps those weights in bfloat16 that autocast would otherwise convert for every batch."""

from collections import Counter

import torch
from torch import nn

from sparkdl.engine.inference.limits import MOST_PRIVATE_BYTES

#: Autocast computes these in bfloat16. A subclass may compute in any way, so it does not count.
#: Conv2d is left to `Convolver`, which rounds a weight only after it has folded a norm into it.
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv3d)


def keep_weights_in_bfloat16(module: nn.Module) -> None:
    """Under autocast the results stay the same, as long as only its layer reads each weight.

    Biases stay float32, since models such as Mamba read them outside their layers.
    """
    uses = Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
    room = MOST_PRIVATE_BYTES
    for layer in module.modules():
        if type(layer) not in _LAYERS:
            continue
        weight = layer.weight
        # A weight that is tied to an embedding would then be held twice.
        if uses[id(weight)] != 1 or weight.dtype != torch.float32:
            continue
        assert isinstance(weight, nn.Parameter)
        if weight.is_cpu:
            room -= weight.nbytes // 2
        if room < 0:
            return
        layer.weight = nn.Parameter(weight.detach().to(torch.bfloat16), requires_grad=False)
