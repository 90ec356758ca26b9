"""Reads a process's output as fast as it comes, and passes it on in whole lines."""

import os
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sparkdl.launcher.backlog import STDERR, STDOUT
from sparkdl.launcher.guarded import GuardedProcess

_POLL_S = 0.05
_READ_BYTES = 1 << 16
#: An unfinished line is passed on after this long, or at this size.
_LONGEST_WAIT_S = 5
_LONGEST_LINE_BYTES = 16 << 20
#: A line with a carriage return is a progress bar, which does not end until the work does.
_BAR_WAIT_S = 0.2
#: What is kept of the end of the output, for an error.
_TAIL_BYTES = 8000
_TAIL_LINES = 30


@dataclass
class _Stream:
    number: int
    unfinished: bytearray = field(default_factory=bytearray)
    #: When the unfinished line is passed on, as far as it has got.
    deadline: float = 0


class Capture:
    def __init__(self, process: GuardedProcess, put: Callable[[int, bytes], None]) -> None:
        """`put` takes the number of a stream, and its next bytes."""
        self._process = process
        self._put = put
        self._tails = {STDOUT: b"", STDERR: b""}

    def run(self) -> None:
        """Returns once the process has gone, and all its output has been passed on."""
        streams = [_Stream(STDOUT), _Stream(STDERR)]
        with selectors.DefaultSelector() as pipes:
            pipes.register(self._process.stdout, selectors.EVENT_READ, streams[0])
            pipes.register(self._process.stderr, selectors.EVENT_READ, streams[1])
            while pipes.get_map():
                has_gone = self._process.gone.is_set()
                ready = pipes.select(_POLL_S)
                # If its guard was killed, a process that it has left may hold the pipes open.
                if has_gone and not ready:
                    break
                for pipe, _ in ready:
                    if data := os.read(pipe.fd, _READ_BYTES):
                        self._add(pipe.data, data)
                    else:
                        pipes.unregister(pipe.fileobj)
                for stream in streams:
                    if time.monotonic() > stream.deadline:
                        self._pass_on(stream, len(stream.unfinished))
        for stream in streams:
            self._pass_on(stream, len(stream.unfinished))

    def last_lines(self, stream: int) -> list[str]:
        """Of a progress bar, only its last state is left."""
        text = self._tails[stream].decode(errors="replace")
        lines = [line.rstrip() for line in text.split("\n")]
        return [line.rpartition("\r")[2] for line in lines if line][-_TAIL_LINES:]

    def _add(self, stream: _Stream, data: bytes) -> None:
        self._tails[stream.number] = (self._tails[stream.number] + data)[-_TAIL_BYTES:]
        _, newline, rest = data.rpartition(b"\n")
        if newline or not stream.unfinished:
            stream.deadline = time.monotonic() + _LONGEST_WAIT_S
        if b"\r" in rest:
            stream.deadline = min(stream.deadline, time.monotonic() + _BAR_WAIT_S)
        stream.unfinished += data
        if newline:
            self._pass_on(stream, len(stream.unfinished) - len(rest))
        elif len(stream.unfinished) > _LONGEST_LINE_BYTES:
            self._pass_on(stream, len(stream.unfinished))

    def _pass_on(self, stream: _Stream, size: int) -> None:
        if size:
            self._put(stream.number, bytes(stream.unfinished[:size]))
            del stream.unfinished[:size]
