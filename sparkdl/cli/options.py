"""The flags of the command itself, beside Config's."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sparkdl.config.flags import describe_flags, parse_flags
from sparkdl.config.settings import Setting, boolean, given_settings, text
from sparkdl.errors import SettingError


class _CommandFlags:
    master = Setting[str | None](
        "master", text, None, "The Spark master, outside spark-submit. Local by default.", "URL"
    )
    verbose = Setting("verbose", boolean, False, "Show Spark's own log.")


COMMAND_FLAGS: list[Setting[Any]] = [_CommandFlags.master, _CommandFlags.verbose]


@dataclass(frozen=True)
class Options:
    master: str | None
    verbose: bool
    #: The other flags, in a form that Config takes.
    rest: list[str]


def read_options(args: Sequence[str], others: Iterable[Setting[Any]]) -> Options:
    """Separates the command's own flags from `others`. Any further flag is refused."""
    flags = list(parse_flags(args, [*COMMAND_FLAGS, *others]))
    given = {setting.name: value for setting, value in flags}
    return Options(
        master=str(given.get("master", "")) or None,
        verbose=bool(given.get("verbose")),
        rest=[_as_flag(setting, value) for setting, value in flags if setting not in COMMAND_FLAGS],
    )


def _as_flag(setting: Setting[Any], value: object) -> str:
    if setting.metavar:
        return f"-{setting.flag}={value}"
    is_on = value == setting.switch_to
    return f"-{setting.flag}={is_on}"


class ToolFlags:
    """A tool's flags. A subclass declares them as a Config does, and its docstring is its help."""

    master = _CommandFlags.master
    verbose = _CommandFlags.verbose
    #: The names of the settings that must be given.
    required: tuple[str, ...] = ()

    def __init__(self, args: Sequence[str]) -> None:
        for setting, value in parse_flags(args, self.settings()):
            setattr(self, setting.name, value)
        for name in self.required:
            if name not in given_settings(self):
                setting = getattr(type(self), name)
                raise SettingError(f"-{setting.flag} is missing. {setting.help}")

    @classmethod
    def settings(cls) -> list[Setting[Any]]:
        return [each for each in vars(cls).values() if isinstance(each, Setting)] + COMMAND_FLAGS

    @classmethod
    def help(cls) -> str:
        return f"{inspect.getdoc(cls)}\n\n{describe_flags(cls.settings())}"
