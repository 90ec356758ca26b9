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
#: The classes and functions that nets name in `__main__`, which no other process can import.
NAMED: dict[str, Any] = {}

#: The folders from which users' modules have been imported.
_roots: set[Path] = set()
_MAX_VARIABLE_BYTES = 16 << 20
_PYTHON_2_NAMES = ("xrange", "unicode", "basestring", "long", "cPickle", "Queue", "iteritems")
#: The folders whose code is not the user's own. Each ends with a separator.
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), *sparkdl.__path__)
)
#: Under spark-submit these come from Spark's own folder, which is none of those.
_SPARKS_PACKAGES = ("pyspark", "py4j")


def register(name: str, factory: Callable[..., Any]) -> None:
    REGISTERED[name] = factory
    if module := sys.modules.get(module_name(factory)):
        _note_root(module)


def find(name: str, folder: str | None) -> Any:
    """Imports the class or function "module.name" or "module:name". `folder` is the prototxt's."""
    module, _, member = name.replace(":", ".").rpartition(".")
    if not module:
        raise SparkdlError(f'"{name}" does not say where it is. Write it as "module.{name}".')
    if name in NAMED and is_installed():
        return NAMED[name]
    loaded = _import_module(module, folder)
    found = getattr(loaded, member, None)
    if not callable(found):
        known = [key for key, value in vars(loaded).items() if callable(value)]
        raise SparkdlError(
            f'the module "{module}" has no class "{member}".{suggest(member, known)}'
        )
    if module == "__main__":
        NAMED[name] = found
    return found


def _import_module(name: str, folder: str | None) -> ModuleType:
    """Looks in `sys.path` first, and then in the working directory and in `folder`."""
    for place in filter(None, (os.getcwd(), folder)):
        top = Path(place, name.partition(".")[0])
        if place not in sys.path and (top.is_dir() or top.with_suffix(".py").exists()):
            sys.path.append(place)
    importlib.invalidate_caches()
    with running(f'importing "{name}"'):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            is_this_module = f"{name}.".startswith(f"{error.name}.")
            if not is_this_module:
                raise
            raise SparkdlError(
                f'there is no Python module "{name}". Put it beside the prototxt, in the working '
                "directory or on PYTHONPATH."
            ) from None
    _note_root(module)
    return module


@contextmanager
def running(what: str, failure: type[SparkdlError] = SparkdlError) -> Iterator[None]:
    """Turns an exception of the user's code into a `failure` that shows the user's own frames."""
    try:
        yield
    except SparkdlError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if _is_users_frame(each.filename)]
        where = "".join(traceback.format_list(own[-5:])).rstrip()
        cause = str(error).removesuffix(".")
        message = f"{what} raised {type(error).__name__}: {cause}.{_hint_for(error)}\n{where}"
        # A package that this host lacks is no fault of a record, which could then be skipped.
        kind = SparkdlError if isinstance(error, ImportError) else failure
        raise kind(message.rstrip()) from error


def _is_users_frame(filename: str) -> bool:
    """cloudpickle gives one name to the files of all the code that it has carried."""
    return filename == "<dynamic-code>" or (filename[0] != "<" and _is_users_file(filename))


def _hint_for(error: Exception) -> str:
    if isinstance(error, SyntaxError) or getattr(error, "name", "") in _PYTHON_2_NAMES:
        return " If it was written for Python 2, port it to Python 3."
    if isinstance(error, ModuleNotFoundError) and is_installed():
        return " Install it on the executors or, if it is yours, import it at the top of the file."
    return ""


class _Source(NamedTuple):
    """One of the user's modules, as it is sent."""

    path: str
    #: The file's content. It is empty for a namespace package.
    text: bytes
    #: Its variables, each pickled: the driver may have changed them since the import.
    variables: Mapping[str, bytes]


def _variables(module: ModuleType) -> dict[str, bytes]:
    found = {}
    for name, value in vars(module).items():
        if name.startswith("__") or callable(value) or isinstance(value, ModuleType):
            continue
        # What cannot be pickled, such as a lock or an open file, is made anew by the import.
        with suppress(Exception):
            data = pickle.dumps(value)
            if len(data) <= _MAX_VARIABLE_BYTES:
                found[name] = data
    return found


def _loaded_sources() -> dict[str, _Source]:
    """Returns every loaded module that lies in a folder from which a user's module came."""
    sources: dict[str, _Source] = {}
    for name, module in list(sys.modules.items()):
        if name in ("__main__", "__mp_main__"):
            continue
        path = _source_path(module)
        if path and _roots.intersection(path.parents) and path.is_file():
            sources[name] = _Source(str(path), path.read_bytes(), _variables(module))
            # Its parents must be importable too, even if they are namespace packages.
            package = name.rpartition(".")[0]
            while package:
                sources.setdefault(package, _Source("__init__.py", b"", {}))
                package = package.rpartition(".")[0]
    return sources


@dataclass(frozen=True)
class UserCode:
    """The user's loaded modules as source, and what has no importable name as a pickle."""

    sources: Mapping[str, _Source]
    objects: bytes

    @classmethod
    def gather(cls, types: Iterable[str], names: Collection[str]) -> "UserCode":
        """Collects what a job needs whose layers have these `types`, and `find` these `names`."""
        registered = {name: REGISTERED[name] for name in types if name in REGISTERED}
        if not (registered or names):
            return cls({}, b"")
        import cloudpickle

        sources = _loaded_sources()
        named = {name: NAMED[name] for name in names if name in NAMED}
        with running("sending the custom layers to the executors"):
            return cls(sources, cloudpickle.dumps((registered, named)))

    def install(self) -> None:
        """Makes the code importable in this process.

        Spark reuses its Python workers, so an earlier job's modules are dropped first.
        """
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
    """Returns whether this process runs code that a driver sent."""
    return any(isinstance(each, _Finder) for each in sys.meta_path)


@dataclass(eq=False)
class _Finder(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports the modules that a driver sent, from memory."""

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


def module_name(factory: Any) -> str:
    """Returns the name of the module of a class, a function or a `functools.partial`."""
    unwrapped = getattr(factory, "func", factory)
    return str(getattr(unwrapped, "__module__", ""))


def _note_root(module: ModuleType) -> None:
    if root := root_of(module):
        _roots.add(root)


def root_of(module: ModuleType) -> Path | None:
    """Returns the folder that holds the module's top-level package, if it is the user's own."""
    path = _source_path(module)
    if path is None:
        return None
    depth = module.__name__.count(".")
    if path.name == "__init__.py":
        depth += 1
    return path.parents[min(depth, len(path.parents) - 1)]


def is_users_module(module: ModuleType) -> bool:
    """Returns whether it is a file of the user's own, which other processes may lack."""
    return module.__name__ != "__main__" and _source_path(module) is not None


def _source_path(module: object) -> Path | None:
    attributes = getattr(module, "__dict__", {})
    if str(attributes.get("__name__")).partition(".")[0] in _SPARKS_PACKAGES:
        return None
    path = attributes.get("__file__")
    if (
        isinstance(path, str)
        and path.endswith(".py")
        and os.path.isabs(path)
        and _is_users_file(path)
    ):
        return Path(path)
    return None


def _is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and "-packages/" not in path
