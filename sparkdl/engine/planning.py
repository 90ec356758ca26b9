"""Turns a task and its settings into a job, and refuses what cannot work."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparkdl.config import Config
from sparkdl.config.training import OPTIONS, TrainingOptions
from sparkdl.data.batching import BatchPlan
from sparkdl.data.collate import check_collatable
from sparkdl.data.shards import shard_sizes
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.capacity import Need, WeightSizes
from sparkdl.engine.checkpoint.weights import check_extra_state, serialize_weights
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.early_stopping import score_mode
from sparkdl.engine.fingerprint import fingerprint
from sparkdl.engine.footprint import estimate, measure_activations
from sparkdl.engine.imports import Use, packages_of
from sparkdl.engine.job import TaskJob
from sparkdl.engine.metrics import create_metrics
from sparkdl.engine.optimization import Optimization
from sparkdl.engine.packing import Packed, pack
from sparkdl.engine.preparation import is_lazy, prepare_model
from sparkdl.engine.recomputation import require_blocks
from sparkdl.engine.row_facts import RowFacts
from sparkdl.engine.sharding.checks import (
    check_model,
    check_settings,
    describe_sharding,
    gathered_bytes,
    sharded_blocks,
)
from sparkdl.engine.strategies.sync import plan_sync
from sparkdl.engine.task import BuiltInTask, Task, fixed_weights, overrides, require_method
from sparkdl.engine.xla_settings import check_xla_model, check_xla_settings
from sparkdl.errors import SettingError
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.packages import Packages
from sparkdl.report.events import Plan
from sparkdl.storage.large_files import Contents, LargeFile


@dataclass(frozen=True)
class Rehearsal:
    job: TaskJob
    plan: Plan
    notes: list[str]
    weights: WeightSizes
    #: Under a checkpointDir, a name that only the same code, weights, settings and rows share.
    fingerprint: str | None
    has_metrics: bool
    need: Need
    #: The weights from which a sharded model starts.
    start: Contents | None

    def packages(self) -> Packages:
        """What the trainers will import."""
        task = self.job.task
        uses: list[Use] = ["sparkdl.engine.program", task.model, task.optimizer]
        uses += [task.collate, task.loss]
        if self.job.validation and self.has_metrics:
            uses += ["torchmetrics", task.metrics, task.evaluate]
        return packages_of(self.job, "the task", uses)

    @cached_property
    def packed_job(self) -> tuple[Packed, list[LargeFile]]:
        return pack(self.job, "the task")

    def for_virtual_ranks(self, count: int) -> "Rehearsal":
        """The same fit, with its rows shared out as that many trainers would have them."""
        job = self.job
        training = _shared_out(job.training, count)
        validation = job.validation and _shared_out(job.validation, count)
        job = replace(job, training=training, validation=validation)
        plan = replace(
            self.plan,
            max_iteration=job.max_iteration,
            iterations_per_epoch=training.steps_per_epoch,
        )
        return replace(self, job=job, plan=plan)

    def footprint(self, on_gpu: bool, rows: RowFacts | None = None) -> Footprint:
        """With `rows`, it counts the activations of a built-in task, from a batch of them."""
        job = self.job
        # The job is pickled first, since the trial may change state that the user's loss keeps.
        job_bytes = self.packed_job[0].size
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
            gathered_bytes=None if self.start is None else self.need.gathered,
        )


def rehearse(task: Task, options: TrainingOptions, conf: Config, rows: RowFacts) -> Rehearsal:
    """Builds the model, its optimizer and its metrics once, and leaves the task as it is."""
    require_method(task, "loss")
    check_xla_settings(conf, options)
    options.require_validation(rows.validation_count > 0)
    if not (overrides(task, "collate") or isinstance(task, BuiltInTask)):
        check_collatable(rows.schema)
    copied_task, model = TaskBundle(task, options.seed).build_copy()
    fixed = fixed_weights(copied_task, model)
    job = _make_job(task, model, options, conf, rows)
    trial_job = replace(job, task=copied_task)
    prepare_model(trial_job, model, CPU)
    check_extra_state(model)
    check_xla_model(conf, model)
    name = _fingerprint(job, model, options, rows) if options.checkpointDir else None
    metrics = create_metrics(copied_task)
    optimization = Optimization(copied_task, model, options, job.max_iteration)
    notes = _check_optimizer_and_scores(trial_job, optimization, metrics)
    weights = WeightSizes.of(model, fixed)
    need = Need.of(weights, options, optimization.kind)
    start = None
    if options.activationCheckpointing:
        require_blocks(copied_task, model)
    if options.sharding == "full":
        check_settings(job.sync, job.compiles)
        check_model(model)
        blocks = sharded_blocks(copied_task, model)
        need = replace(need, gathered=gathered_bytes(model, blocks.values()))
        trainers = len(job.training.shard_sizes)
        notes.append(describe_sharding(blocks, need, trainers))
        start = serialize_weights(model) if trainers > 1 else None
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
        weights=weights,
        fingerprint=name,
        has_metrics=bool(metrics),
        need=need,
        start=start,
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
        sample=rows.sample(options.batchSize)
        if is_lazy(model) or options.sharding == "full"
        else None,
        devices=DeviceRequest(conf.accelerator, None, 0, conf.precision),
        sync=plan_sync(conf, training.steps_per_epoch),
        compiles=conf.compile,
        skips_bad_rows=conf.onBadRecord == "skip",
        collate_workers=conf.transform_thread_per_device,
        recovery_interval_s=conf.recoveryInterval,
    )


def _shared_out(plan: BatchPlan, count: int) -> BatchPlan:
    return replace(plan, shard_sizes=shard_sizes(sum(plan.shard_sizes), count))


def _check_optimizer_and_scores(
    job: TaskJob, optimization: Optimization, metrics: dict[str, Any]
) -> list[str]:
    """Returns notes for the user."""
    options = job.options
    if metrics:
        require_method(job.task, "evaluate")
    mode = score_mode(options, metrics)
    server_steps = job.sync.update_type != "BSP" and not job.sync.steps_locally
    if server_steps and optimization.has_hooks:
        raise SettingError(
            f"under updateType {job.sync.update_type}, the optimizer's hooks would run on the "
            "server's copy of the model, and what they do would be lost. Use BSP."
        )
    plateau_mode = optimization.plateau_mode
    if plateau_mode and not job.validation:
        raise SettingError(
            "ReduceLROnPlateau watches the validation. Set validationIndicatorCol, or give Shards "
            "a validation."
        )
    if plateau_mode and plateau_mode != mode:
        raise SettingError(
            f'ReduceLROnPlateau has the mode "{plateau_mode}", but it is given the validation '
            f'{options.watched_score or "loss"}, which is best at its "{mode}". Change its mode, '
            "or name its score in monitor."
        )
    if metrics and not job.validation:
        return ["There are no validation rows, so the task's metrics are not computed."]
    return []


def _fingerprint(job: TaskJob, model: nn.Module, options: TrainingOptions, rows: RowFacts) -> str:
    # Callbacks change no step, and often keep what they have seen of an interrupted run.
    # The number of trainers is left out too, and so is the way in which they hold the model.
    left_out = ("checkpointDir", "callbacks", "sharding", "activationCheckpointing")
    names = [name for name in OPTIONS if name not in left_out]
    settings = {name: getattr(options, name) for name in names}
    settings |= vars(job.sync)
    # All rows count as one shard, whatever the number of trainers.
    settings["shards"] = [sum(job.training.shard_sizes)]
    settings["precision"] = job.devices.precision
    settings["skips"] = job.skips_bad_rows
    is_determined = isinstance(job.task, BuiltInTask) and job.task.determines_model
    module = None if is_determined else model
    return fingerprint(job.task, module, settings, str(rows.schema), rows.digest())[:16]
