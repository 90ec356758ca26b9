"""A module's weights as the bytes of a safetensors file, under the names of its state_dict."""

import io
import json
import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, first_line

#: An entry that holds, as torch.save writes it, what safetensors cannot: the second names of
#: tied tensors, sparse buffers, and a module's extra state. Most files do not have it.
_EXTRAS = "sparkdl.extras"


def serialize_weights(module: nn.Module, fixed: Collection[str] = ()) -> bytes:
    """`fixed` names the weights to leave out."""
    return serialize_state_dict(copy_state_dict(module, fixed))


def copy_state_dict(module: nn.Module, fixed: Collection[str] = ()) -> dict[str, Any]:
    """A copy on the CPU, which training does not change. Tied tensors stay one tensor."""
    copies: dict[int, Tensor] = {}
    state = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if name in fixed:
            continue
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = value.detach().to("cpu", copy=True)
        state[name] = copies.get(id(value), value)
    return state


def serialize_state_dict(state: Mapping[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    tied: dict[str, str] = {}
    others: dict[str, Any] = {}
    for name, value in state.items():
        if not _fits_safetensors(value):
            others[name] = value
        elif id(value) in first_names:
            tied[name] = first_names[id(value)]
        else:
            first_names[id(value)] = name
            tensors[name] = value.contiguous()
    if tied or others:
        buffer = io.BytesIO()
        torch.save({"tied": json.dumps(tied), "others": others}, buffer)
        tensors[_EXTRAS] = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def parse_state_dict(data: bytes) -> dict[str, Any]:
    try:
        state: dict[str, Any] = safetensors.torch.load(data)
    except SafetensorError as error:
        raise SparkdlError(f"the weights are damaged ({first_line(error)}).") from None
    if _EXTRAS in state:
        extras = torch.load(io.BytesIO(state.pop(_EXTRAS).numpy().tobytes()), weights_only=True)
        state |= {name: state[first] for name, first in json.loads(extras["tied"]).items()}
        state |= extras["others"]
    return state


def load_weights(module: nn.Module, data: bytes, fixed: Collection[str] = ()) -> None:
    """`fixed` names the weights that were left out. The module keeps its own values of those."""
    own = module.state_dict()
    state: Any = OrderedDict({name: own[name] for name in fixed} | parse_state_dict(data))
    # Without their versions, some layers take the weights for those of an old release of torch.
    state._metadata = getattr(own, "_metadata", None)
    _fit_buffers(module, state)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise SparkdlError(
            "the task's model() no longer makes the module that was trained: "
            f"{' '.join(str(error).split())}"
        ) from None


def check_extra_state(module: nn.Module) -> None:
    """Fail now if the weights could be saved but not loaded again."""
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            continue
        try:
            parse_state_dict(serialize_state_dict({name: value}))
        except (pickle.PickleError, AttributeError, TypeError):
            raise SparkdlError(
                f'the module\'s extra state "{name}" cannot be saved. Let get_extra_state return '
                "only tensors, numbers, strings, lists and dicts."
            ) from None


def _fit_buffers(module: nn.Module, state: Mapping[str, Any]) -> None:
    """A forward pass may have filled a buffer that began as None, or have changed its size."""
    for path, part in module.named_modules():
        for name, buffer in part._buffers.items():
            saved = state.get(f"{path}.{name}" if path else name)
            if saved is None or nn.parameter.is_lazy(buffer):
                continue
            if buffer is None or buffer.shape != saved.shape:
                device = next((each.device for each in module.parameters()), saved.device)
                setattr(part, name, torch.empty_like(saved, device=device))


def _fits_safetensors(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not (value.is_complex() or value.is_quantized)
