"""A search's trials as a table, and as a leaderboard."""

from collections.abc import Sequence
from typing import Any

from sparkdl.errors import format_count
from sparkdl.logs import log
from sparkdl.report.notebook import LiveOutput, in_notebook
from sparkdl.report.pages import escape, table
from sparkdl.search.study import FINISHED, Study, TrialRow

_LEADERS = 5
_ENDED = (*FINISHED, "rejected")
_FIXED_COLUMNS = ("trial", "stage", "state", "seconds", "message")


def as_table(rows: Sequence[TrialRow], metric: str) -> tuple[list[str], list[list[Any]]]:
    """Returns a header, and a list of cells for each trial."""
    keys = parameter_keys(rows)
    header = ["trial", "stage", "state", *_column_names(keys, metric), "seconds", "message"]
    cells = []
    for row in rows:
        parameters = [row.parameters.get(key) for key in keys]
        message = row.message or None
        cells.append(
            [row.trial, row.stage, row.state, *parameters, row.value, row.seconds, message]
        )
    return header, cells


def _column_names(keys: Sequence[str], metric: str) -> list[str]:
    """Names the parameters' columns and then the metric's. A name that is taken gets a prefix."""
    # Spark ignores the case of a column's name.
    if metric.lower() in _FIXED_COLUMNS:
        metric = f"metric_{metric}"
    taken = {*_FIXED_COLUMNS, metric.lower()}
    names = []
    for key in keys:
        name = key
        while name.lower() in taken or (name != key and name in keys):
            name = f"param_{name}"
        taken.add(name.lower())
        names.append(name)
    return [*names, metric]


def parameter_keys(rows: Sequence[TrialRow]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.parameters))


class Leaderboard:
    """Logs a line for each trial that ends, and shows the best trials whenever they change."""

    def __init__(self, study: Study, metric: str, total: int) -> None:
        self._study = study
        self._metric = metric
        self._total = total
        self._reported = {(row.stage, row.trial) for row in study.rows() if row.state in _ENDED}
        self._leaders: list[TrialRow] = []
        self._notebook_output = LiveOutput() if in_notebook() else None

    def begin(self, slots: int | None) -> None:
        progress = self._progress(self._study.rows())
        where = "" if slots is None else f" on {format_count(slots, 'task slot')}"
        log.info("Searching%s: %s.", where, progress)

    def update(self) -> None:
        rows = self._study.rows()
        running = sum(row.state == "running" for row in rows)
        status = f"{self._progress(rows)}, {running} running"
        for row in rows:
            if row.state in _ENDED and (row.stage, row.trial) not in self._reported:
                self._report_end(row, status)
        leaders = self._study.ranked("train")[:_LEADERS] + self._study.ranked("search")[:_LEADERS]
        header, *body = self._table_of_leaders(leaders)
        if self._notebook_output:
            self._notebook_output.show(f"<p>{escape(status)}</p>{table(header, body)}", status)
        elif leaders != self._leaders:
            log.info("%s", _aligned([header, *body]))
        self._leaders = leaders

    def _table_of_leaders(self, leaders: Sequence[TrialRow]) -> list[list[str]]:
        """Returns the lines of a narrow table. The first is its header."""
        keys = parameter_keys(leaders)
        lines = [["trial", "stage", *_column_names(keys, self._metric)]]
        for row in leaders:
            parameters = [row.parameters.get(key) for key in keys]
            lines.append([_short(cell) for cell in (row.trial, row.stage, *parameters, row.value)])
        return lines

    def _progress(self, rows: Sequence[TrialRow]) -> str:
        finished = sum(row.stage == "search" and row.state in FINISHED for row in rows)
        return f"{finished} of {self._total} search trials done"

    def _report_end(self, row: TrialRow, status: str) -> None:
        self._reported.add((row.stage, row.trial))
        if row.state != "complete":
            reason = row.message.splitlines()[0] if row.message else ""
            outcome = f"{row.state}: {reason}"
        elif self._notebook_output:
            # In a notebook, the table alone shows the trials that succeed.
            return
        else:
            outcome = f"{self._metric} {_short(row.value)}"
        log.info("%s trial %d: %s (%s)", row.stage.title(), row.trial, outcome, status)


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("    " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _short(cell: object) -> str:
    if cell is None:
        return ""
    return f"{cell:.4g}" if isinstance(cell, float) else str(cell)
