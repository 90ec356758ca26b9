"""Works out which installed packages another process will import when it runs a job.

A job must never be refused for a package that it would not have used, so only what is certain
counts: whatever its pickle names, and the imports with which those modules begin.

An object whose methods import more says so in a method `_late_imports`. That gives the names of
modules, and functions that will be called. Its attribute `_possible_imports` names the packages
that only some records need.
"""

import ast
import inspect
import os
import site
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle
import torch

from sparkdl import user_code
from sparkdl.gang.packages import Packages
from sparkdl.pickling import CodePickler
from sparkdl.storage.large_files import LargeFile
from sparkdl.syntax import parse_statements

#: The name of a module that will be imported, or a function that will be called.
Use: TypeAlias = str | Callable[..., Any]


def packages_of(sent: object, what: str, uses: Iterable[Use] = ()) -> Packages:
    """For a process that unpickles `sent` and has those `uses`. `what` names it in an error."""
    recorder = _Recorder()
    recorder.note(uses)
    with user_code.running(f"pickling {what}"):
        recorder.dump(sent)
        while recorder.scripts_own:
            recorder.dump(recorder.scripts_own.pop())
    needed = _installed(_imported_with(recorder.modules))
    return Packages(needed, _installed(recorder.possible) - needed)


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Recorder(CodePickler):
    """Goes through a value as pickling does, and notes the modules that loading it would import."""

    def __init__(self) -> None:
        super().__init__(_Nowhere())
        self.modules: set[str] = set()
        self.possible: set[str] = set()
        #: Functions and classes that the user's script defines. Only a pickle can carry those.
        self.scripts_own: list[object] = []

    def note(self, uses: Iterable[Use]) -> None:
        for use in uses:
            if isinstance(use, str):
                self.modules.add(use)
                continue
            self.modules.update(_imports_of_function(use))
            if isinstance(use, type | FunctionType) and use.__module__ == "__main__":
                self.scripts_own.append(use)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (torch.TypedStorage, torch.UntypedStorage, LargeFile):
            # The weights themselves name nothing, and would only be copied.
            return tuple, ()
        if hasattr(kind, "_late_imports"):
            self.note(value._late_imports())
        self.possible.update(getattr(kind, "_possible_imports", ()))
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType) and not _is_sent_by_value(value):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:
            # It is pickled by its name.
            self.modules.add(value.__module__ or "builtins")
        return reduced


def _is_sent_by_value(module: ModuleType) -> bool:
    """The user's own modules are, and any package that the user has registered with cloudpickle."""
    registered = cloudpickle.list_registry_pickle_by_value()
    is_registered = any(f"{module.__name__}.".startswith(f"{each}.") for each in registered)
    return is_registered or user_code.is_users_module(module)


def _imported_with(modules: Iterable[str]) -> set[str]:
    """The modules, with all that sparkdl's and the user's own among them import."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name and name not in found:
            found.add(name)
            waiting.append(name.rpartition(".")[0])
            waiting.extend(_imports_of_module(name))
    return found


def _imports_of_module(name: str) -> Iterable[str]:
    """A library answers for its own imports, so only sparkdl's and the user's are read."""
    if name.partition(".")[0] == "sparkdl":
        return _imports_of_own_module(name)
    module = sys.modules.get(name)
    if module and user_code.is_users_module(module):
        return _imports_of_source(_find(name))
    return ()


@cache
def _imports_of_own_module(name: str) -> list[str]:
    return _imports_of_source(_find(name))


def _imports_of_source(spec: ModuleSpec | None) -> list[str]:
    loader: Any = spec and spec.loader
    with suppress(AttributeError, ImportError, SyntaxError):
        if spec and (source := loader.get_source(spec.name)):
            return list(_first_imports(parse_statements(source), spec.parent))
    return []


def _imports_of_function(function: Any) -> list[str]:
    # Its source may be lost, or may have been edited since it was loaded.
    with suppress(AttributeError, OSError, SyntaxError, TypeError):
        code = function.__code__
        definition = parse_statements(textwrap.dedent(inspect.getsource(code)))[0]
        if isinstance(definition, ast.FunctionDef) and not inspect.isgeneratorfunction(function):
            names = _first_imports(definition.body, function.__globals__.get("__package__"))
            known = {each.partition(".")[0] for each in (*code.co_names, *map(str, code.co_consts))}
            return [name for name in names if name.partition(".")[0] in known]
    return []


def _first_imports(statements: list[ast.stmt], package: str | None) -> Iterator[str]:
    """The imports that always run, and before anything that could change Python's path."""
    for statement in statements:
        match statement:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level):
                parent = module or ""
                if level:
                    parent = resolve_name("." * level + parent, package) if package else ""
                # Each name may be a module too.
                yield from (f"{parent}.{each.name}" for each in names if parent)
            case ast.Assign(
                value=ast.Call(ast.Name("require_extra"), [ast.Constant(str(name)), *_])
            ):
                yield name
            case ast.FunctionDef():
                pass
            case _:
                if any(isinstance(each, ast.Call | ast.Return) for each in ast.walk(statement)):
                    return


def _installed(modules: Iterable[str]) -> frozenset[str]:
    """The packages of those modules that lie in a site-packages folder here."""
    return frozenset(filter(None, map(_installed_package, modules)))


def _installed_package(module: str) -> str | None:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        spec = None if name == "sparkdl" else _find(name)
        if spec is None:
            return None
        # A namespace such as `google` has no file, and the package is the next part.
        if spec.origin:
            is_folder = spec.submodule_search_locations is not None
            above = Path(spec.origin).parents
            place = depth if is_folder else depth - 1
            return name if place < len(above) and _is_site_folder(str(above[place])) else None
    return None


def _is_site_folder(folder: str) -> bool:
    return os.path.basename(folder).endswith("-packages") or folder in site.getsitepackages()


def _find(name: str) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return find_spec(name)
    return None
