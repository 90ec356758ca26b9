"""A trial as an ordinary Spark job: training, and then a test."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sparkdl import user_code
from sparkdl.config import SETTINGS, Config
from sparkdl.config.storage import storage_of_config
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SettingError, SparkdlError, located, suggest_or_list
from sparkdl.launch.protocol import Event
from sparkdl.logs import hushed
from sparkdl.models.caffe.feeding import build_net
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.planning import plan_inference, plan_training, validates
from sparkdl.models.caffe.training.solver_checks import check_solver
from sparkdl.report.events import Validation
from sparkdl.search.candidates import Candidate
from sparkdl.search.folder import SearchFolder
from sparkdl.search.scheduling import Cancelled, PreparedTrial, Pruned, Rejected
from sparkdl.search.space import Space
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference
from sparkdl.spark.sources import Source
from sparkdl.spark.supervision import Supervisor
from sparkdl.storage.files import display

_CHECKS_FOR_PRUNING = 4


@dataclass(frozen=True)
class Limits:
    parameters: int | None
    latency_ms: float | None

    def check(self, net: Net) -> None:
        count = sum(each.numel() for each in net.parameters())
        if self.parameters and count > self.parameters:
            raise Rejected(f"it has {count:,} parameters, above max_parameters.")
        if self.latency_ms and (taken := _latency_ms(net)) > self.latency_ms:
            raise Rejected(f"a record takes {taken:.3g} ms, above max_latency_ms.")


@dataclass(frozen=True)
class SparkTrials:
    session: Any
    base: Candidate
    folder: SearchFolder
    space: Space
    build: Callable[[Any], object] | None
    #: By stage.
    settings: Mapping[str, Mapping[str, Any]]
    metric: str
    prunes: bool
    limits: Limits
    #: In local mode, for each task.
    cores: float

    def candidate(self, trial: Any, stage: str) -> Candidate:
        candidate = self.base.copy()
        if self.build:
            with user_code.running("build"):
                built = self.build(trial)
            candidate.take_net(built)
            # Only now can the layers' keys be checked, and the train stage's must not wait for it.
            candidate.copy().update(self.settings["train"])
            self.space.check(candidate)
        candidate.update({**self.settings[stage], **self.space.draw(trial, candidate)})
        return candidate

    def rehearse(self) -> None:
        """Names what would fail every trial of a stage."""
        self.space.check(self.base, self._is_known)
        for stage, fixed in self.settings.items():
            errors = []
            # The base may lack a value that the space gives, and any one draw may be a bad one.
            for drawn in ({}, *self.space.corners()):
                values = {**fixed, **drawn}
                candidate = self.base.copy()
                candidate.update({key: values[key] for key in filter(self._is_known, values)})
                try:
                    self._rehearse(self._config(candidate, stage, 0))
                    break
                except SparkdlError as error:
                    errors.append(error)
            else:
                with located(f"{stage} trials"):
                    raise errors[-1]

    def prepare(self, trial: Any, stage: str) -> PreparedTrial:
        conf = self._config(self.candidate(trial, stage), stage, trial.number)
        with hushed():
            net = self._test_net(conf)
        if stage == "search":
            self.limits.check(net)
        return PreparedTrial(conf.clusterSize, partial(self._run, conf, trial, stage))

    def _is_known(self, key: str) -> bool:
        """Before there is a trial, and so before `build` has made any layers."""
        return not self.build or key in SETTINGS or key.startswith("solver.")

    def _rehearse(self, conf: Config) -> None:
        solver = conf.solverParameter
        if not solver.HasField("max_iter"):
            raise SettingError('there is no max_iter. Set "solver.max_iter" in their settings.')
        if self.build:
            check_solver(solver, display(self.base.solver_path))
        else:
            conf.snapshotStateFile = None
            with hushed():
                self._plan(conf, Frames(self.session, counted=True, stores=False))
                self._test_net(conf)

    def _config(self, candidate: Candidate, stage: str, number: int) -> Config:
        conf = candidate.as_config()
        conf.modelPath = self.folder.model(stage, number)
        conf.logDir = conf.logDir and f"{conf.logDir}/{stage}-{number}"
        conf.minClusterSize = min(conf.minClusterSize or conf.clusterSize, conf.clusterSize)
        solver = conf.solverParameter
        solver.snapshot_prefix = "snapshot"
        solver.snapshot_after_train = solver.test_initialization = False
        if stage == "train":
            conf.snapshotStateFile, conf.keepSnapshots = "latest", conf.keepSnapshots or 1
            return conf
        solver.snapshot = solver.test_interval = 0
        if self.prunes:
            solver.test_interval = max(1, solver.max_iter // _CHECKS_FOR_PRUNING)
            if not validates(conf):
                raise SettingError(
                    "a pruner needs validations as a trial runs. Give the solver a test_iter."
                )
        return conf

    def _plan(self, conf: Config, frames: Frames) -> TrainingJob:
        validation = Source(conf, False)._inputs(frames) if validates(conf) else None
        job = plan_training(Source(conf, True)._inputs(frames), validation)
        return replace(job, outputs=replace(job.outputs, quiet=True))

    def _test_net(self, conf: Config) -> Net:
        inputs = Source(conf, False)._inputs(Frames(self.session, counted=False))
        fed = plan_inference(inputs, False, None, with_model=False).fed
        with own_torch_generator():
            net = build_net(fed, ())
        scalars = [
            name for name in net.graph.outputs if math.prod(net.shapes[net.graph.find(name)]) == 1
        ]
        if self.metric not in scalars:
            raise SettingError(
                f'the metric "{self.metric}" is not an output of the test net with one '
                f"value.{suggest_or_list(self.metric, scalars)}"
            )
        return net

    def _run(self, conf: Config, trial: Any, stage: str, cancel: threading.Event) -> float:
        def observe(event: Event) -> None:
            if cancel.is_set():
                raise Cancelled
            if isinstance(event, Validation) and stage == "search" and event.iteration < last:
                trial.report(event.scores[self.metric][0], event.iteration)
                if trial.should_prune():
                    raise Pruned(f"it was behind the median at iteration {event.iteration}.")

        last = conf.solverParameter.max_iter
        try:
            with hushed():
                self._train(conf, observe)
                value = self._test(conf)
        finally:
            if stage == "search":
                storage_of_config(conf).delete(self.folder.trial(stage, trial.number))
        if not math.isfinite(value):
            raise SparkdlError(f"its {self.metric} is {value}.")
        return value

    def _train(self, conf: Config, observe: Callable[[Event], object]) -> None:
        cores = max(1, int(self.cores * conf.clusterSize))
        with closing(Frames(self.session, counted=True)) as frames:
            supervisor = Supervisor(conf, self._plan(conf, frames), frames, cores)
            supervisor.observer = observe
            supervisor.run()

    def _test(self, conf: Config) -> float:
        frames = Frames(self.session, counted=False)
        job = plan_inference(Source(conf, False)._inputs(frames), False, None)
        return Inference(job, frames, conf.lmdb_partitions, conf.timeout).scores()[self.metric][0]


@torch.no_grad()
def _latency_ms(net: Net) -> float:
    """For one record, in one thread's own time, which the trials beside it do not lengthen."""
    wanted, shapes = tuple(map(net.graph.find, net.graph.outputs)), net.input_shapes
    single, count = {name: (1, *shape[1:]) for name, shape in shapes.items()}, 1
    try:
        net.check_route(net.route(wanted), single)
    except SparkdlError:
        single, count = shapes, next(iter(shapes.values()))[0]
    inputs, times = {name: torch.zeros(shape) for name, shape in single.items()}, []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(20):
            began = time.thread_time()
            net.run(inputs, wanted)
            times.append(time.thread_time() - began)
    finally:
        torch.set_num_threads(threads)
    return 1000 * min(times) / count
