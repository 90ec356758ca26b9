"""The output that waits on an executor until the driver takes it."""

import struct
import tempfile
import threading

STDOUT = 1
STDERR = 2

#: Beyond this, output is left out, so that a flood cannot fill the executor's disk.
_MOST_BYTES = 1 << 30
#: `take` joins pieces until it has this much.
_BATCH_BYTES = 256 << 10
#: Each piece follows its stream's number and its length.
_HEADER = struct.Struct("=BI")


class Backlog:
    """A queue of pieces of output, on disk. One thread puts and another takes."""

    def __init__(self, folder: str, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        # Pieces are written to one file and read from another, so that read ones can be freed.
        self._writing = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._reading = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._left_out_bytes = 0
        self._is_closed = False
        self._changed = threading.Condition()

    def put(self, stream: int, data: bytes) -> None:
        """Never waits for the reader."""
        with self._changed:
            if self._writing.tell() > self._most_bytes:
                self._left_out_bytes += len(data)
            else:
                self._write(stream, data)
            self._changed.notify()

    def close(self) -> None:
        """Nothing more will be put."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def take(self) -> tuple[bytes, bytes] | None:
        """Waits for more output, and returns that of stdout and of stderr. None is the end."""
        if not (self._reading.peek(1) or self._swap_files()):
            return None
        batch = {STDOUT: bytearray(), STDERR: bytearray()}
        end = self._reading.tell() + _BATCH_BYTES
        while self._reading.tell() < end and (header := self._reading.read(_HEADER.size)):
            stream, size = _HEADER.unpack(header)
            batch[stream] += self._reading.read(size)
        return bytes(batch[STDOUT]), bytes(batch[STDERR])

    def _swap_files(self) -> bool:
        """Returns whether there is more to read."""
        with self._changed:
            self._changed.wait_for(lambda: self._writing.tell() or self._is_closed)
            if self._left_out_bytes:
                notice = (
                    f"sparkdl has left out {self._left_out_bytes:,} bytes of output here, since "
                    "they came faster than the driver could print them.\n"
                )
                self._write(STDERR, notice.encode())
                self._left_out_bytes = 0
            has_pieces = bool(self._writing.tell())
            self._reading, self._writing = self._writing, self._reading
            self._reading.seek(0)
            self._writing.seek(0)
            self._writing.truncate()
            return has_pieces

    def _write(self, stream: int, data: bytes) -> None:
        self._writing.write(_HEADER.pack(stream, len(data)) + data)
