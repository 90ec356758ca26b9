"""What the user has asked to run: a script, a command or a function."""

import functools
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

from sparkdl import user_code
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.launcher.source_files import source_files
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import local_path

Launchable = str | os.PathLike[str] | Sequence[object] | Callable[..., Any]

_FUNCTION_RUNNER = ["-m", "sparkdl.launcher.function_runner"]


@dataclass(frozen=True)
class Script:
    #: What messages call it.
    title: str
    #: The folder of the user's own modules.
    folder: Path
    #: The file that is run, if it is one of the driver's.
    path: Path | None = None
    #: The words after `path`, or else the whole command. A function's are only for showing.
    arguments: Sequence[str] = ()
    is_python_file: bool = False
    #: The pickle of a function and its arguments.
    function: bytes | None = None

    @staticmethod
    def of(program: Launchable, args: Iterable[object], storage: Storage) -> "Script":
        if isinstance(args, str | bytes | dict) or not isinstance(args, Iterable):
            raise SettingError(f'args must be a list, such as ["--epochs", "3"], not {args!r:.80}.')
        if callable(program):
            return _of_function(program, list(args))
        if isinstance(program, str | os.PathLike):
            return _of_file(os.fspath(program), _as_words(args), storage)
        if not (isinstance(program, list | tuple) and program):
            raise SettingError(
                "the program must be a script's path, a command as a list, or a function, not "
                f"{program!r:.80}."
            )
        return _of_command(_as_words([*program, *args]))

    @property
    def is_for_python(self) -> bool:
        return self.is_python_file or self.function is not None

    def words(self, is_sent: bool) -> list[str]:
        """The command, or else Python's arguments. With `is_sent`, its paths are a node's."""
        folder = _place_of(self.folder, or_else=Path()) if is_sent else self.folder
        if self.function is not None:
            return [*_FUNCTION_RUNNER, str(folder)]
        if self.path is None:
            return list(self.arguments)
        # With "./", neither is a name looked for on the PATH nor a dash taken for an option.
        path = os.path.join(os.curdir, folder / self.path.relative_to(self.folder))
        return [path, *self.arguments]

    def files(self, extra: Iterable[Path], left_out: Path | None) -> dict[Path, Path]:
        """The driver's file for each path in a node's working directory."""
        sources = source_files(self.folder, left_out)
        if self.path:
            sources.append(self.path)
        top = _place_of(self.folder, or_else=Path())
        files = {top / each.relative_to(self.folder): each for each in sources}
        for given in extra:
            place = _place_of(given, or_else=Path(given.name))
            below = list(Storage().walk(str(given))) if given.is_dir() else [""]
            for name in below:
                source = files.setdefault(place / name, given / name)
                if not source.samefile(given / name):
                    raise SparkdlError(
                        f"{source} and {given / name} would both be {place / name} on the "
                        "executors. Rename one."
                    )
        return files


def find_local(path: str, what: str, storage: Storage) -> Path:
    if local_path(path) is None:
        raise SettingError(f"the {what} {path} must be on the driver's disk. Copy it there.")
    return Path(storage.find(path, what))


def _place_of(path: Path, or_else: Path) -> Path:
    """What lies in the driver's working directory has the same relative path on a node."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else or_else


def _of_file(given: str, arguments: list[str], storage: Storage) -> Script:
    try:
        path = find_local(given, "script", storage)
    except SettingError:
        raise
    except SparkdlError as error:
        hint = ' A command is a list, such as ["python", "train.py"].' if " " in given else ""
        raise SparkdlError(f"{error}{hint}") from None
    if path.is_dir():
        raise SparkdlError(f"the script {given} is a folder. Name a file in it.")
    is_python_file = path.suffix == ".py"
    if not (is_python_file or os.access(path, os.X_OK)):
        raise SparkdlError(
            f"{given} neither ends in .py nor is executable. Make it so with chmod +x, or give a "
            f"command that runs it, such as bash {given}."
        )
    return Script(path.name, path.parent, path, arguments, is_python_file)


def _of_command(words: list[str]) -> Script:
    """A relative path such as ./train names a file of the user's. Any other is the executors'."""
    # Of `env A=1 python train.py`, the script's name says the most.
    title = os.path.basename(next((each for each in words if each.endswith(".py")), words[0]))
    path = Path(os.path.abspath(words[0]))
    if os.sep in words[0] and not os.path.isabs(words[0]) and path.is_file():
        folder = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
        return Script(title, folder, path, words[1:])
    return Script(title, Path.cwd(), arguments=words)


def _of_function(function: Callable[..., Any], arguments: list[object]) -> Script:
    # This imports torch, which the other kinds do not need.
    from sparkdl.pickling import dumps

    bound = functools.partial(function, *arguments)
    name = getattr(bound.func, "__name__", "the function")
    shown = [reprlib.repr(each) for each in bound.args]
    shown += [f"{key}={reprlib.repr(value)}" for key, value in bound.keywords.items()]
    module = sys.modules.get(user_code.module_name(function))
    return Script(
        title=name,
        folder=(user_code.root_of(module) if module else None) or Path.cwd(),
        arguments=shown,
        function=dumps((function, arguments), f"{name} and its args"),
    )


def _as_words(values: Iterable[object]) -> list[str]:
    words = []
    for value in values:
        is_word = isinstance(value, str | os.PathLike | Number) and "\0" not in str(value)
        if not is_word:
            raise SettingError(
                f"a program's arguments are texts, paths and numbers, but one is {value!r:.80}."
            )
        words.append(os.fspath(value) if isinstance(value, os.PathLike) else str(value))
    return words
