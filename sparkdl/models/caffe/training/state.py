"""Builds the parts of a training run from its job. The driver does so too, as a rehearsal."""

import math
from dataclasses import dataclass

import torch

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_names, located
from sparkdl.logs import warn_once
from sparkdl.models.caffe.feeding import build_net, check_fed
from sparkdl.models.caffe.jobs import TrainingJob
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
    cpu = torch.device("cpu")
    with own_torch_generator():
        Accelerator.of(cpu).seed(job.seed, 0)
        net = build_net(job.train, job.models)
        tests = [build_net(fed, job.models, donor=net) for fed in job.tests]
    _check_weights(job, net)
    if not net.graph.loss_weights:
        _run_without_loss(job, net)
    route = net.route(tuple(net.graph.loss_weights), with_effects=True)
    check_fed(net, route, job.train)
    for each in (net, *tests):
        each.to(device)
    updater = Updater(
        job.solver, net.tensors.learnables, device, sum(map(torch.numel, net.statistics()))
    )
    state = job.resume.state if job.resume else None
    if job.resume:
        with located(job.resume.name):
            updater.restore(job.resume.state.history)
    wishes = (
        job.shuffle,
        *(feed.spec.shuffle for feed in job.train.feeds),
        not route.carries_state,
    )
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
        batch_size=job.train.feeds[0].spec.batch_size
        if job.train.feeds
        else math.prod(net.shapes[0][:1]),
        shuffle=next(each for each in wishes if each is not None),
    )


def describe(job: TrainingJob, parts: TrainingState) -> Plan:
    """The plan on one CPU trainer. Whoever places the trainers replaces those two fields."""
    return Plan(
        net_name=parts.net.definition.proto.name or parts.net.definition.title,
        devices=["cpu"],
        threads=torch.get_num_threads(),
        batch_size=parts.batch_size,
        iter_size=job.solver.iter_size,
        records=len(job.train.feeds[0].dataset) if job.train.feeds else 0,
        first_iteration=parts.first_iteration,
        max_iteration=job.solver.max_iter,
        sync=str(job.sync),
    )


def starting_notes(job: TrainingJob, parts: TrainingState) -> list[str]:
    """Where the weights came from."""
    models = " and ".join(model.name for model in job.models)
    if job.resume:
        return [f"Resuming from {job.resume.name} and {models}."]
    return (
        [f"Starting from the weights in {models}\n{parts.net.load_report}"]
        if models and job.reports_weights
        else []
    )


def _run_without_loss(job: TrainingJob, net: Net) -> None:
    """Caffe runs such a net, to gather BatchNorm's statistics or to write blobs to a file."""
    graph = net.graph
    title = net.definition.title
    is_fed = all(name in job.train.input_shapes() for name in graph.inputs)
    has_work = any(node.layer.blob_count or node.layer.has_effects for node in graph.nodes)
    if not (is_fed and has_work):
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
    report, models = net.load_report, " and ".join(model.name for model in job.models)
    if job.resume and report.fresh:
        raise SparkdlError(
            f"{models} has no weights for {format_names(report.fresh)}, so {job.resume.name} is "
            "not a snapshot of this net. To fine-tune, use -weights without -snapshot."
        )
    if job.models and job.reports_weights and report.fresh and not report.loaded:
        raise SparkdlError(
            f"no layer of {models} ({format_names(report.skipped)}) has the name of one in "
            f"{net.definition.title} ({format_names(report.fresh)}). Weights are matched by layer "
            "name: rename the layers, or train without these weights."
        )
