"""A module's weights as a safetensors file, under the names of its state_dict."""

import io
import json
import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.engine.building.on_meta import replace_values
from sparkdl.engine.building.pages import is_mapped, is_on_disk
from sparkdl.engine.checkpoint.tensor_file import TensorFile, TensorLayout, fits_tensor_file
from sparkdl.engine.sharding.parts import is_sharded
from sparkdl.errors import SparkdlError
from sparkdl.storage.large_files import Contents, joined

#: An entry that holds, as torch.save writes it, what safetensors cannot: the second names of
#: tied tensors, sparse buffers, and a module's extra state. Most files do not have it.
_EXTRAS = "sparkdl.extras"


def serialize_weights(module: nn.Module, fixed: Collection[str] = ()) -> Contents:
    """`fixed` names the weights to leave out."""
    return serialize_tensors(weight_tensors(module, fixed))


def serialize_state_dict(state: Mapping[str, Any]) -> Contents:
    return serialize_tensors(_file_tensors(state))


def serialize_tensors(tensors: Mapping[str, Tensor]) -> Contents:
    return joined(data for _, data in TensorLayout.of(tensors).pieces(tensors))


def weight_tensors(module: nn.Module, fixed: Collection[str] = ()) -> dict[str, Tensor]:
    """What the file holds. The module's own tensors are not copied."""
    state = module.state_dict(keep_vars=True)
    return _file_tensors({name: value for name, value in state.items() if name not in fixed})


def _file_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    tied: dict[str, str] = {}
    others: dict[str, Any] = {}
    for name, value in state.items():
        if not fits_tensor_file(value):
            others[name] = value.detach().cpu() if isinstance(value, Tensor) else value
        elif id(value) in first_names:
            tied[name] = first_names[id(value)]
        else:
            first_names[id(value)] = name
            tensors[name] = value
    if tied or others:
        buffer = io.BytesIO()
        torch.save({"tied": json.dumps(tied), "others": others}, buffer)
        tensors[_EXTRAS] = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    return tensors


def parse_state_dict(data: Contents) -> dict[str, Any]:
    """The large tensors of a large file are mapped."""
    file = TensorFile(data)
    return _with_extras({name: file.tensor(name) for name in file.entries})


def _with_extras(state: dict[str, Any]) -> dict[str, Any]:
    if _EXTRAS in state:
        extras = torch.load(io.BytesIO(state.pop(_EXTRAS).numpy().tobytes()), weights_only=True)
        state |= {name: state[first] for name, first in json.loads(extras["tied"]).items()}
        state |= extras["others"]
    return state


def load_weights(module: nn.Module, data: Contents, fixed: Collection[str] = ()) -> None:
    """`fixed` names the weights that were left out. The module keeps its own values of those.

    Of a sharded tensor, only this trainer's rows are read.
    """
    own = module.state_dict(keep_vars=True)
    if not any(map(is_sharded, own.values())):
        _load(module, parse_state_dict(data), fixed)
        return
    file = TensorFile(data)
    state = {name: file.read_like(name, own.get(name)) for name in file.entries}
    _load(module, _with_extras(state), fixed)


def map_weights(module: nn.Module, data: Contents, fixed: Collection[str] = ()) -> None:
    """Like `load_weights`, but the module's tensors become views of a large file.

    They may be on the meta device before. One that has a file of its own stays in that.
    """
    state = parse_state_dict(data)
    for name, tensor in module.state_dict(keep_vars=True).items():
        saved: Any = state.get(name)
        if not fits_tensor_file(tensor) or nn.parameter.is_lazy(tensor):
            continue
        is_alike = _is_alike(saved, tensor)
        if tensor.is_meta:
            replace_values(tensor, saved if is_alike else torch.empty_like(tensor, device="cpu"))
        elif is_alike and is_mapped(saved) and not is_on_disk(tensor):
            tensor.data = saved
    # torch skips the copy of a tensor onto itself.
    _load(module, state, fixed)


def _is_alike(saved: Any, own: Tensor) -> bool:
    if not fits_tensor_file(saved) or type(own) not in (Tensor, nn.Parameter):
        return False
    return bool(saved.shape == own.shape and saved.dtype == own.dtype and own.is_contiguous())


def _load(module: nn.Module, saved: Mapping[str, Any], fixed: Collection[str]) -> None:
    own = module.state_dict()
    state: Any = OrderedDict({name: own[name] for name in fixed} | dict(saved))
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
