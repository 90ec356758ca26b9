"""Keeps those weights in bfloat16 that autocast would otherwise convert for every batch."""

import torch
from torch import nn

#: Autocast computes these in bfloat16. A subclass may compute in any way, so it does not count.
#: Conv2d is left to `Convolver`, which rounds a weight only after it has folded a norm into it.
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv3d)


def keep_weights_in_bfloat16(module: nn.Module) -> None:
    """Under autocast the results stay the same, as long as only its layer reads each weight."""
    for layer in module.modules():
        if type(layer) not in _LAYERS:
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dtype == torch.float32:
                # It is a new parameter, so that an embedding which is tied to it stays float32.
                halved = weight.detach().to(torch.bfloat16)
                setattr(layer, name, nn.Parameter(halved, requires_grad=False))
