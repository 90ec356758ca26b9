"""The driver's end of a relay. To the follower, its slots look like any that it has admitted."""

import base64
import itertools
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.gang.channel import timed_connection
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.relay import (
    PIECE_BYTES,
    Close,
    Exchange,
    RelayInvitation,
    RelaySpec,
    Request,
    Upload,
    call_relay,
    invitation_from_json,
    start_relay,
    take_pieces,
)
from sparkdl.logs import log

#: `call(function, *arguments)` runs the function on the relay's host, and returns its JSON values.
RemoteCall = Callable[..., Any]

#: After the slots have sent something, the follower has this long to answer in the next call.
_ANSWER_WAIT_S = 0.02
#: A call to a host that has gone may be retried for minutes. Closing waits only this long for it.
_CLOSE_WAIT_S = 10


class Tunnel:
    """A SlotListener whose slots connect to a relay. Making one starts that relay."""

    def __init__(self, call: RemoteCall, spec: RelaySpec) -> None:
        started = call(start_relay, spec)
        if "error" in started:
            raise SparkdlError(started["error"])
        self.invitation = invitation_from_json(RelayInvitation, started["slots"])
        self._call = call
        self._control = started["control"]
        #: Our end of each slot's pipe. The follower gets the other, once it accepts the slot.
        self._pipes: dict[int, socket.socket] = {}
        #: For every slot so far, what it has sent and the follower has yet to read.
        self._unread: dict[int, bytearray] = {}
        #: The slots that have hung up, until the follower has been told.
        self._hung_up: set[int] = set()
        self._waiting: list[Connection] = []
        #: There is one byte to read for each slot that is waiting.
        self._arrivals, self._announcer = socket.socketpair()
        self._is_listening = True
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sparkdl-tunnel", daemon=True)
        self._thread.start()

    def upload_program(self, program: bytes) -> None:
        """The slots then get it from `invitation.download_program`."""
        for offset in range(0, len(program), PIECE_BYTES):
            self._request(Upload(offset, program[offset : offset + PIECE_BYTES]))

    def fileno(self) -> int:
        return self._arrivals.fileno()

    def accept(self) -> Connection | None:
        self._arrivals.recv(1)
        with self._lock:
            return self._waiting.pop(0)

    def stop_listening(self) -> None:
        with self._lock:
            self._is_listening = False
            while self._waiting:
                self._waiting.pop().close()

    def close(self) -> None:
        self.stop_listening()
        self._closing.set()
        self._thread.join(_CLOSE_WAIT_S)
        self._arrivals.close()
        self._announcer.close()

    def _request(self, request: Request) -> list[tuple[int, str]]:
        answer: list[tuple[int, str]] | None = self._call(call_relay, self._control, request)
        if answer is None:
            raise RetryableError("the process that passes on the trainers' messages has ended.")
        return answer

    def _run(self) -> None:
        try:
            self._exchange_until_closed()
        except Exception as error:
            if not self._closing.is_set():
                log.warning("the connection to the trainers is lost: %s", error)
        finally:
            for pipe in self._pipes.values():
                _hang_up(pipe)
                pipe.close()
            # If this fails too, the relay ends by itself.
            with suppress(Exception):
                self._request(Close())

    def _exchange_until_closed(self) -> None:
        for number in itertools.count():
            outgoing = take_pieces(self._pipes, _ANSWER_WAIT_S)
            if self._closing.is_set():
                return
            paused = {slot for slot, unread in self._unread.items() if len(unread) > PIECE_BYTES}
            for slot, text in self._request(Exchange(number, outgoing, paused)):
                if slot not in self._unread:
                    self._announce(slot)
                self._unread[slot] += base64.b64decode(text)
                if not text:
                    self._hung_up.add(slot)
            for slot in self._pipes:
                self._pass_on(slot)

    def _pass_on(self, slot: int) -> None:
        """It never waits long, since the follower may be in the midst of another slot's message."""
        pipe = self._pipes[slot]
        unread = self._unread[slot]
        # If the follower has hung up, that is noticed when the pipe is next read.
        with suppress(OSError):
            while unread:
                del unread[: pipe.send(unread)]
        if slot in self._hung_up and not unread:
            self._hung_up.remove(slot)
            _hang_up(pipe)

    def _announce(self, slot: int) -> None:
        ours, other_end = socket.socketpair()
        ours.settimeout(_ANSWER_WAIT_S)
        theirs = timed_connection(other_end, self.invitation.timeout_s)
        self._pipes[slot] = ours
        self._unread[slot] = bytearray()
        with self._lock:
            if self._is_listening:
                self._waiting.append(theirs)
                self._announcer.send(b"\0")
            else:
                theirs.close()


def _hang_up(pipe: socket.socket) -> None:
    """Closing it would not do, since a forked child of the driver may hold it too."""
    with suppress(OSError):
        pipe.shutdown(socket.SHUT_WR)
