"""Lets a build see each parameter at the moment when a module gets it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

Observer = Callable[[nn.Parameter], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing_parameters(observer: Observer) -> Iterator[None]:
    """It sees only this thread's, and only ordinary ones. The innermost observer comes first."""
    token = _observers.set((observer, *_observers.get()))
    try:
        yield
    finally:
        _observers.reset(token)


def _notify(module: nn.Module, name: str, parameter: object) -> None:
    if type(parameter) is nn.Parameter:
        for observer in _observers.get():
            observer(parameter)


# torch has one table of these hooks. A change to it would fail a build in another thread.
register_module_parameter_registration_hook(_notify)
