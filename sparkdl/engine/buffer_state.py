"""A module's buffers at one moment."""

from torch import nn


class BufferState:
    """A forward pass may change a buffer in place, or put another tensor in its place."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [(part, dict(part._buffers)) for part in module.modules()]
        self._values = [(each, each.detach().clone()) for each in module.buffers()]

    def restore(self) -> None:
        for part, buffers in self._places:
            part._buffers.update(buffers)
        for buffer, values in self._values:
            # Through `data`, autograd does not take this for a change of what it has saved.
            if buffer.shape == values.shape and not buffer.is_sparse and buffer.is_contiguous():
                buffer.data.copy_(values)
            else:
                buffer.data = values.clone()
