"""What trainers and the driver say to each other: JSON and plain bytes, never pickles."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from multiprocessing.connection import Connection
from typing import Any, TypeAlias, get_args

from sparkdl.report.events import Note, Progress, Skipped, TrainerSummary, Validation

_MAX_HEADER_BYTES = 256 << 20


#: A message as it travels: its JSON, and then each of its `bytes` fields.
Frames: TypeAlias = list[bytes]


@dataclass(frozen=True)
class Hello:
    """A trainer is ready. Rank 0 gives the port at which the others find it."""

    rank: int
    host: str
    address: str
    port: int
    gpus: list[str]
    threads: int
    infiniband: bool
    torch: str


@dataclass
class Heartbeat:
    """A trainer's sign of life, which a thread of its own sends."""

    rank: int = 0
    #: Rises with each piece of work that it finishes.
    ticks: int = 0
    #: It is waiting for the other trainers.
    waiting: bool = False

    def tick(self) -> None:
        self.ticks += 1


@dataclass(frozen=True)
class Joined:
    """A task has begun, and is taking in its records."""

    ranks: list[int]
    host: str


@dataclass(frozen=True)
class Stop:
    """From the driver: take a snapshot, and stop. In answer: that has been done."""


@dataclass(frozen=True)
class Start:
    """The driver's answer, once every trainer is ready."""

    devices: list[str]
    backend: str
    address: str
    port: int


@dataclass(frozen=True)
class Saved:
    """A snapshot or, with no `state`, the final model."""

    iteration: int
    as_hdf5: bool
    model: bytes
    state: bytes | None = None
    #: It is only for recovery, and the next snapshot replaces it.
    temporary: bool = False


@dataclass(frozen=True)
class Rows:
    """A batch that an HDF5Output layer has for its file."""

    path: str
    npz: bytes

    @classmethod
    def of(cls, path: str, arrays: Mapping[str, Any]) -> "Rows":
        import numpy as np

        np.savez(buffer := io.BytesIO(), **arrays)
        return cls(path, buffer.getvalue())

    def arrays(self) -> dict[str, Any]:
        import numpy as np

        return dict(np.load(io.BytesIO(self.npz), allow_pickle=False))


@dataclass(frozen=True)
class Done:
    rank: int


@dataclass(frozen=True)
class Failed:
    rank: int
    host: str
    cause: str
    #: It lost touch with the others, which is the sign of a failure elsewhere.
    secondary: bool = False
    #: Another try might end otherwise.
    transient: bool = False


Event: TypeAlias = Progress | Validation | Note | Skipped | TrainerSummary | Saved | Rows
Message: TypeAlias = Event | Joined | Hello | Start | Heartbeat | Stop | Done | Failed
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def send(connection: Connection, message: Message) -> None:
    values = {field.name: getattr(message, field.name) for field in fields(message)}
    payloads = {name: values.pop(name) for name in list(values) if isinstance(values[name], bytes)}
    header = {"kind": type(message).__name__, "values": values, "payloads": list(payloads)}
    forward(connection, [json.dumps(header).encode(), *payloads.values()])


def forward(connection: Connection, frames: Frames) -> None:
    for frame in frames:
        connection.send_bytes(frame)


def receive_frames(connection: Connection, limit: int | None = None) -> Frames:
    """Raises EOFError or OSError when the other end has gone, or sends over `limit` in a field."""
    header = connection.recv_bytes(_MAX_HEADER_BYTES)
    with _well_formed():
        count = min(len(json.loads(header)["payloads"]), 2)
    return [header, *(connection.recv_bytes(limit) for _ in range(count))]


def receive(connection: Connection, limit: int | None = None) -> Message:
    first, *payloads = receive_frames(connection, limit)
    with _well_formed():
        header: dict[str, Any] = json.loads(first)
        values = header["values"] | dict(zip(header["payloads"], payloads, strict=True))
        message: Message = _KINDS[header["kind"]](**values)
    return message


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError):
        raise OSError("a malformed message") from None
