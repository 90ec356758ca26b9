"""A search's trials as a plot."""

import io
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sparkdl.report.plots import TRAINING, VALIDATION, new_figure
from sparkdl.search.results import parameter_keys
from sparkdl.search.study import TrialRow

_MAX_PARAMETERS = 9
#: An axis is logarithmic if its largest value is over this many times its smallest.
_LOG_SCALE_RATIO = 30


def plot_trials(rows: Sequence[TrialRow], metric: str, maximizes: bool) -> Any:
    """Returns a Figure of the metric against the trial's number, and against each parameter."""
    complete = [row for row in rows if row.state == "complete"]
    keys = parameter_keys(complete)[:_MAX_PARAMETERS]
    figure, panels = new_figure(1 + len(keys), "A search's plot")
    for axes, key in zip(panels, [None, *keys], strict=True):
        _scatter(axes, complete, key)
        axes.set_ylabel(metric, parse_math=False)
    searched = [row for row in complete if row.stage == "search"]
    numbers = [row.trial for row in searched]
    values = [row.value or 0 for row in searched]
    best = list(accumulate(values, max if maximizes else min))
    panels[0].step(numbers, best, where="post", color=TRAINING, alpha=0.4, label="best so far")
    panels[0].legend()
    return figure


def _scatter(axes: Any, rows: Sequence[TrialRow], key: str | None) -> None:
    """Plots the metric against the parameter `key`, or else against the trial's number."""
    rows = [row for row in rows if key is None or key in row.parameters]
    positions = [row.parameters[key] if key else row.trial for row in rows]
    if not all(type(each) in (int, float) for each in positions):
        # matplotlib would read text between dollar signs as a formula.
        positions = [str(each).replace("$", r"\$") for each in positions]
    elif key and positions and 0 < _LOG_SCALE_RATIO * min(positions) < max(positions):
        axes.set_xscale("log")
    for stage, colour, marker in (("search", TRAINING, "o"), ("train", VALIDATION, "D")):
        indices = [index for index, row in enumerate(rows) if row.stage == stage]
        x = [positions[index] for index in indices]
        y = [rows[index].value for index in indices]
        axes.scatter(x, y, s=26, color=colour, marker=marker, label=f"{stage} trials")
    axes.set_xlabel(key or "trial", parse_math=False)


def png_bytes(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
