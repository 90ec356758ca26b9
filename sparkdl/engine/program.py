"""What each trainer of a task runs."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from torch import nn

from sparkdl import user_code
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.checkpoint.task import TaskCheckpointer, check_weights
from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.engine.early_stopping import EarlyStopping, score_mode, single_score
from sparkdl.engine.job import TaskJob
from sparkdl.engine.joining import joined_world
from sparkdl.engine.loop import TrainLoop
from sparkdl.engine.metrics import create_metrics
from sparkdl.engine.preparation import prepare_model
from sparkdl.engine.strategies.choice import create_strategy
from sparkdl.engine.task import BuiltInTask, fixed_weights
from sparkdl.engine.task_step import TaskStep
from sparkdl.engine.trainer_shards import TrainerShards, opened_shards
from sparkdl.engine.unsaved_state import UnsavedState
from sparkdl.engine.validation import TaskValidator
from sparkdl.engine.world import World
from sparkdl.errors import SparkdlError
from sparkdl.gang.allocator import importing
from sparkdl.gang.program import Worker
from sparkdl.gang.protocol import Emit, Saved
from sparkdl.report.events import Note, Validation


@dataclass(frozen=True)
class TaskProgram:
    #: A TaskJob, as `pickling.dumps` gives it.
    pickled_job: bytes
    checkpoint: Saved | None

    def run(self, worker: Worker) -> bool:
        with importing(), user_code.running("loading the task"):
            # torch.optim would import this at its first use.
            import_module("torch._dynamo")
            job: TaskJob = pickle.loads(self.pickled_job)
        if isinstance(job.task, BuiltInTask):
            job.task.set_rank(worker.rank, worker.size)

        def ask_callbacks() -> bool:
            return bool(worker.meet({"epoch_ended": True})["stop"])

        with opened_shards(job, worker) as shards, joined_world(worker, job.devices) as world:
            model = TaskBundle(job.task, job.options.seed).build()
            run = TaskRun(job, model, shards, world, worker.send, self.checkpoint, ask_callbacks)
            return run.train(worker.stop_asked, worker.began)


class TaskRun:
    """Puts a task's parts into the engine's loop, on one rank."""

    def __init__(
        self,
        job: TaskJob,
        model: nn.Module,
        shards: TrainerShards,
        world: World,
        emit: Emit,
        checkpoint: Saved | None,
        ask_callbacks: Callable[[], bool],
    ) -> None:
        """`ask_callbacks` runs the user's callbacks, and returns True if one asks to stop."""
        for rank, shard in shards.training.items():
            assert len(shard) == job.training.shard_sizes[rank], "a shard has lost or gained rows"
        self._job = job
        self._world = world
        self._emit = emit
        self._ask_callbacks = ask_callbacks
        self._model = model.to(world.device)
        fixed = fixed_weights(job.task, self._model)
        frozen = prepare_model(job, self._model, world.accelerator)
        first_iteration = checkpoint.iteration if checkpoint else 0
        self._step = TaskStep(
            job, self._model, frozen, fixed, shards.training, world, first_iteration, emit
        )
        self._validator = TaskValidator(job, self._model, shards.validation, world, emit)
        metrics = create_metrics(job.task) if job.options.monitor else {}
        self._early_stopping = EarlyStopping(score_mode(job.options, metrics), job.options.patience)
        self._checkpointer = TaskCheckpointer(self._step, self._early_stopping, emit)
        if checkpoint:
            self._checkpointer.restore(checkpoint)
        # Hosts with different processors can draw different numbers from one seed.
        self._step.share_parameters()
        self._step.share_buffers()
        self._timetable = job.timetable(first_iteration)
        self._unsaved = None if isinstance(job.task, BuiltInTask) else UnsavedState(job.task, model)

    def train(self, stop_asked: Callable[[], bool], began: float) -> bool:
        """Train, and send the model. Returns False if `stop_asked` ended it, with a checkpoint.

        `began` is the `time.monotonic()` at which the trainer's set-up began.
        """
        strategy = create_strategy(self._step, self._job.sync)
        loop = TrainLoop(strategy, self._end_epoch, self._checkpointer, self._timetable, self._emit)
        self._step.clock.end_setup(began)
        if not loop.train(stop_asked):
            return False
        loop.validate_if_due()
        if self._world.rank == 0:
            self._emit(self._final_model(loop.iteration))
        return True

    def _end_epoch(self, iteration: int) -> bool:
        """Returns True if the training should end."""
        first_iteration = self._timetable.first_iteration
        has_whole_epoch = iteration - first_iteration >= self._job.training.steps_per_epoch
        if self._job.skips_bad_rows and (has_whole_epoch or first_iteration == 0):
            self._step.skips.require_good_rows(self._world, self._step.rows, "training")
        self._step.truncations.end_pass(self._world)
        if self._world.rank == 0 and self._unsaved and (warning := self._unsaved.warning()):
            self._emit(Note(warning))
            self._unsaved = None
        ends = self._validate(iteration) if self._job.validation else False
        if self._job.has_callbacks and self._ask_callbacks():
            return True
        return ends

    def _validate(self, iteration: int) -> bool:
        # The scores must be those of rank 0's model, even if a forward pass has changed weights.
        self._world.share(each for each in self._model.parameters() if each.requires_grad)
        self._step.share_buffers()
        scores = self._validator.run(self._step.skips)
        if self._world.rank == 0:
            self._emit(Validation(iteration, 0, scores, None, self._timetable.epoch_at(iteration)))
        watched = self._job.options.watched_score
        score = single_score(watched or "loss", scores)
        self._step.note_score(score)
        return bool(watched) and self._early_stopping.note(iteration, score, self._weights_to_keep)

    def _weights_to_keep(self) -> bytes:
        return serialize_weights(self._model, self._step.fixed) if self._world.rank == 0 else b""

    def _final_model(self, iteration: int) -> Saved:
        best = self._early_stopping
        if best.best_iteration is not None:
            return Saved(best.best_iteration, "safetensors", best.best_weights)
        if watched := self._job.options.watched_score:
            raise SparkdlError(
                f'the validation score "{watched}" was NaN in every epoch, so none is the best. '
                "Check the validation rows, or watch another score."
            )
        check_weights(self._model, iteration)
        return Saved(iteration, "safetensors", serialize_weights(self._model, self._step.fixed))
