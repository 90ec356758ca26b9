"""Counts and reports the records that a job leaves out or cuts short."""

from collections.abc import Mapping

from sparkdl.errors import format_count
from sparkdl.logs import log

_MOST_SHOWN = 10


class SkipLog:
    def __init__(self) -> None:
        #: The cause for each record's place. A record counts once, however often it comes up.
        self.records: dict[str, str] = {}

    def add(self, causes: Mapping[str, str]) -> None:
        for place, cause in causes.items():
            if place not in self.records and len(self.records) < _MOST_SHOWN:
                log.warning("skipping %s: %s", place, cause)
            self.records[place] = cause

    def summarize(self) -> None:
        if count := len(self.records):
            more = f", of which the first {_MOST_SHOWN} are above" if count > _MOST_SHOWN else ""
            log.warning("skipped %s%s.", format_count(count, "bad record"), more)


def describe_truncation(truncated: int, rows: int, kind: str) -> str:
    """`kind` says which rows they are, as "training" does."""
    return (
        f"truncated the text in {truncated:,} of {format_count(rows, f'{kind} row')}, since it has "
        "more tokens than maxLength or the model allows."
    )
