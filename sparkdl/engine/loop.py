"""The training loop of one rank."""

import os
from collections.abc import Callable

import torch

from sparkdl.engine.checkpoint.base import Checkpointer
from sparkdl.engine.meter import Meter
from sparkdl.engine.strategies.base import Strategy
from sparkdl.engine.timetable import Timetable
from sparkdl.gang.allocator import keep_freed_memory
from sparkdl.gang.protocol import Emit
from sparkdl.report.events import TrainerSummary


class TrainLoop:
    """Every rank makes the same calls in the same order. Only rank 0 reports."""

    def __init__(
        self,
        strategy: Strategy,
        validate: Callable[[int], bool],
        checkpointer: Checkpointer,
        timetable: Timetable,
        emit: Emit,
    ) -> None:
        """`validate` takes the iteration, and returns True if the training should end there."""
        self._strategy = strategy
        self._step = strategy.step
        self._world = strategy.world
        self._validate = validate
        self._checkpointer = checkpointer
        self._timetable = timetable
        self._emit = emit
        self._meter = Meter(timetable, strategy.step)
        #: The iterations completed.
        self.iteration = timetable.first_iteration
        self._last_validated = -1
        self._last_saved = -1
        if not strategy.is_sharded:
            keep_freed_memory()

    def train(self, stop_asked: Callable[[], bool]) -> bool:
        """Train to the end. Returns False if `stop_asked` ended it sooner, with a checkpoint."""
        finished = self.run_until(self._timetable.max_iteration, stop_asked)
        self._step.stop_reading()
        # A run that a validation has ended has its checkpoint from before that validation.
        is_at_end = finished and self.iteration >= self._timetable.max_iteration
        if is_at_end and self._timetable.checkpoints_at_end and self._last_saved != self.iteration:
            self.save()
        self._checkpointer.wait()
        return finished

    def run_until(self, end: int, stop_asked: Callable[[], bool] | None = None) -> bool:
        """With `stop_asked`, it also saves whenever the recovery interval has passed."""
        stopped = False
        self._step.clock.restart()
        try:
            with self._world.accelerator.settings(), torch.enable_grad():
                while self.iteration < end and not stopped:
                    if self.validate_if_due():
                        break
                    self._step.begin()
                    self._step.clock.lap("other")
                    pause = self._timetable.next_pause(self.iteration, end)
                    while self.iteration < pause and not stopped:
                        stopped = self._advance(pause, end, stop_asked)
        except BaseException:
            # An interrupted iteration has taken batches that it must read again.
            self._step.stop_reading()
            self._step.position = self.iteration
            raise
        finally:
            self._checkpointer.wait()
        self._emit(self._summary())
        return not stopped

    def validate_if_due(self) -> bool:
        """Returns True if the training should end."""
        is_new = self._last_validated != self.iteration
        if not (is_new and self._timetable.validates_at(self.iteration)):
            return False
        ends = self._validate(self.iteration)
        self._last_validated = self.iteration
        return ends

    def save(self, temporary: bool = False) -> None:
        """Begin to write a checkpoint. A temporary one is only for recovery."""
        if not temporary:
            self._last_saved = self.iteration
        if self._world.rank == 0 or self._strategy.is_sharded:
            self._checkpointer.save(self.iteration, self._strategy.optimizer_state(), temporary)

    def _advance(self, pause: int, end: int, stop_asked: Callable[[], bool] | None) -> bool:
        """Take one step, and then report and save as is due. Returns True if it must stop."""
        self._meter.begin_step()
        self.iteration, loss, rate = self._strategy.advance(self.iteration, pause)

        paused = self.iteration == pause
        is_watched = stop_asked is not None and self._world.rank == 0
        stopping = is_watched and self.iteration < end and bool(stop_asked and stop_asked())
        overdue = is_watched and self._has_unsaved_work() and self._checkpointer.is_overdue
        if self._strategy.is_sharded:
            stopping, overdue = self._world.gather((stopping, overdue))[0]
        saving = stopping or (paused and self._timetable.checkpoints_at(self.iteration))
        progress = self._meter.end_step(self.iteration, loss, rate, paused or saving or overdue)
        if progress and self._world.rank == 0:
            self._emit(progress)
        if progress or paused or saving or overdue:
            # The meter has waited for the step's loss.
            self._step.clock.lap("updates")
        if saving or overdue:
            self.save(temporary=not saving)
            self._step.clock.lap("other")
        return stopping

    def _has_unsaved_work(self) -> bool:
        """Under a parameter server, a step may leave the iteration where it was."""
        return self.iteration > max(self._last_saved, self._timetable.first_iteration)

    def _summary(self) -> TrainerSummary:
        self._step.clock.settle()
        return TrainerSummary(
            rank=self._world.rank,
            host=os.uname().nodename,
            batches=self._step.batches,
            epochs=self._step.epochs,
            bytes_sent=self._world.traffic.sent,
            dropped_pushes=self._strategy.dropped_pushes,
            seconds=dict(self._step.clock.seconds),
        )
