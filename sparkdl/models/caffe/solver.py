"""Solver: trains a Caffe net in this process."""

import time
from dataclasses import replace

import torch

from sparkdl.config import CLUSTER_SETTINGS, SETTINGS, SYNC_SETTINGS, Config, given_settings
from sparkdl.config.storage import storage_of_config
from sparkdl.engine.world import World
from sparkdl.errors import SettingError
from sparkdl.logs import log
from sparkdl.models.caffe.formats.models import parse_model
from sparkdl.models.caffe.inference import Predictor
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.jobs import InferenceJob
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.planning import plan_training, validates
from sparkdl.models.caffe.summaries import summarize_training_sources
from sparkdl.models.caffe.training.outputs import SolverOutputs
from sparkdl.models.caffe.training.program import SolverRun
from sparkdl.models.caffe.training.reviewing import review
from sparkdl.models.caffe.training.snapshots import model_bytes
from sparkdl.models.caffe.training.state import assemble, describe, starting_notes
from sparkdl.report.history import History
from sparkdl.report.run_report import Review


class Solver:
    """Trains on one device, with no Spark.

    solver = Solver(Config(protoFile="solver.prototxt"))
    solver.step(100)
    solver.solve()
    """

    def __init__(self, conf: Config) -> None:
        if not isinstance(conf, Config):
            raise SettingError('Solver takes a Config, as in Config(protoFile="solver.prototxt").')
        for name in (*CLUSTER_SETTINGS, *SYNC_SETTINGS):
            if name in given_settings(conf) and getattr(conf, name) != SETTINGS[name].default:
                raise SettingError(
                    f"Solver is one trainer, so it takes no {name}. Use CaffeOnSpark for several."
                )
        if conf.stream:
            raise SettingError("Solver reads no parquet, so it cannot stream. Use CaffeOnSpark.")
        began = time.monotonic()
        job = plan_training(Inputs(conf), Inputs(conf) if validates(conf) else None)
        self._job = job
        world = World.of_this_process(job.devices)
        self._state = assemble(job, world.device)
        self._plan = replace(
            describe(job, self._state), devices=[str(world.device)], topology=world.topology
        )
        for note in summarize_training_sources(job, self._state) + starting_notes(job, self._state):
            log.info("%s", note)
        # Nothing refers back to the Solver, so it frees its threads and its data when dropped.
        self._outputs = SolverOutputs(conf, job, storage_of_config(conf))
        self._run = SolverRun({0: job}, self._state, world, self._outputs.take, began)

    @property
    def iter(self) -> int:
        """The iterations completed."""
        return self._run.loop.iteration

    @property
    def net(self) -> Net:
        """The training net, with the live weights."""
        return self._state.net

    @property
    def history(self) -> History:
        return self._outputs.reporter.history

    @property
    def skippedRecords(self) -> dict[str, str]:
        """Under onBadRecord="skip": each record that has been left out, and why."""
        return self._outputs.reporter.skips.records

    def step(self, iterations: int = 1) -> None:
        """Train, validating and taking snapshots at the solver's intervals."""
        if iterations < 0:
            raise SettingError(f"cannot take {iterations} steps. Give 0 or more.")
        self._run.loop.run_until(self.iter + iterations)

    def snapshot(self) -> str:
        """Save the model and the solver state now. Returns the state's path."""
        self._run.loop.save()
        self._run.writer.wait()
        assert self._outputs.store.newest
        return self._outputs.store.newest

    def solve(self) -> None:
        """Train to `max_iter` with live progress, and save. An interrupt takes a snapshot first."""
        outputs = self._outputs
        outputs.store.prepare(self._job)
        with outputs.stop_requests() as stop, outputs:
            outputs.reporter.begin(replace(self._plan, first_iteration=self.iter))
            if not self._run.solve(stop.made):
                raise stop.outcome(outputs.store.how_to_go_on())
        outputs.write_report(
            lambda: parse_model(model_bytes(self.net, False), "the model"), self._review
        )

    def _review(self, job: InferenceJob) -> Review:
        predictor = Predictor(job, torch.device(self._plan.devices[0]))
        return review(predictor, range(predictor.count))
