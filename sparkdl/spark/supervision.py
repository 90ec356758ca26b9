"""A training job from start to end, however many attempts it takes."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from pyspark.sql import DataFrame

from sparkdl.config import CONNECTION_RDMA, Config
from sparkdl.data.sources.columns import FrameDataset
from sparkdl.engine.background import Background
from sparkdl.engine.devices import HostDevices, place
from sparkdl.engine.stopping import StopRequests
from sparkdl.errors import SparkdlError
from sparkdl.launch.gang import Layout
from sparkdl.launch.protocol import Event, Saved
from sparkdl.logs import log, warn_once
from sparkdl.models.caffe.formats.models import parse_model
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.models.caffe.summaries import summarize_training_sources
from sparkdl.models.caffe.training.footprint import estimate
from sparkdl.models.caffe.training.outputs import RunOutputs
from sparkdl.models.caffe.training.program import CaffeProgram
from sparkdl.models.caffe.training.state import TrainingState, assemble, describe, starting_notes
from sparkdl.models.caffe.training.store import as_resume
from sparkdl.report.events import Validation
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.executors import check_torch
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference
from sparkdl.spark.records import ShardPlan
from sparkdl.spark.staging import pack_staged
from sparkdl.spark.storage import HadoopStorage


class Supervisor:
    """Making one rehearses the job on the driver."""

    def __init__(
        self, conf: Config, job: TrainingJob, frames: Frames, cores: int | None = None
    ) -> None:
        self._job, self._frames, self._session = job, frames, frames.session
        parts = assemble(job, torch.device("cpu"))
        for text in summarize_training_sources(job, parts):
            log.info("%s", text)
        self._plan = describe(job, parts)
        self._notes = starting_notes(job, parts)
        self._deals = _deals(job, parts, frames)
        settings = self._session.sparkContext.getConf()
        on_gpu = job.devices.accelerator == "cuda" or (
            job.devices.wants_gpu and settings.contains("spark.executor.resource.gpu.amount")
        )
        footprint = estimate(job, parts, on_gpu)
        self._layout = Layout.of(conf, 4 * footprint.model_bytes + (1 << 30), cores)
        rows = self._rows if self._deals else None
        self._gang = Cluster.of(self._session).gang(self._layout, footprint, rows)
        #: The index and the outputs of the first test net, and its validations.
        self._first_test, self.outputs = next(
            ((each.index, each.net.graph.outputs) for each in parts.validators), (0, [])
        )
        self.validations: list[Validation] = []
        #: Sees each event, and may end the job by raising.
        self.observer: Callable[[Event], object] = lambda event: None
        self.desk = RunOutputs(conf, job, storage := HadoopStorage(self._session))
        self.desk.shelf.prepare(job)
        self._stop = StopRequests(job.outputs, storage)
        self._writer = Background("publish", depth=2)
        self._newest: Saved | None = None
        self.final: Saved | None = None
        self._begun = False

    def run(self) -> None:
        with self._stop, self.desk.reporter, closing(self.desk):
            with closing(self._writer):
                finished = self._gang.run(self)
            if not finished:
                raise self._stop.outcome(self.desk.shelf.newest)

    def write_report(self, saved: Saved | None = None) -> None:
        """Of the final model, unless another is given."""
        chosen, tasks = saved or self.final or self._newest, self._layout.tasks
        if chosen:
            self.desk.write_report(
                lambda: parse_model(chosen.model, "the model"),
                lambda job: Inference(job, self._frames, tasks).review(),
            )

    def _rows(self, tasks: int) -> DataFrame:
        layout = self._layout
        return self._frames.partitions(
            self._deals, tasks, layout.devices, layout.virtual_world_size
        )

    def _resumed(self) -> TrainingJob:
        if not (saved := self._newest):
            return self._job
        model_path, state_path = self._job.outputs.snapshot_paths(saved.iteration, saved.as_hdf5)
        resume, model = as_resume(saved.state or b"", saved.model, state_path, model_path)
        return replace(self._job, resume=resume, models=(model,))

    # The rest is what the gang calls.

    def program(self) -> CaffeProgram:
        context = self._session.sparkContext
        return CaffeProgram(pack_staged(context, self._resumed(), self._layout.network.timeout_s))

    def rewind(self) -> str:
        start = self._newest.iteration if self._newest else self._plan.first_iteration
        self.desk.reporter.rewind(start)
        self.validations = [each for each in self.validations if each.iteration < start]
        return f"iteration {start}"

    def meet(self, facts: list[dict[str, Any]]) -> dict[str, Any]:
        check_torch(
            {f"{each['host']} (rank {rank})": each["torch"] for rank, each in enumerate(facts)}
        )
        hosts = [HostDevices(each["host"], each["gpus"]) for each in facts]
        placement = place(self._job.devices, hosts)
        if not self._begun:
            self._begun = True
            threads = min(each["threads"] for each in facts)
            plan = replace(
                self._plan,
                devices=placement.devices,
                threads=threads,
                virtual_world_size=self._layout.virtual_world_size,
            )
            self.desk.reporter.begin(plan, self._notes)
        if placement.warning:
            warn_once(placement.warning)
        rdma = placement.backend == "nccl" and all(each["infiniband"] for each in facts)
        if self._layout.connection == CONNECTION_RDMA and not rdma:
            warn_once("InfiniBand needs a GPU and an adapter for each trainer. Using sockets.")
        return {
            "devices": placement.devices,
            "backend": placement.backend,
            "address": facts[0]["address"],
            "port": facts[0]["port"],
        }

    def take(self, event: Event) -> None:
        if isinstance(event, Saved):
            self._newest, self.final = (
                (self._newest, event) if event.state is None else (event, None)
            )
            self._writer.submit(lambda: self.desk.take(event))
        else:
            self.desk.take(event)
        if isinstance(event, Validation) and event.net == self._first_test:
            self.validations.append(event)
        self.observer(event)

    def wants_to_stop(self) -> bool:
        self._writer.wait(leaving=2)  # Raises if a snapshot could not be written.
        return self._stop.made()


def _deals(job: TrainingJob, parts: TrainingState, frames: Frames) -> list[ShardPlan]:
    nets: list[tuple[NetWithInputs, int | None, bool]] = [(job.train, None, not parts.shuffle)]
    nets += [(job.tests[each.index], each.readers, True) for each in parts.validators]
    deals = []
    for fed, readers, in_order in nets:
        found = [(feed, frame) for feed in fed.feeds if (frame := frames.of(feed.dataset))]
        if found and len(found) < len(fed.feeds):
            raise SparkdlError(
                f"{fed.net.definition.title} mixes a DataFrame with another kind of source, whose "
                "records would not stay paired. Put all its columns in one DataFrame."
            )
        deals += [
            ShardPlan(
                feed.dataset.token, frame, readers, feed.spec.batch_size, in_order, fed is job.train
            )
            for feed, frame in found
            if isinstance(feed.dataset, FrameDataset)
        ]
    return deals
