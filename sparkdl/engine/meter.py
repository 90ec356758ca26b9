"""Watches the loss and the speed of a run."""

import math
import time
from collections import deque

import torch
from torch import Tensor

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.report.events import Progress

_TICK_S = 0.25


class Meter:
    """A GPU's losses reach the host only when there is something to report."""

    def __init__(
        self, solver: pb.SolverParameter, images_per_iteration: int, iteration: int
    ) -> None:
        self._iteration = iteration
        self._solver, self._images = solver, images_per_iteration
        self.interval = solver.display or max(1, solver.max_iter // 100)
        self._unread: list[Tensor] = []
        self._recent: deque[float] = deque(maxlen=solver.average_loss)
        # Since the last milestone: iterations, and the time that they took.
        self._steps, self._seconds = 0, 0.0
        self._began = self._ticked = time.perf_counter()

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def end_step(self, iteration: int, loss: Tensor, rate: float, pausing: bool) -> Progress | None:
        """`pausing` says that a validation, a snapshot or the caller comes next."""
        self._unread.append(loss)
        # With a parameter server, one step of this trainer's may span any number of iterations.
        before, self._iteration = self._iteration, iteration
        milestone = (
            iteration // self.interval > before // self.interval
            or iteration == self._solver.max_iter
        )
        due = milestone or self._began - self._ticked > _TICK_S
        if due or pausing or loss.device.type == "cpu":
            self._read_losses(iteration)
        now = time.perf_counter()
        self._steps += iteration - before
        self._seconds += now - self._began
        if not due:
            return None
        speed = self._steps * self._images / self._seconds
        self._ticked = now
        if milestone:
            self._steps, self._seconds = 0, 0.0
        return Progress(iteration, sum(self._recent) / len(self._recent), rate, speed, milestone)

    def _read_losses(self, iteration: int) -> None:
        losses, self._unread = torch.stack(self._unread).tolist(), []
        for at, loss in enumerate(losses, iteration - len(losses) + 1):
            check_loss(loss, at)
        self._recent.extend(losses)


def check_loss(loss: float, iteration: int) -> None:
    if not math.isfinite(loss):
        raise diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", iteration)


def diverged(what: str, iteration: int) -> SparkdlError:
    return SparkdlError(
        f"{what} at iteration {iteration}, so training stopped. Earlier models and snapshots are "
        "untouched. Lower base_lr, set clip_gradients, or check the data's scale and values."
    )
