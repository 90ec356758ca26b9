"""The events of a gang that runs a user's own script. A `name` is such as "rank 3" or "ps 0"."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Started:
    name: str


@dataclass(frozen=True)
class Output:
    """What a process has printed next. Nearly always, each part ends with a whole line."""

    name: str
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class Reported:
    name: str
    #: The arguments of each call of `report`.
    calls: list[dict[str, float]]


@dataclass(frozen=True)
class Exited:
    """A process has ended without having been asked to."""

    name: str
    host: str
    #: It is negative for a signal.
    status: int
    last_stdout: list[str]
    last_stderr: list[str]


@dataclass(frozen=True)
class EndedOnRequest:
    name: str
    #: The last line that the process had printed on stderr when it was asked to end.
    last_line: str


@dataclass(frozen=True)
class ResultPiece:
    """The next bytes of the pickle that a rank's function has returned."""

    rank: int
    data: bytes


@dataclass(frozen=True)
class CheckpointPiece:
    """Some bytes of a file in a node's `checkpointDir`. They count once CheckpointChanged comes."""

    node: int
    path: str
    offset: int
    data: bytes


@dataclass(frozen=True)
class CheckpointChanged:
    node: int
    #: The files that have been sent whole, with the nanosecond at which each was last changed.
    written: dict[str, int]
    deleted: list[str]
    #: The files to delete first, since a written one needs their name or that of their folder.
    in_the_way: list[str]


ScriptEvent: TypeAlias = (
    Started
    | Output
    | Reported
    | Exited
    | EndedOnRequest
    | ResultPiece
    | CheckpointPiece
    | CheckpointChanged
)
