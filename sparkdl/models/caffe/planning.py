"""Turns a Config into a job: reads every file, and refuses what cannot work."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.strategies.plans import plan_sync
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import SolverDefinition
from sparkdl.models.caffe.formats.models import Weights, read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.states import parse_state
from sparkdl.models.caffe.inputs.read_paths import add_model
from sparkdl.models.caffe.job_inputs import Inputs, saved_classes
from sparkdl.models.caffe.jobs import InferenceJob, OutputPaths, Resume, TrainingJob
from sparkdl.models.caffe.protection import (
    check_layer_outputs,
    check_training_outputs,
    named_weights,
    paths_read,
)
from sparkdl.models.caffe.training.solver_checks import check_solver
from sparkdl.models.caffe.training.store import SnapshotStore
from sparkdl.storage.files import Storage, absolute, base_name, display, sibling


def validates(conf: Config) -> bool:
    solver = conf.solverParameter
    return solver.test_interval > 0 and any(solver.test_iter)


def plan_training(inputs: Inputs, validation: Inputs | None) -> TrainingJob:
    """The test nets of `validation` validate the run."""
    conf, definition = inputs.conf, files_of(inputs.conf).solver()
    solver = pb.SolverParameter()
    solver.CopyFrom(definition.proto)
    check_solver(solver, display(definition.path))
    outputs = replace(
        _outputs(conf, definition),
        keep=conf.keepSnapshots,
        recovery_interval_s=conf.recoveryInterval,
    )
    resume, models = _starting_point(conf, definition, outputs)
    starting_weights = [absolute(each.name) for each in models]
    if resume:
        # The model of the state is one of this run's own snapshots, even if -weights names it.
        (resumed,) = starting_weights
        starting_weights = [
            path
            for path in named_weights(conf)
            if not storage_of_config(conf).contains(path, resumed)
        ]
    outputs = replace(outputs, starting_weights=tuple(starting_weights))
    train = inputs.feed(
        files_of(conf).train_net(), True, saved_classes(conf, models[0].name if resume else None)
    )
    tests = []
    if validation:
        files = files_of(validation.conf)
        nets = files.test_nets() if len(solver.test_iter) > 1 else [files.test_net()]
        if len(nets) != len(solver.test_iter):
            raise SparkdlError("the validation source's solver must have as many test_iter.")
        tests = [
            validation.feed(net, False, train.classes, validation.conf is conf) for net in nets
        ]
    if resume and resume.state.resume:
        seed = resume.state.resume.seed
    else:
        seed = solver.random_seed if solver.random_seed >= 0 else secrets.randbits(63)
    job = TrainingJob(
        solver=solver,
        solver_name=display(definition.path),
        train=train,
        tests=tuple(tests),
        models=models,
        resume=resume,
        seed=seed,
        shuffle=conf.shuffle,
        sync=plan_sync(conf, train, solver),
        compiles=conf.compile,
        cuda_graph=conf.cudaGraph,
        devices=_device_request(conf),
        outputs=replace(outputs, classes=train.classes),
    )
    check_training_outputs(conf, job, validation.conf if validation else conf)
    return job


def plan_inference(
    inputs: Inputs, training_data: bool, blobs: Sequence[str] | None, with_model: bool = True
) -> InferenceJob:
    """The test net over the test data, or over the training data."""
    conf, net = inputs.conf, files_of(inputs.conf).test_net()
    path = conf.modelPath or conf.snapshotModelFile
    net = _with_data_of(files_of(conf).train_net(), net) if training_data else net
    fed = inputs.feed(net, training_data, saved_classes(conf, path if with_model else None))
    batches = next(iter(conf.solverParameter.test_iter), 0)
    own_data = any(
        each.proto.type in ("DummyData", "Python") and not each.proto.bottom
        for each in net.definition.layers(net.state)
    )
    if not (fed.feeds or own_data):
        raise SparkdlError(
            f"{net.definition.title} has no data layer for the TEST phase. Add a Data or a "
            "MemoryData layer."
        )
    if not (fed.feeds or batches):
        raise SparkdlError(
            f"{net.definition.title} makes its own data, so the solver must say how many batches "
            "to take. Set test_iter."
        )
    for feed in fed.feeds:
        first = fed.feeds[0]
        if (len(feed.dataset), feed.spec.batch_size) != (len(first.dataset), first.spec.batch_size):
            raise SparkdlError(
                f"{feed.spec.place}: test and features pair the records of all data layers, so "
                "each needs the same batch_size and the same number of records."
            )
    feeds = tuple(replace(feed, spec=feed.spec.for_inference()) for feed in fed.feeds)
    if with_model and not path:
        raise SettingError("no model is given. Name it with -model (modelPath) or -weights.")
    if blobs is None:
        read = paths_read(conf)
        add_model(read, path)
        check_layer_outputs(storage_of_config(conf), [fed], read)
    return InferenceJob(
        fed=replace(fed, feeds=feeds),
        models=_read_models(storage_of_config(conf), [path]) if with_model and path else (),
        blobs=None if blobs is None else tuple(blobs),
        batches=batches,
        devices=_device_request(conf),
    )


def feature_blobs(conf: Config) -> list[str]:
    if not conf.features:
        raise SettingError("no features are named. List their blobs, as in -features ip1,ip2.")
    return list(dict.fromkeys(map(str, conf.features)))


def _with_data_of(source: StatedNet, net: StatedNet) -> StatedNet:
    """`net`, with the data layers of `source` in place of its own."""
    merged = net.frozen()
    layers = merged.definition.proto.layer
    for placed in reversed(merged.data_layers()):
        del layers[placed.index]
    for placed in reversed(source.data_layers()):
        layers.insert(0, placed.proto)
        del layers[0].include[:], layers[0].exclude[:]
    return merged


def _device_request(conf: Config) -> DeviceRequest:
    solver = conf.solverParameter
    return DeviceRequest(
        conf.accelerator, solver.solver_mode == solver.GPU, solver.device_id, conf.precision
    )


def _outputs(conf: Config, solver: SolverDefinition) -> OutputPaths:
    prefix, default = solver.proto.snapshot_prefix, base_name(solver.path).rsplit(".", 1)[0]
    if not prefix or prefix.endswith("/"):
        prefix += default
    if not conf.modelPath:
        return OutputPaths(absolute(prefix), None)
    storage_of_config(conf).check_file_path(conf.modelPath)
    return OutputPaths(sibling(conf.modelPath, prefix.rpartition("/")[2]), absolute(conf.modelPath))


def _starting_point(
    conf: Config, solver: SolverDefinition, outputs: OutputPaths
) -> tuple[Resume | None, tuple[Weights, ...]]:
    storage, weights = storage_of_config(conf), conf.snapshotModelFile
    if conf.snapshotStateFile == "latest":
        if found := SnapshotStore(outputs, storage).latest():
            return found[0], found[1:]
        log.info(
            "There is no snapshot of %s yet, so training starts afresh.",
            display(outputs.snapshot_prefix),
        )
    if conf.snapshotStateFile in (None, "latest"):
        if weights:
            return None, _read_models(storage, [weights])
        return None, _read_models(storage, solver.proto.weights, solver.path)
    path = storage.find(str(conf.snapshotStateFile), "solver state")
    resume = Resume(display(path), parse_state(storage.read(path), display(path)))
    return resume, (read_model(storage, _model_of(resume, path, weights, storage)),)


def _model_of(resume: Resume, path: str, weights: str | None, storage: Storage) -> str:
    """Beside the state first: a copied folder must not go back to the original's model."""
    named = resume.state.model_path
    if weights and (not named or base_name(weights) == base_name(named)):
        return weights
    for place in (sibling(path, base_name(named)), named) if named else ():
        if storage.can_reach(place) and storage.exists(place):
            if weights:
                log.warning("%s resumes with its own model, not with %s.", resume.name, weights)
            return place
    if not weights:
        raise SparkdlError(
            f'{resume.name} belongs with the model "{named}", which is neither there nor beside '
            "the state. Name it with -weights."
        )
    return weights


def _read_models(
    storage: Storage, entries: Sequence[str], named_in: str | None = None
) -> tuple[Weights, ...]:
    """As in Caffe, an entry may list several files, with commas between."""
    paths = [
        path.strip()
        for entry in entries
        for path in ([entry] if storage.exists(entry) else entry.split(","))
    ]
    return tuple(read_model(storage, storage.find(path, "model", named_in)) for path in paths)
