"""The errors that users see, and helpers for wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SparkdlError(Exception):
    """A failure whose message is complete: it names the cause and, where there is one, the fix."""


class BadRecord(SparkdlError):
    """One record cannot be used. This is what `onBadRecord` can skip."""

    def stopping(self, place: str) -> "BadRecord":
        """Returns the error that ends a job at the record that `place` names."""
        return BadRecord(f"{place}: {self} To leave out such records, use -onBadRecord skip.")


class DiskFull(SparkdlError):
    """A write failed for lack of space, or of quota."""


class ProgramFailed(SparkdlError):
    """A program that `launch` has started has failed by itself, or has been killed too often."""

    #: That of the process which failed first. For a signal, it is 128 more than its number.
    exitStatus = 1


class SettingError(SparkdlError, ValueError):
    """A flag or a setting's value that cannot be used."""


class UnknownSettingError(SettingError, AttributeError):
    """A mistyped attribute of a Config."""


class Stopped(KeyboardInterrupt):
    """Training stopped because it was asked to. The message says how to go on."""

    #: The exit status of a command that ends with this.
    status = 130


def suggest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns ' Did you mean "x"?' for the known name nearest to `name`, or '' if none is near.

    `cutoff` is the least similarity, from 0 to 1, that counts as near.
    """
    by_folded = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=cutoff)
    return f' Did you mean "{by_folded[near[0]]}"?' if near else ""


def suggest_or_list(name: str, known: Iterable[str]) -> str:
    """Works like `suggest`, but lists the choices when none is near."""
    choices = list(known)
    return suggest(name, choices) or f" The choices are: {format_names(choices, 30)}."


def format_names(names: Iterable[str], most: int = 12) -> str:
    """Joins the first `most` names with commas, and counts the rest."""
    listed = list(names)
    if not listed:
        return "none"
    shown = ", ".join(listed[:most])
    if len(listed) > most:
        return f"{shown} and {len(listed) - most} more"
    return shown


def format_shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def format_count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` before the message of any SparkdlError raised inside."""
    try:
        yield
    except SparkdlError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__
