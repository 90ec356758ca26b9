"""Pickles a module's architecture, with the user's code but without the weights."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl import user_code
from sparkdl.pickling import CodePickler


def dump_architecture(module: nn.Module) -> bytes:
    """Pickles the module with only the shape and the type of each tensor in its `state_dict`."""
    stored_ids = {
        id(each)
        for each in module.state_dict(keep_vars=True).values()
        if not nn.parameter.is_lazy(each)
    }

    class Pickler(CodePickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) in stored_ids:
                # None marks a buffer, as opposed to a parameter.
                requires_grad = value.requires_grad if isinstance(value, nn.Parameter) else None
                return id(value), tuple(value.shape), value.dtype, requires_grad
            return None

    buffer = io.BytesIO()
    with user_code.running("pickling the model"):
        Pickler(buffer).dump(module)
    return buffer.getvalue()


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
