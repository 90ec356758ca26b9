"""Watches the loss and the speed of a run."""

import math
import time
from collections import deque

from torch import Tensor

from sparkdl.engine.step import TrainStep
from sparkdl.engine.timetable import Timetable
from sparkdl.errors import SparkdlError
from sparkdl.report.events import Progress

#: Between two reports, a progress bar is updated this often.
_TICK_S = 0.25


class Meter:
    """A GPU's losses reach the host only when there is something to report."""

    def __init__(self, timetable: Timetable, step: TrainStep) -> None:
        self._timetable = timetable
        self._step = step
        self._iteration = timetable.first_iteration
        self._unread: list[Tensor] = []
        self._recent: deque[float] = deque(maxlen=timetable.averaged_losses)
        # These two count from the last milestone.
        self._iterations = 0
        self._seconds = 0.0
        self._step_began = time.perf_counter()
        self._last_reported = self._step_began

    def begin_step(self) -> None:
        self._step_began = time.perf_counter()

    def end_step(self, iteration: int, loss: Tensor, rate: float, pausing: bool) -> Progress | None:
        """`pausing` says that a validation, a checkpoint or the caller comes next."""
        self._unread.append(loss)
        before = self._iteration
        self._iteration = iteration
        is_milestone = self._timetable.reports_between(before, iteration)
        is_due = is_milestone or self._step_began - self._last_reported > _TICK_S
        if is_due or pausing or not self._step.world.accelerator.is_asynchronous:
            self._read_losses()
        now = time.perf_counter()
        self._iterations += iteration - before
        self._seconds += now - self._step_began
        if not is_due:
            return None
        speed = self._iterations * self._timetable.records_per_iteration / self._seconds
        self._last_reported = now
        if is_milestone:
            self._iterations = 0
            self._seconds = 0.0
        return Progress(
            iteration=iteration,
            loss=sum(self._recent) / len(self._recent),
            rate=rate,
            images_per_s=speed,
            milestone=is_milestone,
            epoch=self._timetable.epoch_at(iteration),
            logged=self._step.take_logged() if is_milestone else {},
        )

    def _read_losses(self) -> None:
        losses = self._step.world.accelerator.read_scalars(self._unread)
        self._unread = []
        for iteration, loss in enumerate(losses, self._iteration - len(losses) + 1):
            check_loss(loss, iteration, self._step.divergence_advice)
        self._recent.extend(losses)


def check_loss(loss: float, iteration: int, advice: str) -> None:
    if not math.isfinite(loss):
        value = "NaN" if math.isnan(loss) else "infinite"
        raise diverged(f"the loss became {value}", iteration, advice)


def diverged(what: str, iteration: int, advice: str) -> SparkdlError:
    return SparkdlError(f"{what} at iteration {iteration}, so training stopped. {advice}")
