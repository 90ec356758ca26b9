"""What a search is asked to do, from Python or from a TOML file."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sparkdl.config.settings import positive, whole
from sparkdl.errors import SettingError, located, suggest_or_list
from sparkdl.extras import require_extra
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.text import decode_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TOP_KEYS = (
    *("metric", "goal", "algorithm", "pruner", "seed", "max_parameters", "max_latency_ms"),
    *("space", "search", "train"),
)


@dataclass(frozen=True)
class SearchTrialSpec:
    max_trial_count: int
    max_parallel_trial_count: int = 1
    #: By default, half of `max_trial_count`.
    max_failed_trial_count: int | None = None
    #: Fields of the solver and of layers, and Config's settings, for these trials alone.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check(self, "max_trial_count", positive)
        _check(self, "max_parallel_trial_count", positive)
        _check(self, "max_failed_trial_count", whole, optional=True)
        object.__setattr__(self, "settings", flattened(self.settings, "settings"))

    @property
    def _most_failures(self) -> int:
        if self.max_failed_trial_count is None:
            return self.max_trial_count // 2
        return self.max_failed_trial_count


@dataclass(frozen=True)
class TrainTrialSpec:
    #: How many of the best are trained at each ranking, and at once.
    max_parallel_trial_count: int = 1
    #: The search trials between rankings. By default there is one ranking, at the end.
    frequency: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check(self, "max_parallel_trial_count", positive)
        _check(self, "frequency", positive, optional=True)
        object.__setattr__(self, "settings", flattened(self.settings, "settings"))


def require_packages() -> None:
    for module in ("optuna", "matplotlib"):
        require_extra(module, "search", "A search")


def checked(name: str, convert: Callable[[Any], Any], value: object, optional: bool = False) -> Any:
    try:
        return None if optional and value is None else convert(value)
    except SettingError as error:
        raise SettingError(f"{name} {error}") from None


def _check(spec: object, name: str, convert: Callable[[Any], Any], optional: bool = False) -> None:
    object.__setattr__(spec, name, checked(name, convert, getattr(spec, name), optional))


def flattened(table: object, what: str, leaves: tuple[str, ...] = ()) -> dict[str, Any]:
    """TOML nests a key that has dots and no quotes. A table with one of `leaves` is a value."""
    if not isinstance(table, Mapping):
        raise SettingError(f"{what} must be a table of keys and values, not {table!r}.")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        found = {str(key): value}
        if _nests(str(key), value, leaves):
            found = {f"{key}.{rest}": each for rest, each in flattened(value, what, leaves).items()}
        if twice := flat.keys() & found:
            raise SettingError(f'"{min(twice)}" is in the {what} twice. Keep one.')
        flat |= found
    return flat


def _nests(key: str, value: object, leaves: tuple[str, ...]) -> bool:
    if not (isinstance(value, Mapping) and value) or set(leaves) & set(value):
        return False
    is_block = key == "solver" or key.endswith("_param")
    return not leaves or is_block or all(isinstance(each, Mapping) for each in value.values())


def parse_spec(data: bytes, name: str) -> dict[str, Any]:
    """The keywords of Search."""
    refuse_impostor(data, name)
    with located(name):
        spec = _parse_toml(decode_text(data))
        _check_keys(spec, _TOP_KEYS, "the spec")
        for key, kind in (("search", SearchTrialSpec), ("train", TrainTrialSpec)):
            table = spec.get(key, {})
            _check_keys(table, [each.name for each in fields(kind)], f"[{key}]")
            if key == "search" and "max_trial_count" not in table:
                raise SettingError("it needs a table [search], with a max_trial_count.")
            with located(f"[{key}]"):
                spec[key] = kind(**table)
    return spec


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if "\u201c" in text or "\u201d" in text:
            hint = " Replace its typographic quotes with straight ones."
        elif "\u00a0" in text:
            hint = " Replace its non-breaking spaces with plain ones."
        raise SettingError(f"it is not valid TOML: {error}.{hint}") from None


def _check_keys(table: object, known: Collection[str], where: str) -> None:
    if not isinstance(table, Mapping):
        raise SettingError(f"{where} must be a table.")
    for key in table:
        if key not in known:
            misplaced = key in _TOP_KEYS and " It belongs before the first table."
            hint = misplaced or suggest_or_list(key, known)
            raise SettingError(f'{where} has no key "{key}".{hint}')
