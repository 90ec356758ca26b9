"""Runs any code that makes weights, with the large tensors in files and not in memory.

The values are exactly those of an ordinary build, whether they are drawn, loaded or computed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sparkdl.engine.building.loading_threads import loading_one_by_one
from sparkdl.engine.building.new_parameters import observing_parameters
from sparkdl.engine.building.pages import (
    has_plain_storage,
    is_on_disk,
    release_pages,
    releasing_pages,
    storage_on_disk,
)
from sparkdl.gang.allocator import trim_heap

#: Each tensor on the disk takes one of the process's mappings, of which Linux allows 65,530.
_LEAST_BYTES = 1 << 20
#: The results of these have no values yet.
_EMPTY_MAKERS = (torch.empty, torch.empty_like, Tensor.new_empty)


@contextmanager
def tensors_on_disk() -> Iterator[None]:
    """Inside, this thread's memory holds little more than the tensors of one operation."""
    with (
        observing_parameters(_on_new_parameter),
        loading_one_by_one(),
        releasing_pages(),
        _OnDisk(),
    ):
        yield


def _on_new_parameter(parameter: nn.Parameter) -> None:
    """The mode sees neither other threads' work nor tensors that map a file."""
    with torch._C.DisableTorchFunction():
        _move_parameter(parameter)


class _OnDisk(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # An attribute, such as `grad`, reads no values and gives no new tensor.
        if getattr(function, "__name__", None) == "__get__":
            return result
        given = [each for each in tree_leaves((args, kwargs)) if has_plain_storage(each)]
        if has_plain_storage(result) and not any(_shares_storage(result, each) for each in given):
            _move_to_disk(result, has_values=function not in _EMPTY_MAKERS)
        for tensor in given:
            release_pages(tensor, also_foreign=True)
        return result


def _move_parameter(parameter: nn.Parameter) -> None:
    """One that maps another's file moves too, since any change to it would stay in memory."""
    if not has_plain_storage(parameter) or is_on_disk(parameter) or parameter.nbytes < _LEAST_BYTES:
        return
    original = parameter.data
    if original.untyped_storage().resizable():
        _move_to_disk(parameter, has_values=True)
        return
    moved = original.new_empty(0).set_(storage_on_disk(original.nbytes)).view(original.shape)
    parameter.data = moved.copy_(original)
    release_pages(original, also_foreign=True)
    release_pages(moved)


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _move_to_disk(tensor: Tensor, has_values: bool) -> None:
    if not has_plain_storage(tensor) or tensor.grad_fn is not None:
        return
    in_memory = tensor.untyped_storage()
    # One that cannot be resized is mapped already, or belongs to another library.
    if in_memory.nbytes() < _LEAST_BYTES or not in_memory.resizable():
        return
    # A view of a part would lose touch with the rest.
    if in_memory.nbytes() != tensor.nbytes:
        return
    on_disk = storage_on_disk(in_memory.nbytes())
    if has_values:
        on_disk.copy_(in_memory)
    moved = tensor.new_empty(0, requires_grad=False)
    tensor.data = moved.set_(on_disk, tensor.storage_offset(), tensor.shape, tensor.stride())
    release_pages(tensor)
    del in_memory
    trim_heap()
