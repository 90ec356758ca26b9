"""Pickles and copies the user's objects whole: with their own code, and with gradient hooks."""

import copy
import importlib
import io
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
from torch import Tensor, nn

from sparkdl import user_code
from sparkdl.errors import SparkdlError
from sparkdl.storage.paths import display
from sparkdl.storage.stages import PYTHON_VERSION, SavedStage

T = TypeVar("T")

#: cloudpickle keeps one list, for the whole process, of the modules that it pickles by value.
_REGISTRY_LOCK = threading.RLock()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Classes and functions from the user's own files go into the pickle, not just their names."""

    def dump(self, value: Any) -> None:
        with _REGISTRY_LOCK, ExitStack() as self._registered:
            super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
                # cloudpickle takes `self.classes` in code that uses torch for `torch.classes`,
                # and then cannot pickle that module, whose class is a subclass.
                return importlib.import_module, (value.__name__,)
            self._pickle_by_value(value)
        elif isinstance(value, type | FunctionType):
            self._pickle_by_value(sys.modules.get(value.__module__))
        elif type(value) is nn.Parameter and any(_hooks_of(value)):
            state = (vars(value), *_hooks_of(value))
            arguments = (value.data, value.requires_grad)
            return nn.Parameter, arguments, state, None, None, _make_hook_restorer()
        return super().reducer_override(value)

    def _pickle_by_value(self, module: ModuleType | None) -> None:
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if user_code.is_users_module(module) and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)


def dumps(value: object, what: str) -> bytes:
    """Plain `pickle.loads` reads it. `what` names the value in an error, as in "the task"."""
    buffer = io.BytesIO()
    with user_code.running(f"pickling {what}"):
        CodePickler(buffer).dump(value)
    return buffer.getvalue()


def dumps_batch(batch: object) -> bytes:
    """Pickles what a collate has made, for another process that has the same task."""
    with user_code.running("pickling the batch that collate returned"):
        try:
            return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):
            # A class that came inside the task has no name that pickle can look up.
            pickled: bytes = cloudpickle.dumps(batch)
            return pickled


def load_pickle(saved: SavedStage, name: str) -> Any:
    """Read one of a stage's files that `dumps` wrote. This runs the code in it."""
    with user_code.running(f"loading {display(saved.folder)}/{name}"):
        return _Unpickler(saved, name).load()


class _Unpickler(pickle.Unpickler):
    """Refuses the bytecode of another version of Python, which can crash the process."""

    def __init__(self, saved: SavedStage, name: str) -> None:
        super().__init__(io.BytesIO(saved.read(name)))
        self._saved = saved

    def find_class(self, module: str, name: str) -> Any:
        python = self._saved.python
        is_code = module.startswith("cloudpickle") and name == "_make_function"
        if is_code and python not in (None, PYTHON_VERSION):
            raise SparkdlError(
                f"{display(self._saved.folder)} holds code that Python {python} compiled, which "
                f"Python {PYTHON_VERSION} cannot run. Load it with Python {python}."
            )
        return super().find_class(module, name)


def deep_copy(
    value: T, what: str, shared: Iterable[object] = (), shares_weights: bool = False
) -> T:
    """A deep copy that has the objects `shared` in common with the original.

    `copy.deepcopy` would drop the hooks of parameters, and leave a module's lambdas and hooks
    working on the original module. With `shares_weights`, `value` is a module, and its weights'
    values are not copied.
    """
    memo: dict[int, Any] = {id(each): each for each in shared}
    if shares_weights:
        assert isinstance(value, nn.Module)
        share_weights(value, memo)
    with user_code.running(f"copying {what}"):
        copied = copy.deepcopy(value, memo)
    restore = _make_hook_restorer()
    # Under its own id, the memo lists every object that has been copied.
    for original in memo.get(id(memo), ()):
        if isinstance(original, nn.Module):
            _rebind_functions(vars(memo[id(original)]), memo)
        elif isinstance(original, nn.Parameter) and not nn.parameter.is_lazy(original):
            hooks = ([_rebound(hook, memo) for hook in each] for each in _hooks_of(original))
            restore(memo[id(original)], ({}, *hooks))
    return copied


def share_weights(module: nn.Module, memo: dict[int, Any]) -> None:
    """A deep copy with this memo gets parameters of its own, on the memory of the module's."""
    plain = [each for each in module.parameters() if type(each) is nn.Parameter]
    for parameter in (each for each in plain if id(each) not in memo):
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
        memo.setdefault(id(memo), []).append(parameter)


def _rebind_functions(attributes: dict[str, Any], memo: dict[int, Any]) -> None:
    """A module has functions as attributes, and in lists and dicts, as it has its hooks."""
    for container in (attributes, *attributes.values()):
        if isinstance(container, dict | list):
            entries = container.items() if isinstance(container, dict) else enumerate(container)
            key: Any
            for key, value in list(entries):
                rebound = _rebound(value, memo) if isinstance(value, FunctionType) else value
                if rebound is not value:
                    container[key] = rebound


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """The copy of a module or a tensor, or a function with those in its closure and defaults."""
    if isinstance(value, nn.Module | Tensor):
        return memo.get(id(value), value)
    if not isinstance(value, FunctionType):
        return value
    if id(value) in memo:
        return memo[id(value)]
    # A recursive function has itself in its closure.
    memo[id(value)] = value
    cells = value.__closure__ or ()
    defaults = value.__defaults__ or ()
    new_cells = tuple(_rebound_cell(cell, memo) for cell in cells)
    new_defaults = tuple(_rebound(each, memo) for each in defaults)
    if all(map(operator.is_, (*cells, *defaults), (*new_cells, *new_defaults))):
        return value
    function = FunctionType(value.__code__, value.__globals__, None, new_defaults, new_cells)
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    memo[id(value)] = function
    return function


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:
        # Its variable has no value yet.
        return cell
    rebound = _rebound(contents, memo)
    return cell if rebound is contents else CellType(rebound)


def _hooks_of(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """Those that see its gradient, and those that run once that has been accumulated."""
    on_gradient = tensor._backward_hooks or {}
    after_accumulating = tensor._post_accumulate_grad_hooks or {}
    return list(on_gradient.values()), list(after_accumulating.values())


def _make_hook_restorer() -> Callable[[Any, Any], None]:
    """A nested function is pickled by value, so that a saved file names nothing of sparkdl's."""

    def restore(parameter: Any, state: Any) -> None:
        attributes, on_gradient, after_accumulating = state
        vars(parameter).update(attributes)
        for hook in on_gradient if parameter.requires_grad else ():
            parameter.register_hook(hook)
        for hook in after_accumulating if parameter.requires_grad else ():
            parameter.register_post_accumulate_grad_hook(hook)

    return restore
