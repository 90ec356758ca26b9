"""A solver's trial as an ordinary Spark job: training, and then a test."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparkdl import user_code
from sparkdl.config import SETTINGS, Config
from sparkdl.config.storage import storage_of_config
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SettingError, SparkdlError, located, suggest_or_list
from sparkdl.gang.protocol import Event
from sparkdl.logs import hushed
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.loading import build_net
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.planning import plan_inference, plan_training, validates
from sparkdl.models.caffe.training.solver_checks import check_solver
from sparkdl.report.events import Validation
from sparkdl.search.candidates import Candidate
from sparkdl.search.folder import SearchFolder
from sparkdl.search.limits import Limits
from sparkdl.search.scheduling import Cancelled, PreparedTrial, Pruned
from sparkdl.search.space import Space
from sparkdl.spark.coordinator import SolverCoordinator
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference
from sparkdl.spark.sources import Source
from sparkdl.storage.paths import display

_CHECKS_FOR_PRUNING = 4


@dataclass(frozen=True)
class SparkTrials:
    """Makes each trial's candidate, checks it, and runs it on Spark."""

    session: Any
    base: Candidate
    folder: SearchFolder
    space: Space
    build: Callable[[Any], object] | None
    #: The fixed settings of each stage.
    settings: Mapping[str, Mapping[str, Any]]
    metric: str
    prunes: bool
    limits: Limits
    #: The cores that each task may use in local mode.
    cores: float

    def candidate(self, trial: Any, stage: str) -> Candidate:
        candidate = self.base.copy()
        if self.build:
            with user_code.running("build"):
                built = self.build(trial)
            candidate.take_net(built)
            # The layers' keys can be checked only now that there is a net. Those of the train
            # stage are checked too, so that a mistake shows before the search trials have run.
            candidate.copy().update(self.settings["train"])
            self.space.check(candidate)
        candidate.update({**self.settings[stage], **self.space.draw(trial, candidate)})
        return candidate

    def check_stages(self) -> None:
        """Fails now on a mistake that would fail every trial of a stage."""
        self.space.check(self.base, self._is_checkable)
        for stage, fixed in self.settings.items():
            errors = []
            # The base may lack a value that the space gives, and any one draw may be a bad one.
            for drawn in ({}, *self.space.corners()):
                values = {**fixed, **drawn}
                candidate = self.base.copy()
                candidate.update({key: values[key] for key in filter(self._is_checkable, values)})
                try:
                    self._check_config(self._config(candidate, stage, 0))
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

    def _is_checkable(self, key: str) -> bool:
        """Returns whether `key` can be checked before `build` has made any layers."""
        return not self.build or key in SETTINGS or key.startswith("solver.")

    def _check_config(self, conf: Config) -> None:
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
        if conf.logDir:
            conf.logDir = f"{conf.logDir}/{stage}-{number}"
        conf.minClusterSize = min(conf.minClusterSize or conf.clusterSize, conf.clusterSize)
        solver = conf.solverParameter
        solver.snapshot_prefix = "snapshot"
        solver.snapshot_after_train = False
        solver.test_initialization = False
        if stage == "train":
            conf.snapshotStateFile = "latest"
            conf.keepSnapshots = conf.keepSnapshots or 1
            return conf
        solver.snapshot = 0
        solver.test_interval = 0
        if self.prunes:
            solver.test_interval = max(1, solver.max_iter // _CHECKS_FOR_PRUNING)
            if not validates(conf):
                raise SettingError(
                    "a pruner needs validations as a trial runs. Give the solver a test_iter."
                )
        return conf

    def _plan(self, conf: Config, frames: Frames) -> TrainingJob:
        validation = Source(conf, isTraining=False)._inputs(frames) if validates(conf) else None
        job = plan_training(Source(conf, isTraining=True)._inputs(frames), validation)
        return replace(job, outputs=replace(job.outputs, quiet=True))

    def _test_net(self, conf: Config) -> Net:
        inputs = Source(conf, isTraining=False)._inputs(Frames(self.session, counted=False))
        job = plan_inference(inputs, False, None, with_model=False)
        with own_torch_generator():
            net = build_net(job.net_with_inputs, ())
        scalars = [
            name for name in net.graph.outputs if math.prod(net.shapes[net.graph.find(name)]) == 1
        ]
        if self.metric not in scalars:
            raise SettingError(
                f'the metric "{self.metric}" is not an output of the test net with one value.'
                f"{suggest_or_list(self.metric, scalars)}"
            )
        return net

    def _run(self, conf: Config, trial: Any, stage: str, cancel: threading.Event) -> float:
        last = conf.solverParameter.max_iter

        def observe(event: Event) -> None:
            if cancel.is_set():
                raise Cancelled
            if isinstance(event, Validation) and stage == "search" and event.iteration < last:
                trial.report(event.scores[self.metric][0], event.iteration)
                if trial.should_prune():
                    raise Pruned(f"it was behind the median at iteration {event.iteration}.")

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
            coordinator = SolverCoordinator(conf, self._plan(conf, frames), frames, cores)
            coordinator.observer = observe
            coordinator.train()

    def _test(self, conf: Config) -> float:
        frames = Frames(self.session, counted=False)
        job = plan_inference(Source(conf, isTraining=False)._inputs(frames), False, None)
        scores = Inference(job, frames, conf.lmdb_partitions, conf.timeout).scores()
        return scores[self.metric][0]
