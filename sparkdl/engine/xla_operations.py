"""Replaces the operations that torch-xla 2.9 gets wrong with ones made of plain arithmetic.

Its batch_norm keeps a biased running variance, and has no backward pass for stored statistics. Its
elu and celu have wrong gradients for negative inputs. XLA fuses the arithmetic, so little is lost.
"""

from functools import cache

import torch
from torch import Tensor


@cache
def replace_faulty_operations() -> torch.library.Library:
    """It holds for XLA's tensors only, and as long as the result lives, which the cache ensures."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", batch_norm, "AutogradXLA")
    library.impl("elu", elu, "AutogradXLA")
    library.impl("celu", celu, "AutogradXLA")
    return library


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """It has the arguments and the results of `torch.batch_norm`."""
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    by_channel = [1, -1] + [1] * (x.dim() - 2)
    if training:
        axes = [0, *range(2, x.dim())]
        mean = exact.mean(axes)
        variance = (exact - mean.view(by_channel)).square().mean(axes)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            unbiased = variance.detach() * (count / max(1, count - 1))
            running_mean.mul_(1 - momentum).add_(mean.detach() * momentum)
            running_var.mul_(1 - momentum).add_(unbiased * momentum)
    else:
        assert running_mean is not None
        assert running_var is not None
        mean = running_mean
        variance = running_var
    y = (exact - mean.view(by_channel)) * (variance + eps).rsqrt().view(by_channel)
    if weight is not None:
        y = y * weight.view(by_channel)
    if bias is not None:
        y = y + bias.view(by_channel)
    return y.to(x.dtype)


def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """It has the arguments of ATen's elu, which selu calls too."""
    is_positive = x > 0
    # The branch that is not taken must not overflow, or the gradient would be NaN.
    negative = torch.where(is_positive, 0, x)
    return scale * torch.where(is_positive, x, alpha * torch.expm1(input_scale * negative))


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, input_scale=1 / alpha)
