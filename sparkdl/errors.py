"""The errors that users see, and helpers for wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SparkdlError(Exception):
    """A failure whose message is complete: it names the cause and, where there is one, the fix."""


class BadRecord(SparkdlError):
    """One record cannot be used. This is what `onBadRecord` can skip."""

    def stopping(self, place: str) -> "BadRecord":
        """The error that ends a job at the record `place`."""
        return BadRecord(f"{place}: {self} To leave out such records, use -onBadRecord skip.")


class DiskFull(SparkdlError):
    """A write failed for lack of space, or of quota."""


class SettingError(SparkdlError, ValueError):
    """A flag or a setting's value that cannot be used."""


class UnknownSettingError(SettingError, AttributeError):
    """A mistyped attribute of a Config."""


class Stopped(KeyboardInterrupt):
    """Training stopped because it was asked to. The message says how to go on."""

    #: The exit status of a command that ends with this.
    status = 130


def suggest(name: str, known: Iterable[str]) -> str:
    """' Did you mean "x"?' for the known name nearest to `name`, or '' when none is near."""
    by_folded = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f' Did you mean "{by_folded[near[0]]}"?' if near else ""


def suggest_or_list(name: str, known: Iterable[str]) -> str:
    """Like `suggest`, but lists the choices when none is near."""
    choices = list(known)
    return suggest(name, choices) or f" The choices are: {format_names(choices, 30)}."


def format_names(names: Iterable[str], most: int = 12) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more if listed else "none"


def format_shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """The first line of an error's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of any SparkdlError raised inside."""
    try:
        yield
    except SparkdlError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__
