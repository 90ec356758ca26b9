"""Where the numbers that a script reports end up."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sparkdl.gang.script_events import Reported
from sparkdl.logs import log
from sparkdl.report.history import History
from sparkdl.report.mlflow_run import MlflowRun
from sparkdl.report.notebook import LiveOutput, in_notebook
from sparkdl.report.pages import escape
from sparkdl.report.tensorboard import Board

#: The time between two progress lines. A notebook has one line, which is updated in place.
_LINE_EVERY_S = 5
_UPDATE_EVERY_S = 0.5
_FIRST_RANK = "rank 0"


@dataclass
class _Steps:
    """One process's count of its steps, and its latest values."""

    step: int = 1
    #: The names that have been reported at that step.
    names: set[str] = field(default_factory=set)
    latest: dict[str, float] = field(default_factory=dict)

    def add(self, values: Mapping[str, float], step: float | None) -> None:
        if step is None:
            step = self.step + 1 if self.names.intersection(values) else self.step
        if step != self.step:
            self.names.clear()
        self.step = int(step)
        self.names.update(values)
        self.latest.update(values)


class Reports:
    """Rank 0's values keep their names. Those of rank 3 begin with "rank3/"."""

    def __init__(self, board: Board | None, before_printing: Callable[[], None]) -> None:
        self.history = History()
        #: It is set while the launch is logged to MLflow.
        self.mlflow: MlflowRun | None = None
        self._board = board
        self._before_printing = before_printing
        self._steps: dict[str, _Steps] = defaultdict(_Steps)
        self._live = LiveOutput() if in_notebook() else None
        self._shown = ""
        self._shown_at = -math.inf

    def add(self, event: Reported) -> None:
        steps = self._steps[event.name]
        prefix = "" if event.name == _FIRST_RANK else f"{event.name.replace(' ', '')}/"
        scalars = []
        for call in event.calls:
            values = {name: value for name, value in call.items() if name != "step"}
            steps.add(values, call.get("step"))
            named = {prefix + name: value for name, value in values.items()}
            self.history._add_values(steps.step, named)
            scalars.append((steps.step, {f"train/{name}": each for name, each in named.items()}))
            if self.mlflow:
                self.mlflow.add_values(named, steps.step)
        if self._board:
            self._board.add_scalars(scalars)

    def show_progress(self, is_last: bool = False) -> None:
        """Shows the values of rank 0, or else of the first process that has reported."""
        pause_s = _UPDATE_EVERY_S if self._live else _LINE_EVERY_S
        if not self._steps or (time.monotonic() - self._shown_at < pause_s and not is_last):
            return
        name = _FIRST_RANK if _FIRST_RANK in self._steps else next(iter(self._steps))
        steps = self._steps[name]
        figures = ", ".join(f"{name} {value:.4g}" for name, value in steps.latest.items())
        line = f"Step {steps.step:,} of {name}: {figures}"
        if line == self._shown:
            return
        self._shown = line
        self._shown_at = time.monotonic()
        if self._live:
            self._live.show(escape(line), line)
        else:
            self._before_printing()
            log.info("%s", line)

    def close(self) -> None:
        self.show_progress(is_last=True)
        if self._board:
            self._board.close()
