"""Builds the parts of a training run from its job. The driver does so too, as a rehearsal."""

import math
from dataclasses import dataclass

import torch

from sparkdl.engine.accelerator import CPU, Accelerator
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.engine.timetable import Timetable
from sparkdl.errors import SparkdlError, format_names, located
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.loading import build_net, check_inputs
from sparkdl.models.caffe.net.graph import Route
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.caffe.training.schedules import Schedule
from sparkdl.models.caffe.training.updater import Updater
from sparkdl.models.caffe.training.validation import Validator
from sparkdl.report.events import Plan


@dataclass(frozen=True)
class TrainingState:
    net: Net
    #: The layers that a training step runs.
    route: Route
    validators: list[Validator]
    updater: Updater
    schedule: Schedule
    first_iteration: int
    batch_size: int
    shuffle: bool


def assemble(job: TrainingJob, device: torch.device) -> TrainingState:
    with own_torch_generator():
        CPU.seed(job.seed, 0)
        net = build_net(job.train, job.models)
        tests = [build_net(net_with_inputs, job.models, donor=net) for net_with_inputs in job.tests]
    _check_weights(job, net)
    if not net.graph.loss_weights:
        _run_without_loss(job, net)
    route = net.route(tuple(net.graph.loss_weights), with_effects=True)
    check_inputs(net, route, job.train)
    accelerator = Accelerator.of(device)
    for each in (net, *tests):
        accelerator.place(each)
    updater = Updater(
        job.solver, net.tensors.learnables, accelerator, sum(map(torch.numel, net.statistics()))
    )
    state = job.resume.state if job.resume else None
    if job.resume:
        with located(job.resume.name):
            updater.restore(job.resume.state.history)
    first_inputs = job.train.inputs[:1]
    batch_size = first_inputs[0].spec.batch_size if first_inputs else math.prod(net.shapes[0][:1])
    return TrainingState(
        net=net,
        route=route,
        validators=[
            Validator(job, index, test)
            for index, test in enumerate(tests)
            if job.solver.test_iter[index]
        ],
        updater=updater,
        schedule=Schedule(job.solver, state.current_step if state else 0),
        first_iteration=state.iteration if state else 0,
        batch_size=batch_size,
        shuffle=_shuffles(job, route),
    )


def report_interval(solver: pb.SolverParameter) -> int:
    return solver.display or max(1, solver.max_iter // 100)


def timetable_of(job: TrainingJob, state: TrainingState, virtual_world_size: int) -> Timetable:
    solver = job.solver
    return Timetable(
        first_iteration=state.first_iteration,
        max_iteration=solver.max_iter,
        records_per_iteration=state.batch_size * solver.iter_size * virtual_world_size,
        report_interval=report_interval(solver),
        averaged_losses=solver.average_loss,
        validation_interval=solver.test_interval if state.validators else 0,
        validates_at_start=solver.test_initialization,
        checkpoint_interval=solver.snapshot,
        checkpoints_at_end=solver.snapshot_after_train,
    )


def describe(job: TrainingJob, state: TrainingState) -> Plan:
    """The plan on one CPU trainer. Whoever places the trainers replaces those two fields."""
    return Plan(
        net_name=state.net.definition.proto.name or state.net.definition.title,
        devices=["cpu"],
        threads=torch.get_num_threads(),
        batch_size=state.batch_size,
        iter_size=job.solver.iter_size,
        records=len(job.train.inputs[0].dataset) if job.train.inputs else 0,
        first_iteration=state.first_iteration,
        max_iteration=job.solver.max_iter,
        sync=str(job.sync),
    )


def starting_notes(job: TrainingJob, state: TrainingState) -> list[str]:
    """Where the weights came from."""
    models = " and ".join(model.name for model in job.models)
    if job.resume:
        return [f"Resuming from {job.resume.name} and {models}."]
    if models:
        return [f"Starting from the weights in {models}\n{state.net.load_report}"]
    return []


def _shuffles(job: TrainingJob, route: Route) -> bool:
    """The Config decides, and then a data layer. By default, only a recurrent net does not."""
    choices = [job.shuffle, *(each.spec.shuffle for each in job.train.inputs)]
    return next((each for each in choices if each is not None), not route.carries_state)


def _run_without_loss(job: TrainingJob, net: Net) -> None:
    """Caffe runs such a net, to gather BatchNorm's statistics or to write blobs to a file."""
    graph = net.graph
    title = net.definition.title
    has_inputs = all(name in job.train.input_shapes() for name in graph.inputs)
    has_work = any(node.layer.blob_count or node.layer.has_effects for node in graph.nodes)
    if not (has_inputs and has_work):
        raise SparkdlError(
            f"{title} has no loss in the TRAIN phase, so there is nothing to train. "
            "Add a loss layer, such as SoftmaxWithLoss. A deploy net has none."
        )
    warn_once(
        f"{title} has no loss in the TRAIN phase, so its layers run but learn nothing. To train "
        "it, add a loss layer, such as SoftmaxWithLoss."
    )
    # With a weight of 0 on every blob, each layer runs and each gradient is 0.
    graph.loss_weights = dict.fromkeys(range(len(graph.names)), 0.0)


def _check_weights(job: TrainingJob, net: Net) -> None:
    report = net.load_report
    models = " and ".join(model.name for model in job.models)
    if job.resume and report.fresh:
        raise SparkdlError(
            f"{models} has no weights for {format_names(report.fresh)}, so {job.resume.name} is "
            "not a snapshot of this net. To fine-tune, use -weights without -snapshot."
        )
    if job.models and report.fresh and not report.loaded:
        raise SparkdlError(
            f"no layer of {models} ({format_names(report.skipped)}) has the name of one in "
            f"{net.definition.title} ({format_names(report.fresh)}). Weights are matched by layer "
            "name: rename the layers, or train without these weights."
        )
