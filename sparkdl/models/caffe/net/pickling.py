"""Pickles a module's architecture, with the user's code but without the weights."""

import io
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl import user_code


def dump_architecture(module: nn.Module) -> bytes:
    """Pickles the module with only the shape and the type of each tensor in its `state_dict`."""
    import cloudpickle

    stored_ids = {
        id(each)
        for each in module.state_dict(keep_vars=True).values()
        if not nn.parameter.is_lazy(each)
    }

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) in stored_ids:
                # None marks a buffer, as opposed to a parameter.
                requires_grad = value.requires_grad if isinstance(value, nn.Parameter) else None
                return id(value), tuple(value.shape), value.dtype, requires_grad
            return None

    buffer = io.BytesIO()
    with _by_value([module]):
        Pickler(buffer).dump(module)
    return buffer.getvalue()


@contextmanager
def _by_value(values: Iterable[object]) -> Iterator[None]:
    """Has cloudpickle store the code from the user's own files, and not just its names."""
    import cloudpickle

    parts: list[object] = []
    for value in values:
        parts.extend(value.modules() if isinstance(value, nn.Module) else [value])
    # A module may hold a function, such as an activation, as an attribute.
    for part in list(parts):
        attributes = getattr(part, "__dict__", {}).values()
        parts.extend(filter(callable, attributes))
    source_modules = {sys.modules.get(getattr(each, "__module__", None) or "") for each in parts}
    with ExitStack() as stack, user_code.running("pickling the model"):
        for source_module in filter(None, source_modules):
            is_registered = source_module.__name__ in cloudpickle.list_registry_pickle_by_value()
            if user_code.is_users_module(source_module) and not is_registered:
                cloudpickle.register_pickle_by_value(source_module)
                stack.callback(cloudpickle.unregister_pickle_by_value, source_module)
        yield


def load_architecture(data: bytes) -> Any:
    """Returns the module, with zeros for its weights. Unpickling runs the pickle's code."""
    tensors: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            key, shape, dtype, requires_grad = description
            if key not in tensors:  # Tied weights stay tied.
                zeros = torch.zeros(shape, dtype=dtype)
                is_buffer = requires_grad is None
                tensors[key] = zeros if is_buffer else nn.Parameter(zeros, requires_grad)
            return tensors[key]

    return Unpickler(io.BytesIO(data)).load()
