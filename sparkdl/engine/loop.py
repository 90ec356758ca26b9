"""The training loop of one rank."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from sparkdl.arrays import Array
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.clock import Clock
from sparkdl.engine.meter import Meter
from sparkdl.engine.strategies.base import Strategy
from sparkdl.engine.strategies.parameter_server import Served
from sparkdl.engine.strategies.synchronous import LocalSteps, Lockstep
from sparkdl.engine.world import World
from sparkdl.launch.allocator import keep_freed_memory
from sparkdl.launch.protocol import Event, Rows
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.training.loader import TrainLoader
from sparkdl.models.caffe.training.snapshots import SnapshotWriter
from sparkdl.models.caffe.training.state import TrainingState
from sparkdl.models.caffe.training.step import TrainStep
from sparkdl.report.events import Note, Skipped, TrainerSummary

Emit = Callable[[Event], object]


class TrainLoop:
    """Every rank must make the same calls in the same order. Only rank 0 reports and saves."""

    def __init__(
        self,
        virtual_ranks: Mapping[int, TrainingJob],
        parts: TrainingState,
        world: World,
        emit: Emit,
        began: float,
    ) -> None:
        """`lanes` has the job for each of `world.lanes`. They differ only in their shards.

        `began` is the `time.monotonic` at which the trainer's set-up began.
        """
        self._virtual_ranks, self._parts, self._world = virtual_ranks, parts, world
        self._job = job = virtual_ranks[world.rank]
        self._emit = emit if world.rank == 0 else lambda event: None
        self.iteration = parts.first_iteration
        self._meter = Meter(
            job.solver,
            parts.batch_size * job.solver.iter_size * world.virtual_world_size,
            self.iteration,
        )
        self._validated = self._snapshotted = -1
        for net in (parts.net, *(validator.net for validator in parts.validators)):
            net.write = partial(_emit_note, self._emit)
            net.send_rows_to(partial(_emit_rows, emit))
        self._on_skip, self._emit_own = partial(_emit_skips, emit, set()), emit
        self._stream = TrainLoader(virtual_ranks, parts, world, self._on_skip)
        self._saver = SnapshotWriter(job, parts.net, parts.updater, emit)
        keep_freed_memory()
        # Hosts with different processors can draw different numbers from one seed.
        world.share(parts.net.parameters())
        self._clock = Clock(time.monotonic() - began)
        self._stepper = TrainStep(
            virtual_ranks, parts, world, self._stream, self._clock, self._meter.interval
        )
        self._strategy = _strategy(self._stepper, self.iteration)

    def step(self, iterations: int, stop_asked: Callable[[], bool] | None = None) -> bool:
        """Returns False if `stop_asked` ended it. With that, it takes snapshots by time too."""
        end, stopped = self.iteration + iterations, False
        self._clock.restart()
        try:
            with (
                Accelerator.of(self._world.device, self._job.devices.precision).settings(),
                torch.enable_grad(),
            ):
                self._parts.net.train(self._job.train.net.state.phase == pb.TRAIN)
                while self.iteration < end and not stopped:
                    self._validate_if_due()
                    stopped = self._run_to_pause(end, stop_asked if self._world.rank == 0 else None)
        except BaseException:
            # An interrupted iteration has taken batches that it must read again.
            self._stream.close()
            self._stepper.rewind(self.iteration)
            raise
        finally:
            self._saver.wait()
        self._account()
        return not stopped

    def solve(self, stop_asked: Callable[[], bool]) -> bool:
        """Train to `max_iter`, and save. Returns False if it stopped, with a snapshot, before."""
        solver = self._job.solver
        finished = self.step(solver.max_iter - self.iteration, stop_asked)
        self._stream.close()
        if not finished:
            return False
        if self._world.rank == 0:
            if solver.snapshot_after_train and self._snapshotted != self.iteration:
                self._snapshot()
            self._saver.save_model(self.iteration)
        with Accelerator.of(self._world.device, self._job.devices.precision).settings():
            self._validate_if_due()
        return True

    def snapshot(self) -> str:
        """Returns the state's path, once it is written."""
        path = self._snapshot()
        self._saver.wait()
        return path

    def _snapshot(self, temporary: bool = False) -> str:
        if self._world.rank:
            return ""
        if not temporary:
            self._snapshotted = self.iteration
        read = self._stream.records_read(self.iteration)
        history, current_step = self._strategy.solver_state()
        return self._saver.snapshot(self.iteration, current_step, read, temporary, history)

    def _run_to_pause(self, end: int, stop_asked: Callable[[], bool] | None) -> bool:
        """As far as the next validation, snapshot or `end`. Returns whether it was stopped."""
        solver = self._job.solver
        intervals = (solver.snapshot, solver.test_interval if self._parts.validators else 0)
        pause = min([end, *((self.iteration // each + 1) * each for each in intervals if each)])
        while self.iteration < pause:
            self._clock.lap("other")
            self._meter.begin_step()
            self.iteration, loss, rate = self._strategy.advance(self.iteration, pause)
            paused = self.iteration == pause
            stopping = bool(stop_asked and self.iteration < end and stop_asked())
            saving = stopping or (paused and _is_multiple(self.iteration, solver.snapshot))
            # A server's iteration may stand still, and a lasting snapshot may have its name.
            moved = self.iteration > max(self._snapshotted, self._parts.first_iteration)
            overdue = bool(stop_asked) and moved and self._saver.is_overdue
            if progress := self._meter.end_step(
                self.iteration, loss, rate, paused or saving or overdue
            ):
                self._emit(progress)
            self._clock.lap("updates")
            if saving or overdue:
                self._snapshot(temporary=not saving)
            if stopping:
                return True
        return False

    def _account(self) -> None:
        world, batches = self._world, self._stepper.batches
        # Its own shards, or its part of a source that all read in place.
        feeds = [feed for job in self._virtual_ranks.values() for feed in job.train.feeds[:1]]
        records = sum(
            len(each.dataset) / (1 if each.whole else world.virtual_world_size) for each in feeds
        )
        epochs = batches * self._parts.batch_size / records if records else 0
        host, seconds = os.uname().nodename, dict(self._clock.seconds)
        sent, dropped = world.traffic.sent, self._strategy.dropped
        self._emit_own(TrainerSummary(world.rank, host, batches, epochs, sent, dropped, seconds))

    def _validation_is_due(self) -> bool:
        solver = self._job.solver
        return (
            _is_multiple(self.iteration, solver.test_interval)
            and (self.iteration > 0 or solver.test_initialization)
            and self._validated != self.iteration
        )

    def _validate_if_due(self) -> None:
        if self._validation_is_due():
            for validator in self._parts.validators:
                self._emit(
                    validator.run(self.iteration, self._virtual_ranks, self._world, self._on_skip)
                )
            self._validated = self.iteration


def _emit_note(emit: Emit, text: str) -> None:
    emit(Note(text))


def _emit_rows(emit: Emit, path: str, rows: Mapping[str, Array]) -> None:
    emit(Rows.of(path, rows))


def _emit_skips(emit: Emit, seen: set[str], causes: Mapping[str, str]) -> None:
    if new := {place: cause for place, cause in causes.items() if place not in seen}:
        seen.update(new)
        emit(Skipped(new))


def _strategy(stepper: TrainStep, iteration: int) -> Strategy:
    if stepper.job.sync.update_type != "BSP":
        return Served(stepper, iteration)
    return LocalSteps(stepper) if stepper.job.sync.steps_locally else Lockstep(stepper)


def _is_multiple(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0
