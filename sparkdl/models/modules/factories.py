"""Gets a module from what the user gave as `model`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from sparkdl import user_code
from sparkdl.engine.building.guard import build_if_it_fits
from sparkdl.errors import SparkdlError


def make_module(model: Any, classes: int | None = None) -> nn.Module:
    """The module itself, or what a factory makes. One that needs an argument gets `classes`."""
    if not callable(model):
        raise SparkdlError(
            f"model is a {type(model).__name__}, not a torch module or a function that makes one."
        )
    if isinstance(model, nn.Module):
        return model
    module = build_if_it_fits(lambda: _call_factory(model, classes))
    if not isinstance(module, nn.Module):
        raise SparkdlError(
            f"the model's factory returned a {type(module).__name__}, not a torch module."
        )
    return module


def _call_factory(factory: Callable[..., object], classes: int | None) -> object:
    required = [
        each
        for each in inspect.signature(factory).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    with user_code.running(getattr(factory, "__name__", "the model's factory")):
        if not (required and classes):
            return factory()
        if required[0].kind == inspect.Parameter.KEYWORD_ONLY:
            return factory(**{required[0].name: classes})
        return factory(classes)
