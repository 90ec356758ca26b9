"""Copies the user's module and loss, so that a fit changes neither."""

import io
import pickle
from typing import Any

from torch import nn

from sparkdl import pickling, user_code
from sparkdl.models.modules.factories import make_module


def copy_for_fit(model: Any, loss: Any) -> tuple[nn.Module, Any]:
    """`model` is a module or a function that makes one. The copies are float32, on the CPU.

    A loss that uses the module, as a penalty on its weights does, uses the copy.
    """
    original = make_module(model)
    module, copied_loss = pickling.deep_copy((original, loss), "the model and the loss")
    copied_loss = redirected(copied_loss, original, module)
    for each in (module, copied_loss):
        if isinstance(each, nn.Module):
            each.cpu().float()
    return module, copied_loss


def _parts(module: nn.Module) -> list[object]:
    return [*module.modules(), *module.parameters(), *module.buffers()]


def redirected(loss: Any, original: nn.Module, copy: nn.Module) -> Any:
    """The loss with the module's copy wherever its closure or its globals have the original.

    A deep copy does not do this, since it takes a function as it is.
    """
    if isinstance(loss, nn.Module):
        return loss
    replacements = {id(old): new for old, new in zip(_parts(original), _parts(copy), strict=True)}
    unchanged: dict[int, object] = {}
    replaced: list[int] = []

    class Pickler(pickling.CodePickler):
        def persistent_id(self, value: object) -> int | None:
            if id(value) in replacements:
                replaced.append(id(value))
            elif isinstance(value, type):
                # Loading a class into the process that defined it would rewrite that class.
                unchanged[id(value)] = value
            else:
                return None
            return id(value)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return replacements[key] if key in replacements else unchanged[key]

    buffer = io.BytesIO()
    with user_code.running("pickling the loss"):
        Pickler(buffer).dump(loss)
        return Unpickler(io.BytesIO(buffer.getvalue())).load() if replaced else loss
