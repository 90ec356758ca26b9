"""Finds what a function of the user's refers to outside itself, from its bytecode."""

import dis
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sparkdl import user_code

_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def is_library(module: ModuleType | None) -> bool:
    """Whether a module is Python's or an installed package's, and so is known by its name."""
    if module is None or module.__name__ == "__main__" or user_code.is_users_module(module):
        return False
    # A library may have submodules with no file. A namespace package has none either.
    package = sys.modules.get(module.__name__.partition(".")[0], module)
    if package.__name__ in sys.builtin_module_names:
        return True
    return any(
        vars(each).get("__file__") and not user_code.is_users_module(each)
        for each in (module, package)
    )


def references(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads and the user's modules that it imports, by name.

    Where it reads `helpers.scale` of the user's module `helpers`, that attribute stands for the
    module. For a library's function, the name of its module stands for them all.
    """
    namespace = function.__globals__
    home = sys.modules.get(namespace.get("__name__", ""))
    if is_library(home) and vars(home) is namespace:
        return {"__name__": namespace["__name__"]}
    found: dict[str, Any] = {}
    for instructions in _instructions(function.__code__):
        for place, instruction in enumerate(instructions):
            if instruction.opname in _LOADS_GLOBAL and instruction.argval in namespace:
                name, value = _follow_attributes(namespace, instructions, place)
                found[name] = value
            elif instruction.opname == "IMPORT_NAME":
                # The two instructions before it load the number of dots and the names to take.
                name = "." * instructions[place - 2].argval + instruction.argval
                members = instructions[place - 1].argval or ()
                found |= _import_if_users(name, members, namespace.get("__package__"))
    return found


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Those of the code, and then those of each function, class and comprehension inside it."""
    yield [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _follow_attributes(
    namespace: dict[str, Any], instructions: list[dis.Instruction], place: int
) -> tuple[str, Any]:
    name = instructions[place].argval
    value = namespace[name]
    for following in instructions[place + 1 :]:
        if not isinstance(value, ModuleType) or is_library(value):
            break
        if following.opname not in _LOADS_ATTRIBUTE or following.argval not in vars(value):
            break
        name = f"{name}.{following.argval}"
        value = vars(value)[following.argval]
    return name, value


def _import_if_users(name: str, members: tuple[str, ...], package: str | None) -> dict[str, Any]:
    """The function may not have run yet, so what it imports may not be loaded."""
    found: dict[str, Any] = {}
    # An import that fails here fails in the function too, which may well expect that.
    with suppress(Exception):
        absolute = importlib.util.resolve_name(name, package)
        top = absolute.partition(".")[0]
        if not is_library(sys.modules.get(top) or _unloaded_module(top)):
            # This also loads those of the members that are submodules.
            module = importlib.__import__(absolute, fromlist=members)
            if not members:
                found[f"import {name}"] = module
            for member in members:
                found[f"from {name} import {member}"] = getattr(module, member)
    return found


def _unloaded_module(name: str) -> ModuleType:
    """An empty module that tells where the real one is, without running it."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(name)
    module = ModuleType(name)
    module.__file__ = spec.origin
    return module
