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

Assignment = tuple[Setting[Any], object]


def parse_flags(args: Sequence[object], settings: Iterable[Setting[Any]]) -> Iterator[Assignment]:
    """The setting and the value of each flag, in order."""
    by_flag = {setting.flag: setting for setting in settings if setting.flag}
    words = [str(arg) for arg in args]
    while words:
        word = words.pop(0)
        if not (match := _FLAG.fullmatch(word)):
            dash = word[:1] in ("\u2013", "\u2014", "\u2212")
            hint = "It begins with a typographic dash: retype it." if dash else "See -help."
            raise SettingError(f'"{word}" is neither a flag nor a flag\'s value. {hint}')
        setting, value = _look_up(match[1], by_flag), match[2]
        if setting.metavar and value is None:
            if not words or _FLAG.fullmatch(words[0]):
                raise SettingError(f"{word} needs a value: {word} {setting.metavar}")
            value = words.pop(0)
        elif value is None and words and words[0].lower() in ("true", "false"):
            value = words.pop(0)
        yield setting, value if setting.metavar else _switched(setting, value)


def parse_mapping(
    args: Mapping[str, object], settings: Iterable[Setting[Any]]
) -> Iterator[Assignment]:
    """Like `parse_flags`, from flags (with or without dashes) or attribute names to values."""
    by_name = {setting.name: setting for setting in settings}
    by_flag = {setting.flag: setting for setting in by_name.values() if setting.flag}
    for key, value in args.items():
        name = str(key).lstrip("-")
        setting = _look_up(name, by_name | by_flag)
        is_switch = name in by_flag and not setting.metavar
        yield setting, _switched(setting, value) if is_switch else value


def describe_flags(settings: Iterable[Setting[Any]]) -> str:
    """The lines of -help."""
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
    if flag in _CAPTION_FLAGS:
        raise SettingError(
            f"-{flag} belongs to CaffeOnSpark's COCO caption tools, which sparkdl does not have."
        )
    if flag not in known:
        # An attribute's name is an easy slip for its flag: -modelPath for -model.
        named = [f"-{each.flag}" for each in known.values() if each.name.lower() == flag.lower()]
        hint = f' Did you mean "{named[0]}"?' if named else ""
        hint = hint or suggest(f"-{flag}", [f"-{name}" for name in known]) or " See -help."
        raise SettingError(f"there is no flag -{flag}.{hint}")
    return known[flag]


def _switched(setting: Setting[Any], value: object) -> bool:
    try:
        return (value in (None, "") or boolean(value)) == setting.switch_to
    except SettingError as error:
        raise SettingError(f"-{setting.flag} {error}") from None
