"""Counts the texts that the trainers have cut, and tells the user once."""

from sparkdl.engine.loader import LoadedBatch
from sparkdl.engine.world import World
from sparkdl.gang.protocol import Emit
from sparkdl.report.events import Note
from sparkdl.report.skips import describe_truncation


class TruncationCounter:
    """It counts one pass over the rows, since every further one would find the same."""

    def __init__(self, kind: str, emit: Emit) -> None:
        """`kind` is "training" or "validation"."""
        self._kind = kind
        self._emit = emit
        self._rows = 0
        self._truncated = 0
        self._has_reported = False

    def add(self, batch: LoadedBatch) -> None:
        self._rows += batch.rows
        self._truncated += batch.truncated

    def end_pass(self, world: World) -> None:
        """Every rank calls this."""
        if self._has_reported:
            return
        counts = world.gather((self._truncated, self._rows))
        truncated, rows = map(sum, zip(*counts, strict=True))
        # A run that resumes at the end of an epoch has read nothing yet.
        self._has_reported = rows > 0
        if truncated and world.rank == 0:
            self._emit(Note(f"Warning: {describe_truncation(truncated, rows, self._kind)}"))
