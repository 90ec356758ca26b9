"""Reports the records that a trainer leaves out."""

from collections.abc import Mapping

from sparkdl.engine.world import World
from sparkdl.errors import SparkdlError
from sparkdl.gang.protocol import Emit
from sparkdl.report.events import Skipped

#: If a trainer's first rows are all bad, this many of them end the run.
_MOST_BAD_AT_START = 1000


class SkipReporter:
    """A bad record comes up in every epoch, and is reported only the first time."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._seen: dict[str, str] = {}

    def __call__(self, causes: Mapping[str, str]) -> None:
        new = {place: cause for place, cause in causes.items() if place not in self._seen}
        if new:
            self._seen.update(new)
            self._emit(Skipped(new))

    def require_good_rows(self, world: World, rows: int, kind: str) -> None:
        """Fail if the trainers have found only bad rows. Each gives its count of good ones."""
        last_bad = next(reversed(self._seen.items()), None)
        counts, examples = zip(*world.gather((rows, last_bad)), strict=True)
        if not any(counts) and any(examples):
            place, cause = next(filter(None, examples))
            raise SparkdlError(f"every {kind} row is bad. One is {place}: {cause}")

    def refuse_bad_start(self) -> None:
        """Call it while no row has been good. A broken collate must not cost a whole epoch."""
        if len(self._seen) >= _MOST_BAD_AT_START:
            place, cause = next(iter(self._seen.items()))
            raise SparkdlError(
                f"a trainer's first {len(self._seen):,} rows are all bad. One is {place}: {cause}"
            )
