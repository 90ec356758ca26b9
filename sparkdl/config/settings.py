"""The descriptor that declares a setting, and the converters that check its values."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, Generic, TypeVar, overload

from sparkdl.errors import SettingError, suggest_or_list

T = TypeVar("T")
#: Sockets refuse a timeout that is much longer than this.
_MAX_SECONDS = 1e6
_BYTES_IN = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class Setting(Generic[T]):
    """One setting of a Config: an attribute, a flag and a line of help.

    `convert` takes a Python value or a flag's text, and raises SettingError on a bad one.
    A setting with no `metavar` is a switch: its flag takes no value, and sets `switch_to`.
    `default_from` computes the default from the object, where it depends on more than the setting.

    A value that has been set is kept in the object's `__dict__`, under the setting's name.
    """

    name: str

    def __init__(
        self,
        flag: str | None,
        convert: Callable[[Any], T],
        default: T,
        help: str,
        metavar: str | None = None,
        switch_to: bool = True,
        default_from: Callable[[Any], T] | None = None,
    ) -> None:
        self.flag = flag
        self.convert = convert
        self.default = default
        self.help = help
        self.metavar = metavar
        self.switch_to = switch_to
        self._default_from = default_from

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> "Setting[T]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return self.value_in(instance)

    def value_in(self, instance: Any) -> T:
        """Returns the value that was set, or else the default."""
        values: dict[str, T] = vars(instance)
        if self.name in values:
            return values[self.name]
        if self._default_from is not None:
            return self._default_from(instance)
        return self.default

    def __set__(self, instance: object, value: object) -> None:
        """Checks and stores a value. None, or an empty text, restores the default."""
        try:
            converted = None if value is None else self.convert(value)
        except SettingError as error:
            flag = f" (-{self.flag})" if self.flag not in (None, self.name) else ""
            raise SettingError(f"{self.name}{flag} {error}") from None
        if converted is None or converted == "":
            vars(instance).pop(self.name, None)
        else:
            vars(instance)[self.name] = converted


def given_settings(instance: object) -> Mapping[str, Any]:
    """Returns the settings that the user has set, by name, even those set to their defaults."""
    return {
        name: value
        for name, value in vars(instance).items()
        # Merely reading a list of names stores an empty one, which the user may then edit.
        if isinstance(getattr(type(instance), name, None), Setting) and value != []
    }


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "1", "yes"):
        return True
    if word in ("false", "0", "no"):
        return False
    raise SettingError(f"must be true or false, not {value!r}.")


def positive(value: object) -> int:
    digits = str(value).strip()
    if not (digits.isdecimal() and int(digits) > 0):
        raise SettingError(f"must be a whole number, 1 or more, not {value!r}.")
    return int(digits)


def whole(value: object) -> int:
    if not str(value).strip().isdecimal():
        raise SettingError(f"must be a whole number, 0 or more, not {value!r}.")
    return int(str(value))


def number(value: object) -> float:
    """Takes a decimal number or a fraction, such as 1/255."""
    try:
        return float(Fraction(str(value).strip()))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise SettingError(f"must be a number, not {value!r}.") from None


def above_zero(value: object) -> float:
    amount = number(value)
    if amount <= 0:
        raise SettingError(f"must be a number above 0, not {value!r}.")
    return amount


def seconds(value: object) -> float:
    return min(above_zero(value), _MAX_SECONDS)


def byte_size(value: object) -> int:
    """Takes an int of bytes, or a text with a unit. As in Spark, "1k" and "1kb" are 1,024 bytes."""
    if type(value) is int and value >= 0:
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b)", str(value).strip().lower())
    if not match:
        raise SettingError(f"must be a size with its unit, such as 500m or 20g, not {value!r}.")
    return round(Fraction(match[1]) * _BYTES_IN[match[2]])


def port_range(value: object) -> tuple[int, int]:
    """Takes a text such as "40000-40100", or a pair of ports."""
    given = "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"(\d+)\s*[-:]\s*(\d+)", given.strip())
    if not (match and 0 < int(match[1]) <= int(match[2]) < 65536):
        raise SettingError(f"must be a range of ports, such as 40000-40100, not {value!r}.")
    return int(match[1]), int(match[2])


def image_size(value: object) -> tuple[int, int]:
    """Takes a text such as "256" or "240x320", and returns the height and the width."""
    match = re.fullmatch(r"([1-9]\d{0,3})(?:\s*[x,]\s*([1-9]\d{0,3}))?", str(value).strip().lower())
    if not match:
        raise SettingError(
            f"must be a size such as 256, or height x width as in 240x320, not {value!r}."
        )
    return int(match[1]), int(match[2] or match[1])


def text(value: object) -> str:
    """Takes a string or a path. CaffeOnSpark's notebooks unset a setting with an empty string."""
    if not isinstance(value, str | os.PathLike):
        raise SettingError(f"must be text, not {value!r}.")
    return os.fsdecode(value)


def name_or_number(value: object) -> str:
    return str(value) if isinstance(value, int) else text(value)


def names(value: object) -> list[str]:
    """Takes a list of names, or one string with commas between the names."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, Iterable):
        raise SettingError(f"must be a list of names, not {value!r}.")
    stripped = [text(item).strip() for item in items]
    return [name for name in stripped if name]


def column_names(value: object) -> list[str]:
    """Those in a list are taken as they are, since a column's name may begin with a space."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [text(each) for each in value]
    return names(value)


def choice(*names: str) -> Callable[[object], str]:
    """Returns a converter that takes any of `names`, in upper or lower case."""
    return one_of({name.lower(): name for name in names})


def accelerator_name(value: object) -> str:
    """The nearest spelling to "gpu" and to "tpu" is "cpu", which nobody means by them."""
    meant = {"gpu": "cuda", "tpu": "xla"}.get(str(value).strip().lower())
    if meant:
        raise SettingError(f'cannot be {value!r}. Did you mean "{meant}"?')
    return choice("auto", "cpu", "cuda", "xla")(value)


def one_of(choices: dict[str, T]) -> Callable[[object], T]:
    """Returns a converter that takes a key of `choices`, in any case, or one of its values."""

    def convert(value: object) -> T:
        key = str(value).strip().lower()
        known = {str(meaning): meaning for meaning in choices.values()} | choices
        if key not in known:
            raise SettingError(f"cannot be {value!r}.{suggest_or_list(key, choices)}")
        return known[key]

    return convert
