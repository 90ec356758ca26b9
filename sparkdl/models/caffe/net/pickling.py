"""A module's architecture as a pickle, without its weights and with the user's code."""

import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl import user_code


def dump_architecture(module: nn.Module) -> bytes:
    import cloudpickle

    state = {
        id(each)
        for each in module.state_dict(keep_vars=True).values()
        if not nn.parameter.is_lazy(each)
    }

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) in state:
                learns = value.requires_grad if isinstance(value, nn.Parameter) else None
                return id(value), tuple(value.shape), value.dtype, learns
            return None

    with _by_value([module]):
        Pickler(buffer := io.BytesIO()).dump(module)
    return buffer.getvalue()


def dump_code(values: Mapping[str, object]) -> bytes:
    """Modules, with their weights, and functions."""
    import cloudpickle

    with _by_value(values.values()):
        data: bytes = cloudpickle.dumps(dict(values))
    return data


@contextmanager
def _by_value(values: Iterable[object]) -> Iterator[None]:
    """Classes and functions from the user's own files go into the pickle, not just their names."""
    import cloudpickle

    parts = [
        part
        for each in values
        for part in (each.modules() if isinstance(each, nn.Module) else [each])
    ]
    parts += [
        each for part in parts for each in getattr(part, "__dict__", {}).values() if callable(each)
    ]
    homes = {sys.modules.get(getattr(each, "__module__", None) or "") for each in parts}
    with ExitStack() as stack, user_code.running("pickling the model"):
        for home in filter(None, homes):
            if (
                user_code.is_users_module(home)
                and home.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(home)
                stack.callback(cloudpickle.unregister_pickle_by_value, home)
        yield


def load_architecture(data: bytes) -> Any:
    """Its weights are zeros until a model's are loaded. Unpickling runs the pickle's code."""
    made: dict[int, Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            key, shape, dtype, learns = description
            if key not in made:  # Tied weights stay tied.
                zeros = torch.zeros(shape, dtype=dtype)
                made[key] = zeros if learns is None else nn.Parameter(zeros, learns)
            return made[key]

    return Unpickler(io.BytesIO(data)).load()
