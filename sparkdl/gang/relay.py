"""Stands in for a driver that the slots cannot reach: `python -m sparkdl.gang.relay`.

It runs on a host that they can reach, and admits them as the driver would. It passes on their bytes
without reading them, whenever the driver calls for them through `tunnel`. It also holds the program
for the slots to download. It ends when the driver says so, or has not called for a while.
"""

import base64
import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from sparkdl.errors import SparkdlError
from sparkdl.gang.addresses import Network
from sparkdl.gang.channel import Invitation, Listener, listen_for_slots

Kind = TypeVar("Kind", bound=Invitation)

#: The most bytes that one call carries, either way.
PIECE_BYTES = 4 << 20
#: A call waits this long for the slots to send something, and then this long for more.
_FIRST_WAIT_S = 0.25
_NEXT_WAIT_S = 0.005
#: However short the timeout, the driver may be silent for this long.
_LEAST_PATIENCE_S = 30
#: What a peer sends first, to say what it has come for.
_AS_SLOT = b"slot"
_FOR_PROGRAM = b"program"


@dataclass(frozen=True)
class RelayInvitation(Invitation):
    def connect(self) -> tuple[Connection, str]:
        connection, address = super().connect()
        connection.send_bytes(_AS_SLOT)
        return connection, address

    def download_program(self) -> bytes:
        with super().connect()[0] as connection:
            connection.send_bytes(_FOR_PROGRAM)
            return b"".join(iter(connection.recv_bytes, b""))


@dataclass(frozen=True)
class RelaySpec:
    network: Network
    #: Those of `listen_for_slots`.
    bind_address: str
    host: str


@dataclass(frozen=True)
class Upload:
    """A piece of the program."""

    offset: int
    data: bytes


@dataclass(frozen=True)
class Exchange:
    """Gives the slots the driver's bytes, and takes theirs. Empty bytes mean a hang-up."""

    #: A call that is repeated has the same number, and gets the same answer.
    number: int
    #: Each piece of bytes with the number of its connection.
    pieces: list[tuple[int, bytes]]
    #: The connections from which the driver takes nothing for now.
    paused: set[int]


@dataclass(frozen=True)
class Close:
    """Ends the relay, which hangs up on all slots."""


Request = Upload | Exchange | Close


def start_relay(spec: RelaySpec) -> dict[str, Any]:
    """Starts a relay on this host. Returns JSON values: its invitations, or an error."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # It outlives the process that starts it.
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    with process.stdin:
        pickle.dump(spec, process.stdin)
    threading.Thread(target=process.wait, daemon=True).start()
    with process.stdout:
        started: dict[str, Any] = pickle.load(process.stdout)
    return started


def call_relay(control: dict[str, Any], request: Request) -> Any:
    """Runs on the relay's host. Returns JSON values, or None if the relay has gone."""
    with (
        suppress(SparkdlError, AuthenticationError, EOFError, OSError),
        invitation_from_json(Invitation, control).connect()[0] as relay,
    ):
        relay.send(request)
        return relay.recv()
    return None


def invitation_from_json(kind: type[Kind], values: dict[str, Any]) -> Kind:
    secret = bytes.fromhex(values["secret"])
    return kind(values["host"], values["port"], values["timeout_s"], secret)


def _invitation_as_json(invitation: Invitation) -> dict[str, Any]:
    return asdict(invitation) | {"secret": invitation.secret.hex()}


class _Relay:
    def __init__(self, spec: RelaySpec) -> None:
        self._patience_s = max(spec.network.timeout_s, _LEAST_PATIENCE_S)
        self._for_slots = listen_for_slots(spec.network, spec.bind_address, spec.host)
        self._control = Listener("127.0.0.1", "127.0.0.1", Network(timeout_s=self._patience_s))
        self._program = tempfile.TemporaryFile()  # noqa: SIM115
        self._slots: dict[int, socket.socket] = {}
        self._numbers = itertools.count()
        self._last_number = -1
        self._last_answer: list[tuple[int, str]] = []

    def invitations(self) -> dict[str, Any]:
        return {
            "slots": _invitation_as_json(self._for_slots.invitation),
            "control": _invitation_as_json(self._control.invitation),
        }

    def serve(self) -> None:
        threading.Thread(target=self._admit_peers, daemon=True).start()
        request = None
        deadline = time.monotonic() + self._patience_s
        while not isinstance(request, Close) and time.monotonic() < deadline:
            if wait([self._control.socket], 1) and (caller := self._control.accept()):
                with suppress(EOFError, OSError), caller:
                    request = caller.recv()
                    caller.send(self._answer(request))
                deadline = time.monotonic() + self._patience_s

    def _answer(self, request: Request) -> list[tuple[int, str]]:
        if isinstance(request, Upload):
            self._program.seek(request.offset)
            self._program.write(request.data)
            self._program.flush()
        if not isinstance(request, Exchange):
            return []
        if request.number > self._last_number:
            self._deliver(request.pieces)
            self._last_number = request.number
            self._last_answer = self._collect(request.paused)
        return self._last_answer

    def _deliver(self, pieces: list[tuple[int, bytes]]) -> None:
        for number, data in pieces:
            # A slot that has gone is noticed when it is next read.
            with suppress(KeyError, OSError):
                if data:
                    self._slots[number].sendall(data)
                else:
                    self._slots.pop(number).close()

    def _collect(self, paused: set[int]) -> list[tuple[int, str]]:
        """What is not collected stays in the sockets, and so holds up the slots that send it."""
        pieces = []
        size = 0
        deadline = time.monotonic() + 2 * _FIRST_WAIT_S
        wait_s = _FIRST_WAIT_S
        while size < PIECE_BYTES and (found := take_pieces(self._slots, wait_s, paused)):
            pieces += [(number, base64.b64encode(data).decode()) for number, data in found]
            size += sum(len(data) for _, data in found)
            wait_s = _NEXT_WAIT_S
            if time.monotonic() > deadline:
                break
        return pieces

    def _admit_peers(self) -> None:
        while True:
            if peer := self._for_slots.accept():
                threading.Thread(target=self._welcome, args=(peer,), daemon=True).start()

    def _welcome(self, peer: Connection) -> None:
        with suppress(EOFError, OSError), peer:
            if peer.recv_bytes(len(_FOR_PROGRAM)) == _AS_SLOT:
                self._slots[next(self._numbers)] = socket.socket(fileno=os.dup(peer.fileno()))
                return
            offset = 0
            while piece := os.pread(self._program.fileno(), PIECE_BYTES, offset):
                peer.send_bytes(piece)
                offset += len(piece)
            peer.send_bytes(b"")


def take_pieces(
    streams: dict[int, socket.socket], wait_s: float, paused: Container[int] = ()
) -> list[tuple[int, bytes]]:
    """The bytes that have arrived on each. One that has ended gives none, and is removed."""
    # Another thread may add to the streams, so they are copied in one step.
    numbers = {stream: number for number, stream in streams.copy().items() if number not in paused}
    pieces = []
    for stream in wait(list(numbers), wait_s):
        assert isinstance(stream, socket.socket)
        try:
            data = stream.recv(PIECE_BYTES // 4)
        except OSError:
            data = b""
        if not data:
            streams.pop(numbers[stream]).close()
        pieces.append((numbers[stream], data))
    return pieces


def main() -> None:
    spec: RelaySpec = pickle.load(sys.stdin.buffer)
    relay = None
    try:
        relay = _Relay(spec)
        started = relay.invitations()
    except SparkdlError as error:
        started = {"error": str(error)}
    pickle.dump(started, sys.stdout.buffer)
    sys.stdout.flush()
    if relay:
        relay.serve()


if __name__ == "__main__":
    # The requests that arrive are of this module's classes under its real name.
    from sparkdl.gang import relay as by_name

    by_name.main()
