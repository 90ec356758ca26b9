"""Operations on tensors that several layers share."""

import torch
from torch import Tensor


def is_tracing() -> bool:
    """Whether torch is recording the layers' operations, so that they cannot look at values."""
    return torch.compiler.is_exporting() or torch._C._len_torch_dispatch_stack() > 0


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """Returns the values of `value`, with the gradient of `tensor`.

    Caffe often clamps a result but not its gradient.
    """
    if not tensor.requires_grad:
        return value
    return value.detach() + (tensor - tensor.detach())


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    """Gives a vector the shape in which it broadcasts along axis 1 of `x`."""
    spatial_ones = [1] * (x.dim() - 2)
    return vector.reshape(-1, *spatial_ones)


def channels_last(images: Tensor) -> Tensor:
    """Stores N x C x H x W images with channels innermost, where torch's kernels are fastest."""
    _, channels, height, width = images.shape
    if torch.compiler.is_exporting():
        return images
    if channels > 1:
        return images.contiguous(memory_format=torch.channels_last)
    # With one channel both layouts are the same memory, and only the strides say which is meant.
    return images.reshape(len(images), height, width, 1).permute(0, 3, 1, 2)


def sliding_windows(x: Tensor, axis: int, taps: int, stride: int, dilation: int = 1) -> Tensor:
    """Cuts `axis` into windows of `taps` values each.

    In the result, `axis` counts the windows and a new last axis holds the values of each.
    Tensor.unfold does the same, but its compiled backward pass can write outside its buffer.
    """
    last_start = x.shape[axis] - dilation * (taps - 1) - 1
    columns = []
    for tap in range(taps):
        reached = x.narrow(axis, tap * dilation, last_start + 1)
        columns.append(reached.movedim(axis, 0)[::stride].movedim(0, axis))
    return torch.stack(columns, -1)
