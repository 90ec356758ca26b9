"""A training job from start to end, however many attempts it takes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from sparkdl.config import CONNECTION_RDMA, Config
from sparkdl.data.sources.columns import FrameDataset
from sparkdl.engine.background import Background
from sparkdl.engine.devices import HostDevices, place
from sparkdl.engine.stopping import StopRequests
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.launch.addresses import Network
from sparkdl.launch.protocol import Event, Hello, Saved, Start
from sparkdl.logs import log, warn_once
from sparkdl.models.caffe.formats.models import parse_model
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.models.caffe.summaries import summarize_training_sources
from sparkdl.models.caffe.training.footprint import estimate
from sparkdl.models.caffe.training.outputs import RunOutputs
from sparkdl.models.caffe.training.state import TrainingState, assemble, describe, starting_notes
from sparkdl.models.caffe.training.store import as_resume
from sparkdl.report.events import Validation
from sparkdl.spark.capacity import check_resources, wait_for_slots
from sparkdl.spark.failures import RetryableError
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference
from sparkdl.spark.launch import Layout, NoSlots, attempt
from sparkdl.spark.sharding import ShardPlan
from sparkdl.spark.staging import check_torch
from sparkdl.spark.storage import HadoopStorage


class Supervisor:
    """Making one rehearses the job on the driver."""

    def __init__(
        self, conf: Config, job: TrainingJob, frames: Frames, cores: int | None = None
    ) -> None:
        self._job, self._frames, self._session = job, frames, frames.session
        self._least, self._restarts = conf.minClusterSize or conf.clusterSize, conf.maxRestarts
        if self._least > conf.clusterSize:
            raise SettingError(
                f"minClusterSize is {self._least}, above clusterSize, {conf.clusterSize}. Lower it."
            )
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
        self._footprint = estimate(job, parts, on_gpu)
        self._layout = Layout(
            tasks=conf.clusterSize,
            devices=conf.devices,
            virtual_world_size=conf.clusterSize * conf.devices,
            connection=conf.connection,
            network=Network(conf.networkInterface, conf.portRange, conf.timeout),
            message_limit=4 * self._footprint.model_bytes + (1 << 30),
            cores=cores,
        )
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
                finished = self._run_attempts()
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

    def _run_attempts(self) -> bool:
        context, layout = self._session.sparkContext, self._layout
        causes: list[RetryableError] = []
        most = layout.tasks
        while True:
            try:
                tasks = wait_for_slots(
                    context,
                    most,
                    self._least,
                    layout.network.timeout_s,
                    bool(causes),
                    self._stop.made,
                )
                if self._stop.made():
                    return False
                check_resources(context, self._footprint, tasks, layout.devices)
                return attempt(
                    self._session,
                    self._resumed(),
                    self._deals,
                    replace(layout, tasks=tasks, recovering=bool(causes)),
                    self,
                )
            except RetryableError as setback:
                causes.append(setback)
                # Spark may count an executor for minutes after it is out of reach.
                shrinks = isinstance(setback, NoSlots) and most > self._least
                most -= shrinks
                if len(causes) > self._restarts or (
                    isinstance(setback, NoSlots) and not (shrinks or self._begun)
                ):
                    raise self._giving_up(causes) from None
                start = self._newest.iteration if self._newest else self._plan.first_iteration
                log.warning(
                    "%s\nRestarting from iteration %d (restart %d of %d).",
                    setback,
                    start,
                    len(causes),
                    self._restarts,
                )
                self.desk.reporter.rewind(start)
                self.validations = [each for each in self.validations if each.iteration < start]
            except SparkdlError as error:
                if not causes or "training failed" in str(error):
                    raise
                raise SparkdlError(f"{causes[0]}\nIt could not be restarted: {error}") from None

    def _giving_up(self, causes: Sequence[RetryableError]) -> SparkdlError:
        if len(causes) == 1:
            return SparkdlError(str(causes[0]))
        return SparkdlError(
            f"{causes[0]}\nIt gave up after {format_count(len(causes) - 1, 'restart')} "
            f"(maxRestarts). The last failure was: {causes[-1]}"
        )

    def _resumed(self) -> TrainingJob:
        if not (saved := self._newest):
            return self._job
        model_path, state_path = self._job.outputs.snapshot_paths(saved.iteration, saved.as_hdf5)
        resume, model = as_resume(saved.state or b"", saved.model, state_path, model_path)
        return replace(self._job, resume=resume, models=(model,))

    # The rest is what `attempt` calls.

    def start(self, trainers: list[Hello]) -> Start:
        check_torch({f"{each.host} (rank {each.rank})": each.torch for each in trainers})
        placement = place(
            self._job.devices, [HostDevices(each.host, each.gpus) for each in trainers]
        )
        if not self._begun:
            self._begun, threads = True, min(each.threads for each in trainers)
            plan = replace(
                self._plan,
                devices=placement.devices,
                threads=threads,
                virtual_world_size=self._layout.virtual_world_size,
            )
            self.desk.reporter.begin(plan, self._notes)
        if placement.warning:
            warn_once(placement.warning)
        rdma = placement.backend == "nccl" and all(each.infiniband for each in trainers)
        if self._layout.connection == CONNECTION_RDMA and not rdma:
            warn_once("InfiniBand needs a GPU and an adapter for each trainer. Using sockets.")
        return Start(placement.devices, placement.backend, trainers[0].address, trainers[0].port)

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
