"""Puts the pieces that the trainers send together into whole files, on the driver's disk."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sparkdl.engine.checkpoint.files import BEST, WEIGHTS, Checkpoint
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.protocol import BEST_EPOCH, CHECKPOINT, FilePiece, PartSaved
from sparkdl.storage.large_files import Contents, ContentsWriter


class FinalModel(NamedTuple):
    iteration: int
    weights: Contents


@dataclass
class _Arriving:
    writers: dict[str, ContentsWriter] = field(default_factory=lambda: defaultdict(ContentsWriter))
    received: Counter[str] = field(default_factory=Counter)
    parts: int = 0


class Assembler:
    """It serves one attempt. Every rank sends in the same order, so files become whole in that."""

    def __init__(self, resumed: Checkpoint | None) -> None:
        self._arriving: dict[tuple[str, int], _Arriving] = defaultdict(_Arriving)
        self._best = resumed.files.get(BEST) if resumed else None

    def take(self, event: FilePiece | PartSaved) -> Checkpoint | FinalModel | None:
        """Returns what the event has completed."""
        arriving = self._arriving[event.purpose, event.iteration]
        if isinstance(event, FilePiece):
            if zlib.crc32(event.data) != event.crc32:
                raise RetryableError(
                    "a piece of a checkpoint was damaged on its way to the driver."
                )
            arriving.writers[event.name].write_at(event.offset, event.data)
            arriving.received[event.name] += len(event.data)
            return None
        arriving.parts += 1
        if arriving.parts < event.parts:
            return None
        del self._arriving[event.purpose, event.iteration]
        for name, size in event.sizes.items():
            assert arriving.received[name] == size, f"the parts of {name} do not add up"
        files = {name: writer.finish() for name, writer in arriving.writers.items()}
        return self._completed(event, files)

    def _completed(
        self, event: PartSaved, files: dict[str, Contents]
    ) -> Checkpoint | FinalModel | None:
        if event.purpose == BEST_EPOCH:
            self._best = files[WEIGHTS]
            return None
        if event.purpose == CHECKPOINT:
            if self._best is not None:
                files[BEST] = self._best
            return Checkpoint(event.iteration, files)
        # A run that ends with its best epoch does not send that again.
        weights = files.get(WEIGHTS, self._best)
        assert weights is not None
        return FinalModel(event.iteration, weights)
