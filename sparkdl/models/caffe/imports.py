"""The packages that the executors import for a Caffe job."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkdl import user_code
from sparkdl.data.sources.custom import CustomDataset
from sparkdl.engine.imports import Use, packages_of
from sparkdl.gang.packages import Packages
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.jobs import InferenceJob, TrainingJob
from sparkdl.models.caffe.shipping import Payload, code_names, datasets


def packages_of_payload(payload: Payload) -> Packages:
    uses: list[Use] = ["sparkdl.models.caffe.shipping"]
    if isinstance(payload, TrainingJob):
        uses += _uses_of_training(payload)
        payload = _without_idle_tests(payload)
    elif isinstance(payload, InferenceJob):
        uses.append("sparkdl.models.caffe.inference")
        uses += uses_of_layers(payload.net_with_inputs.net)
    for dataset in datasets(payload):
        if isinstance(dataset, CustomDataset):
            uses += _uses_of_name(dataset.name, dataset.folder)
    return packages_of(payload, "the job", uses)


def uses_of_layers(net: StatedNet) -> Iterator[Use]:
    """What building the net's custom layers imports and calls. The driver has built them."""
    layers = [each.proto for each in net.definition.layers(net.state)]
    for name in code_names(layers):
        yield from _uses_of_name(name, net.definition.files.folder)
    for layer in layers:
        if factory := user_code.REGISTERED.get(layer.type):
            unwrapped = getattr(factory, "func", factory)
            yield str(getattr(unwrapped, "__module__", ""))
            yield from _calls_of(unwrapped)


def _uses_of_training(job: TrainingJob) -> Iterator[Use]:
    yield "sparkdl.models.caffe.training.program"
    for each in (job.train, *job.tests):
        yield from uses_of_layers(each.net)
    solver = job.solver
    takes_snapshots = solver.snapshot_after_train or 0 < solver.snapshot <= solver.max_iter
    if takes_snapshots and solver.snapshot_format == solver.HDF5:
        yield "h5py"
    if (job.outputs.model_path or "").endswith(".h5"):
        yield "h5py"


def _without_idle_tests(job: TrainingJob) -> TrainingJob:
    """A test net that never runs reads none of its records."""
    solver = job.solver
    is_due = solver.test_initialization or solver.test_interval <= solver.max_iter
    counts = solver.test_iter if solver.test_interval and is_due else ()
    running = [test for test, count in zip(job.tests, counts, strict=False) if count]
    return replace(job, tests=tuple(running))


def _uses_of_name(name: str, folder: str | None) -> Iterator[Use]:
    yield name.replace(":", ".").rpartition(".")[0]
    yield from _calls_of(user_code.find(name, folder))


def _calls_of(factory: Any) -> Iterator[Use]:
    yield factory
    if isinstance(factory, type):
        # Only a Python layer has its `setup` called, and it is known by its `reshape`.
        names = ("__init__", "setup") if hasattr(factory, "reshape") else ("__init__",)
        yield from (getattr(factory, name) for name in names if hasattr(factory, name))
