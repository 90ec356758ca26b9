"""Users' own code: importing it, reporting its errors, and carrying it to the executors."""

import importlib
import importlib.abc
import importlib.util
import os
import pickle
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import sparkdl
from sparkdl.errors import SparkdlError, suggest

#: The factories of `register_layer`, by type.
REGISTERED: dict[str, Callable[..., Any]] = {}
#: What nets name but no other process can import: it is in `__main__`.
NAMED: dict[str, Any] = {}

#: The folders from which users' modules have been imported.
_roots: set[Path] = set()
_MAX_VARIABLE_BYTES = 16 << 20


def register(name: str, factory: Callable[..., Any]) -> None:
    REGISTERED[name] = factory
    if module := sys.modules.get(_home(factory)):
        _note_root(module)


def find(name: str, folder: str | None) -> Any:
    """The class or function "module.name" or "module:name". `folder` is the prototxt's."""
    module, _, member = name.replace(":", ".").rpartition(".")
    if not module:
        raise SparkdlError(f'"{name}" does not say where it is. Write it as "module.{name}".')
    if name in NAMED and is_installed():
        return NAMED[name]
    loaded = _import_module(module, folder)
    if not callable(found := getattr(loaded, member, None)):
        known = [key for key, value in vars(loaded).items() if callable(value)]
        raise SparkdlError(
            f'the module "{module}" has no class "{member}".{suggest(member, known)}'
        )
    if module == "__main__":
        NAMED[name] = found
    return found


def _import_module(name: str, folder: str | None) -> ModuleType:
    """From `sys.path`, and then from the working directory and from `folder`."""
    for place in filter(None, (os.getcwd(), folder)):
        top = Path(place, name.partition(".")[0])
        if place not in sys.path and (top.is_dir() or top.with_suffix(".py").exists()):
            sys.path.append(place)
    importlib.invalidate_caches()
    with running(f'importing "{name}"'):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise SparkdlError(
                f'there is no Python module "{name}". Put it beside the prototxt, in the working '
                "directory or on PYTHONPATH."
            ) from None
    _note_root(module)
    return module


@contextmanager
def running(what: str, failure: type[SparkdlError] = SparkdlError) -> Iterator[None]:
    """Reports an exception with the frames that are the user's."""
    try:
        yield
    except SparkdlError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if each.filename[0] != "<" and _is_users(each.filename)]
        where = "".join(traceback.format_list(own[-5:])).rstrip()
        hint = ""
        if isinstance(error, SyntaxError) or getattr(error, "name", "") in _PYTHON_2_NAMES:
            hint = " If it was written for Python 2, port it to Python 3."
        elif isinstance(error, ModuleNotFoundError) and is_installed():
            hint = (
                " Install it on the executors or, if it is yours, import it at the top of the file."
            )
        message = (
            f"{what} raised {type(error).__name__}: {str(error).removesuffix('.')}.{hint}\n{where}"
        )
        raise failure(message.rstrip()) from error


_PYTHON_2_NAMES = ("xrange", "unicode", "basestring", "long", "cPickle", "Queue", "iteritems")


class _Source(NamedTuple):
    path: str
    #: A namespace package has none.
    text: bytes
    #: Its variables, each pickled: the driver may have changed them since the import.
    variables: Mapping[str, bytes]


def _variables(module: ModuleType) -> dict[str, bytes]:
    found = {}
    for name, value in vars(module).items():
        if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType)):
            # Such things as locks and open files are made anew by the import.
            with suppress(Exception):
                if len(data := pickle.dumps(value)) <= _MAX_VARIABLE_BYTES:
                    found[name] = data
    return found


@dataclass(frozen=True)
class UserCode:
    """The user's loaded modules as source, and what has no importable name as a pickle."""

    sources: Mapping[str, _Source]
    objects: bytes

    @classmethod
    def gather(cls, types: Iterable[str], names: Collection[str]) -> "UserCode":
        """For a job with layers of these `types`, which `find` these `names`."""
        registered = {name: REGISTERED[name] for name in types if name in REGISTERED}
        if not (registered or names):
            return cls({}, b"")
        import cloudpickle

        sources: dict[str, _Source] = {}
        for name, module in list(sys.modules.items()):
            path = _source_path(module) if name not in ("__main__", "__mp_main__") else None
            if path and _roots.intersection(path.parents) and path.is_file():
                sources[name] = _Source(str(path), path.read_bytes(), _variables(module))
                while name := name.rpartition(".")[0]:
                    sources.setdefault(name, _Source("__init__.py", b"", {}))
        with running("sending the custom layers to the executors"):
            return cls(
                sources,
                cloudpickle.dumps(
                    (registered, {name: NAMED[name] for name in names if name in NAMED})
                ),
            )

    def install(self) -> None:
        """Spark reuses its Python workers, so an earlier job's modules are dropped first."""
        for finder in [each for each in sys.meta_path if isinstance(each, _Finder)]:
            sys.meta_path.remove(finder)
            for name in finder.sources:
                sys.modules.pop(name, None)
        sys.meta_path.insert(0, _Finder(self.sources))
        with running("loading the custom layers"):
            registered, classes = pickle.loads(self.objects)
        REGISTERED.update(registered)
        NAMED.update(classes)


def is_installed() -> bool:
    """Whether this process runs code that a driver sent."""
    return any(isinstance(each, _Finder) for each in sys.meta_path)


@dataclass(eq=False)
class _Finder(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    sources: Mapping[str, _Source]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in self.sources else None

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name, data in self.sources[module.__name__].variables.items():
            with suppress(Exception):
                setattr(module, name, pickle.loads(data))

    def get_filename(self, fullname: str) -> str:
        return self.sources[fullname].path

    def get_data(self, path: str) -> bytes:
        for known, text, _ in self.sources.values():
            if known == path:
                return text
        raise FileNotFoundError(path)


def _home(factory: Any) -> str:
    """The module of a class, a function or a `functools.partial`."""
    return str(getattr(getattr(factory, "func", factory), "__module__", ""))


def _note_root(module: ModuleType) -> None:
    if path := _source_path(module):
        depth = module.__name__.count(".") + (path.name == "__init__.py")
        _roots.add(path.parents[min(depth, len(path.parents) - 1)])


def is_users_module(module: ModuleType) -> bool:
    """Whether it is a file of the user's own, which other processes may lack."""
    return module.__name__ != "__main__" and _source_path(module) is not None


def _source_path(module: object) -> Path | None:
    path = getattr(module, "__dict__", {}).get("__file__")
    if isinstance(path, str) and path.endswith(".py") and os.path.isabs(path) and _is_users(path):
        return Path(path)
    return None


def _is_users(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and "-packages/" not in path


_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), *sparkdl.__path__)
)
