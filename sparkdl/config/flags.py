"""Command-line flags as CaffeOnSpark takes them: one dash or two, and never abbreviated."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sparkdl.config.settings import Setting, boolean
from sparkdl.errors import SettingError, suggest

_CAPTION_FLAGS = (
    "captionFile",
    "captionLength",
    "embeddingDFDir",
    "imageCaptionDFDir",
    "vocabDir",
    "vocabSize",
)
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)

_TYPOGRAPHIC_DASHES = ("\u2013", "\u2014", "\u2212")
_DASHES = ("-", *_TYPOGRAPHIC_DASHES)

Assignment = tuple[Setting[Any], object]


def parse_flags(args: Sequence[object], settings: Iterable[Setting[Any]]) -> Iterator[Assignment]:
    """Yields the setting and the value of each flag, in order."""
    by_flag = {setting.flag: setting for setting in settings if setting.flag}
    words = [str(arg) for arg in args]
    while words:
        word = words.pop(0)
        match = _FLAG.fullmatch(word)
        if not match:
            hint = "See -help."
            if word.startswith(_TYPOGRAPHIC_DASHES):
                hint = "It begins with a typographic dash: retype it."
            raise SettingError(f'"{word}" is neither a flag nor a flag\'s value. {hint}')
        flag, value = match.groups()
        setting = _look_up(flag, by_flag)
        if setting.metavar:
            if value is None:
                if not words or _FLAG.fullmatch(words[0]):
                    raise SettingError(f"{word} needs a value: {word} {setting.metavar}")
                value = words.pop(0)
            yield setting, value
        else:
            if value is None and words and words[0].lower() in ("true", "false"):
                value = words.pop(0)
            yield setting, _switch_value(setting, value)


def split_flags(
    args: Sequence[str], settings: Iterable[Setting[Any]]
) -> tuple[list[str], list[str]]:
    """Returns the flags at the start, with their values, and the words after them or after "--"."""
    takes_value = {setting.flag for setting in settings if setting.metavar}
    end = 0
    while end < len(args) and args[end] != "--" and args[end].startswith(_DASHES):
        end += 2 if args[end].lstrip("-") in takes_value else 1
    rest = list(args[end:])
    return list(args[:end]), rest[1:] if rest[:1] == ["--"] else rest


def parse_mapping(
    args: Mapping[str, object], settings: Iterable[Setting[Any]]
) -> Iterator[Assignment]:
    """Works like `parse_flags`. A key is a flag, with or without dashes, or an attribute."""
    by_name = {setting.name: setting for setting in settings}
    by_flag = {setting.flag: setting for setting in by_name.values() if setting.flag}
    for key, value in args.items():
        name = str(key).lstrip("-")
        setting = _look_up(name, by_name | by_flag)
        is_switch = name in by_flag and not setting.metavar
        yield setting, _switch_value(setting, value) if is_switch else value


def describe_flags(settings: Iterable[Setting[Any]]) -> str:
    """Returns the lines of -help for these settings."""
    return "\n".join(
        textwrap.fill(
            setting.help,
            width=100,
            initial_indent=f"  -{setting.flag} {setting.metavar or ''} ".ljust(34),
            subsequent_indent=" " * 34,
        )
        for setting in settings
        if setting.flag
    )


def _look_up(flag: str, known: Mapping[str, Setting[Any]]) -> Setting[Any]:
    if flag in known:
        return known[flag]
    if flag in _CAPTION_FLAGS:
        raise SettingError(
            f"-{flag} belongs to the COCO caption tools. See sparkdl captions -help."
        )
    # Users often type an attribute's name for its flag, such as -modelPath for -model.
    meant = [each.flag for each in known.values() if each.name.lower() == flag.lower()]
    if meant:
        hint = f' Did you mean "-{meant[0]}"?'
    else:
        hint = suggest(f"-{flag}", [f"-{name}" for name in known]) or " See -help."
    raise SettingError(f"there is no flag -{flag}.{hint}")


def _switch_value(setting: Setting[Any], value: object) -> bool:
    """Returns what a switch sets its setting to. A switch with no value is on."""
    try:
        is_on = value in (None, "") or boolean(value)
    except SettingError as error:
        raise SettingError(f"-{setting.flag} {error}") from None
    return setting.switch_to if is_on else not setting.switch_to
