"""A trainer's parts of some files, on their way to the driver."""

import tempfile
import zlib
from collections.abc import Iterable

from sparkdl.gang.protocol import Emit, FilePiece, PartSaved
from sparkdl.storage.large_files import LARGE_BYTES, PIECE_BYTES, scratch_space, writing_scratch


class PendingParts:
    """They wait on the local disk, so that training can go on and memory does not grow."""

    def __init__(self, purpose: str, iteration: int, rank: int, parts: int) -> None:
        """The arguments are those of PartSaved."""
        self._saved = PartSaved(purpose, iteration, rank, parts, sizes={})
        self._spool = tempfile.SpooledTemporaryFile(LARGE_BYTES, dir=scratch_space())  # noqa: SIM115
        #: The name, the offset and the size of each run of bytes in the spool.
        self._runs: list[tuple[str, int, int]] = []

    def add(self, name: str, size: int, pieces: Iterable[tuple[int, bytes]]) -> None:
        """`size` is that of the whole file, and each piece has its offset in that."""
        self._saved.sizes[name] = size
        for offset, data in pieces:
            with writing_scratch():
                self._spool.write(data)
            last_name, last_offset, last_size = self._runs[-1] if self._runs else ("", 0, 0)
            if (last_name, last_offset + last_size) == (name, offset):
                self._runs[-1] = (name, last_offset, last_size + len(data))
            else:
                self._runs.append((name, offset, len(data)))

    def send(self, emit: Emit) -> PartSaved:
        """Sends the pieces, and returns the event that must follow them."""
        saved = self._saved
        with writing_scratch():
            self._spool.seek(0)
        with self._spool:
            for name, start, size in self._runs:
                for offset in range(start, start + size, PIECE_BYTES):
                    data = self._spool.read(min(PIECE_BYTES, start + size - offset))
                    emit(
                        FilePiece(
                            saved.purpose, saved.iteration, name, offset, zlib.crc32(data), data
                        )
                    )
        return saved
