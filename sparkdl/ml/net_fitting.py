"""Trains a stage's net on a DataFrame, with the engine of every other job."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from torch import nn

from sparkdl.config import SYNC_SETTINGS, Config
from sparkdl.errors import SettingError, SparkdlError, Stopped
from sparkdl.launch.protocol import Event, Saved
from sparkdl.logs import log
from sparkdl.ml.columns import digest_rows, readable, value_shape
from sparkdl.ml.params import Training
from sparkdl.ml.wording import naming_params
from sparkdl.models.caffe.config_files import use_definitions
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.models import parse_model
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.inputs.image_input import resizes
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.models.caffe.planning import plan_training
from sparkdl.report.events import Validation
from sparkdl.report.history import History
from sparkdl.spark.columns import require_column
from sparkdl.spark.coordinator import SolverCoordinator
from sparkdl.spark.failures import explained
from sparkdl.spark.frames import Frames, UserFrame

#: The blob that early stopping watches.
LOSS = "loss"
_RULES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}


@naming_params()
def fit(
    stage: Training,
    frame: DataFrame,
    start: ModelBundle,
    judges: Sequence[pb.LayerParameter],
    columns: Mapping[str, str],
) -> tuple[ModelBundle, History]:
    """`judges` are the layers that training adds: they read the data layer's new top, "label"."""
    session, (net, proto) = frame.sparkSession, start.edited()
    _add_labels(proto.layer[0], stage._get("batchSize"), columns, frame)
    proto.layer.extend(judges)
    resize = resizes(proto.layer[0])
    source, parts = readable(frame.schema, columns), _split(stage, frame)
    if source.names.encoded:
        proto.layer[0].memory_data_param.image_encoded = True
    with ExitStack() as stack:
        if folder := stage._get("checkpointDir"):
            folder = f"{folder}/{_run_name(stage, parts, columns)}"
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkdl-"))
        conf = Config(session, [], **stage._config_settings())
        conf.modelPath, conf.keepSnapshots, conf.resize = f"{folder}/model.caffemodel", 1, resize
        conf.snapshotStateFile = "latest" if stage._get("checkpointDir") else None
        solver = _solver(stage)
        use_definitions(conf, solver, net.net, "solver")
        frames = stack.enter_context(closing(Frames(session, counted=True)))
        training, *validation = (
            Inputs(
                conf,
                partial(frames.opener, user_frame=UserFrame(source.view(part), source.names)),
                start.classes,
            )
            for part in parts
        )
        solver.test_iter.extend([1] * len(validation))
        job = plan_training(training, next(iter(validation), None))
        job = replace(job, tests=tuple(map(_each_row_once, job.tests)))
        batch = stage._get("batchSize")
        steps = len(job.train.feeds[0].dataset) / (batch * conf.clusterSize * conf.devices)
        _set_length(
            job.solver,
            stage,
            steps,
            [
                math.ceil(len(each.dataset) / each.spec.batch_size)
                for fed in job.tests
                for each in fed.feeds
            ],
        )
        job = replace(
            job,
            devices=replace(job.devices, gpu_mode=None),
            outputs=replace(job.outputs, quiet=not stage._get("checkpointDir")),
        )
        if not job.resume:
            job = replace(
                job, models=(start.weights,) * bool(start.weights.layers), reports_weights=False
            )
        coordinator = SolverCoordinator(conf, job, frames)
        saved = _run(coordinator, stage._get("patience"), bool(stage._get("checkpointDir")))
        coordinator.write_report()
    return replace(
        start, weights=parse_model(saved.model, "the fitted model")
    ), coordinator.outputs.reporter.history


def _add_labels(
    data: pb.LayerParameter, batch_size: int, columns: Mapping[str, str], frame: DataFrame
) -> None:
    data.top.append("label")
    if data.type == "MemoryData":
        data.memory_data_param.batch_size = batch_size
        return
    data.cos_data_param.batch_size = batch_size
    size = math.prod(value_shape(frame, columns["label"]))
    data.cos_data_param.top.add(name="label", type="FLOAT_ARRAY", channels=size, sample_num_axes=1)


def _run_name(stage: Training, parts: Sequence[DataFrame], columns: Mapping[str, str]) -> str:
    """A fit goes on only from its own snapshots, not from those of another fold or other Params."""

    def describe(value: object) -> str:
        if isinstance(value, nn.Module | os.PathLike | Decimal):
            return str(value)
        return getattr(value, "__qualname__", type(value).__qualname__)

    passing = {"checkpointDir", *stage._settings} - {"clusterSize", "devices", *SYNC_SETTINGS}
    params = {each.name: stage._get(each.name) for each in stage.params if each.name not in passing}
    rows = [digest_rows(part, columns.values()) for part in parts]
    return hashlib.sha256(json.dumps([params, rows], default=describe).encode()).hexdigest()[:12]


def _each_row_once(fed: NetWithInputs) -> NetWithInputs:
    """A validation takes whole batches, and fills the last by repeating rows.

    So the batch is the largest at which at most a thousandth of the rows repeat.
    """
    (feed,) = fed.feeds
    count = len(feed.dataset)
    size = next(n for n in range(feed.spec.batch_size, 0, -1) if -count % n <= count // 1000)
    spec = replace(feed.spec.for_inference(), batch_size=size)
    return replace(fed, feeds=(replace(feed, spec=spec),))


def _split(stage: Training, frame: DataFrame) -> list[DataFrame]:
    """The rows that train and, if there are any, those that validate."""
    if not (name := stage._get("validationIndicatorCol")):
        if stage._get("patience"):
            raise SettingError(
                "patience watches the validation loss, so it needs a validationIndicatorCol."
            )
        return [frame]
    found = require_column(frame.schema, name)
    if found.dataType.typeName() != "boolean":
        raise SparkdlError(
            f'the column "{name}" is {found.dataType.simpleString()}, but must be boolean.'
        )
    validates = F.coalesce(found.values, F.lit(False))
    parts = [frame.where(~validates), frame.where(validates)]
    for part, value, verb in zip(parts, ("false", "true"), ("train", "validate"), strict=True):
        with explained("read the DataFrame"):
            if part.isEmpty():
                raise SparkdlError(f'"{name}" is {value} in no row, so none is left to {verb} on.')
    return parts


def _solver(stage: Training) -> pb.SolverParameter:
    rule, rate = _RULES[stage._get("optimizer")], stage._get("learningRate")
    return pb.SolverParameter(
        type=rule,
        base_lr=(0.01 if rule == "SGD" else 0.001) if rate is None else rate,
        momentum=0.9,
        weight_decay=stage._get("weightDecay"),
        lr_policy="cosine" if stage._get("schedule") == "cosine" else "fixed",
        max_iter=1,
        random_seed=stage._get("seed"),
        snapshot_prefix="snapshot",
        snapshot_after_train=False,
        test_initialization=False,
    )


def _set_length(
    solver: pb.SolverParameter, stage: Training, steps: float, test_batches: Sequence[int]
) -> None:
    """`steps` is the iterations of an epoch. A validation comes after each, and at the end."""
    epochs = stage._get("epochs")
    rounds = max(1, math.ceil(epochs))
    interval = max(1, math.ceil(steps * epochs / rounds))
    solver.max_iter = rounds * interval
    solver.average_loss = solver.display = max(1, solver.max_iter // 25)
    if solver.lr_policy == "cosine":
        solver.warmup_iter = solver.max_iter // 20
    if test_batches:
        solver.test_iter[:], solver.test_interval = test_batches, interval
    if stage._get("patience") or stage._get("checkpointDir"):
        solver.snapshot = interval


class _Enough(Exception):
    pass


class _EarlyStopping:
    """A snapshot and the validation of its iteration arrive in either order."""

    def __init__(self, patience: int) -> None:
        self._patience, self._losses = patience, dict[int, float]()
        self._models: dict[int, Saved] = {}
        self.best: Saved | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Validation):
            self._losses[event.iteration] = sum(event.scores[LOSS])
        elif isinstance(event, Saved) and not event.temporary:
            self._models[event.iteration] = replace(event, state=None)
        if self._losses and isinstance(event, Validation | Saved):
            best = min(self._losses, key=self._losses.__getitem__)
            self._models = {
                at: each
                for at, each in self._models.items()
                if at == best or at not in self._losses
            }
            self.best = self._models.get(best)
            if self.best and sum(at > best for at in self._losses) >= self._patience:
                raise _Enough


def _run(coordinator: SolverCoordinator, patience: int | None, keeps_snapshots: bool) -> Saved:
    watcher = _EarlyStopping(patience or 0)
    if patience:
        coordinator.observer = watcher
    try:
        with suppress(_Enough):
            coordinator.train()
    except Stopped as stopped:
        advice = (
            "Fit again to go on."
            if keeps_snapshots
            else "With a checkpointDir, it could go on later."
        )
        stopped.args = (f"Training has stopped. {advice}",)
        raise
    if watcher.best:
        log.info(
            "The model is that of iteration %d, whose validation loss is the lowest.",
            watcher.best.iteration,
        )
    saved = watcher.best or coordinator.final
    assert saved
    return saved
