"""Turns a task and its settings into a job, and refuses what cannot work."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparkdl import pickling
from sparkdl.config import Config
from sparkdl.config.training import OPTIONS, TrainingOptions
from sparkdl.data.batching import BatchPlan
from sparkdl.data.collate import check_collatable
from sparkdl.data.shards import shard_sizes
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.checkpoint.weights import check_extra_state
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.early_stopping import score_mode
from sparkdl.engine.fingerprint import fingerprint
from sparkdl.engine.footprint import WeightSizes, estimate, measure_activations
from sparkdl.engine.imports import Use, packages_of
from sparkdl.engine.job import TaskJob
from sparkdl.engine.metrics import create_metrics
from sparkdl.engine.optimization import Optimization
from sparkdl.engine.preparation import is_lazy, prepare_model
from sparkdl.engine.row_facts import RowFacts
from sparkdl.engine.strategies.sync import plan_sync
from sparkdl.engine.task import BuiltInTask, Task, fixed_weights, overrides, require_method
from sparkdl.errors import SettingError
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.packages import Packages
from sparkdl.report.events import Plan


@dataclass(frozen=True)
class Rehearsal:
    job: TaskJob
    plan: Plan
    notes: list[str]
    weights: WeightSizes
    #: Under a checkpointDir, a name that only the same code, weights, settings and rows share.
    fingerprint: str | None
    has_metrics: bool

    def packages(self) -> Packages:
        """What the trainers will import."""
        task = self.job.task
        uses: list[Use] = ["sparkdl.engine.program", task.model, task.optimizer]
        uses += [task.collate, task.loss]
        if self.job.validation and self.has_metrics:
            uses += ["torchmetrics", task.metrics, task.evaluate]
        return packages_of(self.job, "the task", uses)

    @cached_property
    def pickled_job(self) -> bytes:
        return pickling.dumps(self.job, "the task")

    def footprint(self, on_gpu: bool, rows: RowFacts | None = None) -> Footprint:
        """With `rows`, it counts the activations of a built-in task, from a batch of them."""
        job = self.job
        # The job is pickled first, since the trial may change state that the user's loss keeps.
        job_bytes = len(self.pickled_job)
        activation_bytes = 0
        if rows and isinstance(job.task, BuiltInTask) and not on_gpu:
            activation_bytes = measure_activations(job, rows.sample(job.options.batchSize))
        return estimate(
            job,
            weights=self.weights,
            job_bytes=job_bytes,
            activation_bytes=activation_bytes,
            packages=self.packages(),
            on_gpu=on_gpu,
        )


def rehearse(task: Task, options: TrainingOptions, conf: Config, rows: RowFacts) -> Rehearsal:
    """Builds the model, its optimizer and its metrics once, and leaves the task as it is."""
    require_method(task, "loss")
    if not (overrides(task, "collate") or isinstance(task, BuiltInTask)):
        check_collatable(rows.schema)
    copied_task, model = TaskBundle(task, options.seed).build_copy()
    fixed = fixed_weights(copied_task, model)
    job = _make_job(task, model, options, conf, rows)
    trial_job = replace(job, task=copied_task)
    prepare_model(trial_job, model, CPU)
    check_extra_state(model)
    name = _fingerprint(job, model, options, rows) if options.checkpointDir else None
    metrics = create_metrics(copied_task)
    notes = _check_optimizer_and_scores(trial_job, model, metrics)
    if conf.cudaGraph:
        notes.append("The step runs eagerly: cudaGraph replays only a Caffe solver's step.")
    plan = Plan(
        net_name=task.title(model) if isinstance(task, BuiltInTask) else type(task).__name__,
        devices=["cpu"],
        threads=torch.get_num_threads(),
        batch_size=options.batchSize,
        iter_size=options.accumulate,
        records=rows.train_count,
        first_iteration=0,
        max_iteration=job.max_iteration,
        sync=str(job.sync),
        iterations_per_epoch=job.training.steps_per_epoch,
    )
    return Rehearsal(
        job=job,
        plan=plan,
        notes=notes,
        weights=WeightSizes.of(model, fixed),
        fingerprint=name,
        has_metrics=bool(metrics),
    )


def _make_job(
    task: Task, model: nn.Module, options: TrainingOptions, conf: Config, rows: RowFacts
) -> TaskJob:
    trainers = conf.clusterSize * conf.devices
    if trainers > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()):
        raise SettingError(
            "SyncBatchNorm needs a batch on every trainer in every step, which the end of an epoch "
            "may not have. Use BatchNorm or GroupNorm."
        )
    training = BatchPlan(
        shard_sizes=shard_sizes(rows.train_count, trainers),
        batch_size=options.batchSize,
        accumulate=options.accumulate,
        joins_last_row=any(isinstance(each, _BatchNorm) for each in model.modules()),
    )
    validation = None
    if rows.validation_count:
        validation = BatchPlan(shard_sizes(rows.validation_count, trainers), options.batchSize)
    return TaskJob(
        task=task,
        options=replace(options, callbacks=()),
        has_callbacks=bool(options.callbacks),
        training=training,
        validation=validation,
        streamed=rows.streamed,
        sample=rows.sample(options.batchSize) if is_lazy(model) else None,
        devices=DeviceRequest(conf.accelerator, None, 0, conf.precision),
        sync=plan_sync(conf, training.steps_per_epoch),
        compiles=conf.compile,
        skips_bad_rows=conf.onBadRecord == "skip",
        collate_workers=conf.transform_thread_per_device,
        recovery_interval_s=conf.recoveryInterval,
    )


def _check_optimizer_and_scores(
    job: TaskJob, model: nn.Module, metrics: dict[str, Any]
) -> list[str]:
    """Returns notes for the user."""
    options = job.options
    if metrics:
        require_method(job.task, "evaluate")
    mode = score_mode(options, metrics)
    optimization = Optimization(job.task, model, options, job.max_iteration)
    server_steps = job.sync.update_type != "BSP" and not job.sync.steps_locally
    if server_steps and optimization.has_hooks:
        raise SettingError(
            f"under updateType {job.sync.update_type}, the optimizer's hooks would run on the "
            "server's copy of the model, and what they do would be lost. Use BSP."
        )
    plateau_mode = optimization.plateau_mode
    if plateau_mode and not job.validation:
        raise SettingError("ReduceLROnPlateau watches the validation. Set validationIndicatorCol.")
    if plateau_mode and plateau_mode != mode:
        raise SettingError(
            f'ReduceLROnPlateau has the mode "{plateau_mode}", but it is given the validation '
            f'{options.watched_score or "loss"}, which is best at its "{mode}". Change its mode, '
            "or name its score in monitor."
        )
    if metrics and not job.validation:
        return ["There is no validationIndicatorCol, so the task's metrics are not computed."]
    return []


def _fingerprint(job: TaskJob, model: nn.Module, options: TrainingOptions, rows: RowFacts) -> str:
    # Callbacks change no step, and often keep what they have seen of an interrupted run.
    names = [name for name in OPTIONS if name not in ("checkpointDir", "callbacks")]
    settings = {name: getattr(options, name) for name in names}
    settings |= vars(job.sync)
    settings["shards"] = list(job.training.shard_sizes)
    settings["precision"] = job.devices.precision
    settings["skips"] = job.skips_bad_rows
    is_determined = isinstance(job.task, BuiltInTask) and job.task.determines_model
    module = None if is_determined else model
    return fingerprint(job.task, module, settings, str(rows.schema), rows.digest())[:16]
