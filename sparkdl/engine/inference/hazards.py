"""Notices the calls that may have another effect in a fast pass than in a plain one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

#: These show the layout, or let values be changed where torch's versions do not count it.
_BELOW_THE_VALUES: set[object] = {
    torch.as_strided,
    Tensor.as_strided,
    Tensor.as_strided_,
    Tensor.resize_,
    Tensor.resize_as_,
    Tensor.data_ptr,
    Tensor.storage,
    Tensor.untyped_storage,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    vars(torch._C.TensorBase)["data"].__get__,
    vars(torch._C.TensorBase)["data"].__set__,
}
#: These give a view in one layout, and a copy in another.
_VIEWS_OR_COPIES: set[object] = {
    torch.reshape,
    torch.flatten,
    torch.ravel,
    Tensor.reshape,
    Tensor.reshape_as,
    Tensor.flatten,
    Tensor.ravel,
    Tensor.contiguous,
}


class Hazards:
    """What one forward pass has done that the plain way might do otherwise."""

    def __init__(self) -> None:
        self._is_noted = False
        self._watched: list[tuple[Tensor, int]] = []

    @property
    def found(self) -> bool:
        return self._is_noted or any(each._version != version for each, version in self._watched)

    def note(self) -> None:
        self._is_noted = True

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _BELOW_THE_VALUES:
            self.note()
        # nn.TransformerEncoder gives zeros at the padding, but not inside a TorchFunctionMode.
        if func is F.multi_head_attention_forward and kwargs.get("key_padding_mask") is not None:
            self.note()
        result = func(*args, **kwargs)
        if func in _VIEWS_OR_COPIES:
            source = args[0] if args else kwargs["input"]
            # Whether the two share their values matters only if one is changed in place later.
            if source.dim() > 1 and not _is_pooled(source):
                self._watch(source)
                self._watch(result)
        return result

    def _watch(self, tensor: Tensor) -> None:
        # An alias shares the tensor's version, and goes on doing so once it has let go of the
        # values, whose memory is then freed as usual.
        alias = tensor.detach()
        alias.data = tensor.new_empty(0)
        self._watched.append((alias, alias._version))


def _is_pooled(tensor: Tensor) -> bool:
    """Whether it is N x C x 1 x 1 with no gaps, which is the same in both layouts."""
    return tensor.shape[2:] == (1, 1) and tensor.is_contiguous()
