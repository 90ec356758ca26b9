"""Decides which argument of a module's `forward` each column goes to."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, format_count, format_names


@dataclass(frozen=True)
class Argument:
    #: Its name. It is None for one that goes by position.
    keyword: str | None
    #: The places of its columns in inputCols. Several are joined into one vector.
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Binding:
    """One way to give the columns to `forward`."""

    arguments: tuple[Argument, ...]
    #: Where the columns go, in words for the user.
    description: str
    #: Every column goes to the argument of its own name.
    is_by_name: bool
    #: It is a guess, and the signature allows another.
    is_doubtful: bool


def call(module: nn.Module, arguments: Sequence[Argument], columns: Sequence[Tensor]) -> Any:
    """`columns` has a tensor for each of inputCols."""
    positional = []
    named = {}
    for argument in arguments:
        tensors = [columns[place] for place in argument.columns]
        if len(tensors) > 1:
            value = torch.cat([each.reshape(each.shape[0], -1) for each in tensors], 1)
        else:
            (value,) = tensors
        if argument.keyword is None:
            positional.append(value)
        else:
            named[argument.keyword] = value
    return module(*positional, **named)


def short_name(column: str) -> str:
    """A field of a struct, as in "tokens.input_ids", goes by its own name."""
    return column.rpartition(".")[2]


def possible_bindings(module: nn.Module, columns: Sequence[str]) -> list[Binding]:
    """The likeliest comes first. If the names settle it, there is no other."""
    forward = _Forward(module, columns)
    matched = forward.match_names()
    fills_all = all(name in matched for name in forward.required)
    if fills_all and len(matched) == len(columns):
        return [forward.binding({name: (place,) for name, place in matched.items()})]
    choices: list[dict[str | int, tuple[int, ...]]] = []
    if matched or not forward.positional:
        choices += forward.place_others(matched)
    choices += forward.place_others({})
    distinct = [each for place, each in enumerate(choices) if each not in choices[:place]]
    if not distinct:
        raise forward.mismatch(matched)
    return [forward.binding(each) for each in distinct]


class _Forward:
    """A choice maps a parameter's name, or a place in *args, to places in inputCols."""

    def __init__(self, module: nn.Module, columns: Sequence[str]) -> None:
        self._columns = columns
        # The wrapper that torch.compile makes takes *args and **kwargs.
        signature = inspect.signature(getattr(module, "_orig_mod", module).forward)
        parameters = list(signature.parameters.values())
        kinds = {each.kind for each in parameters}
        self._has_args = Parameter.VAR_POSITIONAL in kinds
        self._has_kwargs = Parameter.VAR_KEYWORD in kinds
        variable = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        named = [each for each in parameters if each.kind not in variable]
        self._names = [each.name for each in named]
        self.positional = [each.name for each in named if each.kind != Parameter.KEYWORD_ONLY]
        self.required = [each.name for each in named if each.default is Parameter.empty]

    def match_names(self) -> dict[str, int]:
        """The place of the column of each parameter that has one. Like Spark, it ignores case."""
        matched: dict[str, int] = {}
        for fold in (str, str.lower):
            for name in self._names:
                places = [
                    place
                    for place in range(len(self._columns))
                    if fold(self._short_name(place)) == fold(name) and place not in matched.values()
                ]
                if len(places) == 1:
                    matched.setdefault(name, places[0])
        return matched

    def place_others(self, matched: Mapping[str, int]) -> Iterator[dict[Any, tuple[int, ...]]]:
        """The ways to place the columns that `matched` leaves, with the likeliest first."""
        named: dict[Any, tuple[int, ...]] = {name: (place,) for name, place in matched.items()}
        others = [place for place in range(len(self._columns)) if place not in matched.values()]
        free = [name for name in self.positional if name not in matched]
        needed = [name for name in self.required if name not in matched]
        if len(needed) > len(others) or not set(needed) <= set(free):
            return
        if len(needed) == 1 and len(others) > 1:
            yield named | {needed[0]: tuple(others)}
        keywords = {self._short_name(place): (place,) for place in others}
        fits_kwargs = len(keywords) == len(others) and keywords.keys().isdisjoint(self._names)
        by_keyword = self._has_kwargs and fits_kwargs and not needed
        # An argument with a default, such as a flag, is a worse place than **kwargs.
        prefers_keywords = bool(matched) or not free
        if by_keyword and prefers_keywords:
            yield named | keywords
        if len(others) <= len(free) or self._has_args:
            targets = [*free, *range(len(others))]
            yield named | {targets[index]: (place,) for index, place in enumerate(others)}
        if by_keyword and not prefers_keywords:
            yield named | keywords

    def binding(self, choice: Mapping[Any, tuple[int, ...]]) -> Binding:
        # Hooks see only the arguments that go by position, so as many as possible do.
        leading: list[str | int] = []
        for target in (*self.positional, *range(len(choice))):
            if target not in choice:
                break
            leading.append(target)
        arguments = [Argument(None, choice[target]) for target in leading]
        arguments += [Argument(name, choice[name]) for name in choice if name not in leading]
        own_names = [target for target in choice if self._has_own_column(target, choice[target])]
        is_by_name = len(own_names) == len(choice)
        has_other_places = self._has_kwargs or any(name not in choice for name in self._names)
        joins = any(len(places) > 1 for places in choice.values())
        matched = self.match_names()
        ignores_names = len(self._names) > 1 and any(name not in own_names for name in matched)
        is_mixed = bool(own_names) and not is_by_name
        # A forward that names some arguments may well discard its **kwargs.
        may_be_discarded = bool(self._names) and any(name not in self._names for name in own_names)
        may_be_separate = joins and has_other_places
        return Binding(
            arguments=tuple(arguments),
            description="; ".join(self._describe(target, choice[target]) for target in choice),
            is_by_name=is_by_name,
            is_doubtful=is_mixed or ignores_names or may_be_discarded or may_be_separate,
        )

    def mismatch(self, matched: Mapping[str, int]) -> SparkdlError:
        start = f"the model's forward takes {format_names(self._names)}, but inputCols has"
        if missing := [name for name in self.required if name not in matched]:
            return SparkdlError(
                f"{start} {format_count(len(self._columns), 'column')} and none called "
                f'"{missing[-1]}". Give a column for each argument, under the argument\'s name.'
            )
        return SparkdlError(
            f"{start} {format_names(self._columns)}. Give a column for each argument, under the "
            "argument's name."
        )

    def _describe(self, target: str | int, places: tuple[int, ...]) -> str:
        columns = format_names(f'"{self._columns[place]}"' for place in places)
        name = "*args" if isinstance(target, int) else target
        if len(places) > 1:
            return f"{columns} joined into one vector as {name}"
        return f"{columns} as {name}"

    def _has_own_column(self, target: str | int, places: tuple[int, ...]) -> bool:
        return len(places) == 1 and self._short_name(places[0]).lower() == str(target).lower()

    def _short_name(self, place: int) -> str:
        return short_name(self._columns[place])
