"""The connection between the driver and its slots, open only to holders of a secret."""

import math
import os
import secrets
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Protocol

from sparkdl.errors import SparkdlError
from sparkdl.gang.addresses import Network
from sparkdl.logs import warn_once

_HANDSHAKE_TIMEOUT_S = 5


@dataclass(frozen=True)
class Invitation:
    """All that a slot needs to reach the driver."""

    host: str
    port: int
    timeout_s: float
    secret: bytes = field(repr=False)

    def connect(self) -> tuple[Connection, str]:
        """The connection, and this end's address."""
        try:
            stream = socket.create_connection((self.host, self.port), self.timeout_s)
            address = stream.getsockname()[0]
            connection = _as_connection(stream, self.timeout_s)
            answer_challenge(connection, self.secret)
            deliver_challenge(connection, self.secret)
        except (OSError, EOFError) as error:
            raise SparkdlError(
                f"{socket.gethostname()} cannot reach the driver at {self.host}:{self.port} "
                f"({error}). Set spark.driver.host to an address that the executors can reach, "
                "and portRange to ports that they may."
            ) from None
        return connection, address


class SlotListener(Protocol):
    """Where the slots of one attempt arrive."""

    @property
    def invitation(self) -> Invitation: ...

    def fileno(self) -> int:
        """It is readable while a peer is waiting."""

    def accept(self) -> Connection | None:
        """The peer that is waiting, or None if it does not hold the secret."""

    def stop_listening(self) -> None:
        """Turns away the peers that are waiting, and all later ones."""

    def close(self) -> None: ...


class Listener:
    """A SlotListener on a port of this host."""

    def __init__(self, bind_address: str, host: str, network: Network) -> None:
        self.socket = network.listen(bind_address)
        self.invitation = Invitation(
            host, self.socket.getsockname()[1], network.timeout_s, secrets.token_bytes(32)
        )

    def fileno(self) -> int:
        return self.socket.fileno()

    def accept(self) -> Connection | None:
        with (
            suppress(AuthenticationError, AssertionError, EOFError, OSError),
            self.socket.accept()[0] as stream,
        ):
            with _as_connection(stream.dup(), _HANDSHAKE_TIMEOUT_S) as guest:
                deliver_challenge(guest, self.invitation.secret)
                answer_challenge(guest, self.invitation.secret)
            return _as_connection(stream, self.invitation.timeout_s)
        return None

    def stop_listening(self) -> None:
        self.socket.close()

    def close(self) -> None:
        self.socket.close()


def listen_for_slots(network: Network, bind_address: str, host: str) -> Listener:
    """Listens on the chosen interface. With none, it binds one address and gives out `host`."""
    try:
        if chosen := network.chosen_address():
            return Listener(chosen, chosen, network)
    except SparkdlError as error:
        warn_once(f"{error} The driver is reached at {host} instead.")
    return Listener(bind_address, host, network)


def hang_up(connection: Connection) -> None:
    """Ends a connection for all who hold it, such as forked children and blocked threads."""
    with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as stream:
        # A default timeout would have made the socket non-blocking, for its other holders too.
        stream.setblocking(True)
        stream.shutdown(socket.SHUT_RDWR)


def timed_connection(stream: socket.socket, timeout_s: float) -> Connection:
    """A Connection uses the descriptor itself, so Python's own timeouts would not reach it."""
    stream.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        stream.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout_s), 0))
    return Connection(stream.detach())


def _as_connection(stream: socket.socket, timeout_s: float) -> Connection:
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Since heartbeats keep flowing, a slot notices a driver whose host has vanished.
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(timeout_s * 1500))
    return timed_connection(stream, timeout_s)
