"""The values that a search may give each key."""

import itertools
import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol

from sparkdl.errors import SettingError, located, suggest_or_list
from sparkdl.search.specs import flattened

_KINDS = ("log", "uniform", "int", "choice")
_EXPECTED = {
    "choice": "numbers or texts, or of lists of those. Other values need build",
    "int": "whole numbers",
}
_MAX_GRID_POINTS = 1_000_000


class Tunable(Protocol):
    """What a trial trains, as far as a space needs to know it."""

    def copy(self) -> "Tunable": ...

    def update(self, values: Mapping[str, Any]) -> None:
        """Raises SettingError for a key that it lacks, or a value that the key cannot take."""

    def takes_integers(self, key: str) -> bool: ...


@dataclass(frozen=True)
class Dimension:
    """The values of one key. The names of the fields are stored with a study."""

    kind: str
    #: The choices, or the two ends.
    values: Sequence[Any]
    step: float | None = None

    @classmethod
    def read(cls, key: str, given: object) -> "Dimension":
        if not isinstance(given, Mapping):
            raise SettingError(
                f'"{key}" must say what to draw, as in {{ choice = [8, 16] }} or '
                f"{{ log = [1e-4, 1e-1] }}."
            )
        for name in given:
            if name not in (*_KINDS, "step"):
                raise SettingError(f'"{key}" has no "{name}".{suggest_or_list(name, _KINDS)}')
        kinds = [name for name in given if name != "step"]
        if len(kinds) != 1:
            raise SettingError(f'"{key}" needs exactly one of {", ".join(_KINDS)}.')
        kind = kinds[0]
        with located(f'"{key}"'):
            _check_values(kind, given[kind], given.get("step"))
        return cls(kind, list(given[kind]), given.get("step"))

    def suggest(self, trial: Any, key: str, integers: bool) -> Any:
        """Draws a value from an Optuna trial. `integers` says that the key takes only those."""
        if self.kind == "choice":
            return self.value_of(trial.suggest_categorical(key, self.points(key)))
        log = self.kind == "log"
        low = self.values[0]
        high = self._point(self._count() - 1) if self.step else self.values[1]
        if integers or self.kind == "int":
            return trial.suggest_int(key, int(low), int(high), step=int(self.step or 1), log=log)
        return trial.suggest_float(key, low, high, step=self.step, log=log)

    def value_of(self, recorded: Any) -> Any:
        """Returns the value that a trial's recorded parameter stands for."""
        lists = (each for each in self.values if isinstance(each, list | tuple))
        return next((list(each) for each in lists if _recorded(each) == recorded), recorded)

    def samples(self) -> list[Any]:
        """Returns a few values such that a field which takes them takes every value drawn."""
        if self.step:
            return [*self.values, self._point(1)]
        return list(self.values)

    def points(self, key: str) -> Sequence[Any]:
        """Returns the values that a grid gives this key, as trials record them."""
        if self.kind == "choice":
            return [_recorded(each) for each in self.values]
        if not (self.step or self.kind == "int"):
            raise SettingError(
                f'a grid needs a list of values for "{key}". '
                "Give it a choice, an int range or a step."
            )
        # One point too many is enough for the grid to be refused.
        count = min(self._count(), _MAX_GRID_POINTS + 1)
        return [self._point(index) for index in range(count)]

    def _count(self) -> int:
        low, high, step = self._decimals()
        return int((high - low) / step) + 1

    def _point(self, index: int) -> float:
        low, _, step = self._decimals()
        point = low + index * step
        return int(point) if point == int(point) else float(point)

    def _decimals(self) -> list[Decimal]:
        """Returns the ends and the step as decimals. In binary, three steps of 0.1 exceed 0.3."""
        return [Decimal(str(each)) for each in (*self.values, self.step or 1)]


def _recorded(choice: Any) -> Any:
    """Optuna cannot store a choice that is a list, so a trial records its JSON."""
    return json.dumps(choice, ensure_ascii=False) if isinstance(choice, list | tuple) else choice


def _is_choice(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_choice, value))
    return value is None or isinstance(value, int | float | str)


def _check_values(kind: str, values: Any, step: Any) -> None:
    def fits(value: Any) -> bool:
        if kind == "choice":
            return _is_choice(value)
        if isinstance(value, float):
            return kind != "int" and math.isfinite(value)
        return type(value) is int

    if not (isinstance(values, list | tuple) and values and all(map(fits, values))):
        what = _EXPECTED.get(kind, "numbers")
        raise SettingError(f"{kind} must be a list of {what}.")
    if kind != "choice":
        ordered = len(values) == 2 and values[0] <= values[1]
        if not ordered or (kind == "log" and values[0] <= 0):
            bound = ", above 0" if kind == "log" else ""
            raise SettingError(f"{kind} must be [low, high]{bound}.")
    if step is not None and kind not in ("uniform", "int"):
        raise SettingError("only uniform and int take a step.")
    if step is not None and not (fits(step) and step > 0):
        expected = "a whole number" if kind == "int" else "a number"
        raise SettingError(f"its step must be {expected} above 0.")


class Space:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.dimensions = {
            key: Dimension.read(key, value)
            for key, value in flattened(given, "space", _KINDS).items()
        }

    def check(self, candidate: Tunable, include: Callable[[str], bool] | None = None) -> None:
        """Fails if the candidate cannot take the values of a key. `include` selects the keys."""
        for key in filter(include, self.dimensions):
            for value in self.dimensions[key].samples():
                candidate.copy().update({key: value})

    def corners(self) -> list[dict[str, Any]]:
        """Returns two points: one with every key's first value, and one with every key's last."""
        first = {key: dimension.values[0] for key, dimension in self.dimensions.items()}
        last = {key: dimension.values[-1] for key, dimension in self.dimensions.items()}
        return [first, last]

    def examples(self) -> list[dict[str, Any]]:
        """Returns a few points, in which every choice and both ends of every range occur."""
        values = {key: dimension.values for key, dimension in self.dimensions.items()}
        count = max(map(len, values.values()), default=1)
        return [
            {key: each[min(index, len(each) - 1)] for key, each in values.items()}
            for index in range(count)
        ]

    def draw(self, trial: Any, candidate: Tunable) -> dict[str, Any]:
        return {
            key: dimension.suggest(trial, key, candidate.takes_integers(key))
            for key, dimension in self.dimensions.items()
        }

    def grid(self, seed: int) -> list[dict[str, Any]]:
        """Returns all the points, shuffled so that the first few already cover the space."""
        # Sorted, so that a search resumes at the same place after its keys have been reordered.
        keys = sorted(self.dimensions)
        axes = [list(dict.fromkeys(self.dimensions[key].points(key))) for key in keys]
        if math.prod(map(len, axes)) > _MAX_GRID_POINTS:
            raise SettingError(
                f"the grid has over {_MAX_GRID_POINTS:,} points. Use the algorithm tpe."
            )
        points = [dict(zip(keys, values, strict=True)) for values in itertools.product(*axes)]
        random.Random(seed).shuffle(points)
        return points
