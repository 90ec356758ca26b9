"""Turns a Config into a job: reads every file, and refuses what cannot work."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace

from sparkdl.config import Config, given_settings
from sparkdl.config.storage import storage_of_config
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.strategies.sync import Sync, plan_sync
from sparkdl.engine.xla_settings import check_xla_settings
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import SolverDefinition
from sparkdl.models.caffe.formats.models import Weights, parse_model, read_model
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.states import parse_state
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.inputs.read_paths import add_model
from sparkdl.models.caffe.job_inputs import Inputs, saved_classes
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs, OutputPaths, Resume, TrainingJob
from sparkdl.models.caffe.protection import (
    check_layer_outputs,
    check_training_outputs,
    named_weights,
    paths_read,
)
from sparkdl.models.caffe.training.solver_checks import check_solver
from sparkdl.models.caffe.training.store import SnapshotStore, check_model
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, base_name, display, sibling


def validates(conf: Config) -> bool:
    """Whether the solver asks for tests during training."""
    solver = conf.solverParameter
    return solver.test_interval > 0 and any(solver.test_iter)


def plan_training(inputs: Inputs, validation: Inputs | None) -> TrainingJob:
    """Plans a training run. The test nets of `validation`, if it is given, validate the run."""
    conf = inputs.conf
    if "cacheSize" in given_settings(conf) and not conf.stream:
        raise SettingError("-cacheSize limits the cache of -stream. Add that, or remove it.")
    definition = files_of(conf).solver()
    solver = pb.SolverParameter()
    solver.CopyFrom(definition.proto)
    check_solver(solver, display(definition.path))
    outputs = replace(
        _outputs(conf, definition),
        keep=conf.keepSnapshots,
        recovery_interval_s=conf.recoveryInterval,
    )
    check_xla_settings(conf)
    resume, models = _starting_point(conf, definition, outputs)
    outputs = replace(outputs, starting_weights=_starting_weights(conf, resume, models))

    train_net = files_of(conf).train_net()
    classes = saved_classes(conf, models[0].name) if resume else ()
    train = inputs.open(train_net, training_data=True, classes=classes)
    if conf.stream and not train.inputs:
        raise SettingError(f"{train_net.definition.title} has no data layer. Remove -stream.")
    tests = []
    if validation:
        beside_training = validation.conf is conf
        for net in _validation_nets(validation.conf, len(solver.test_iter)):
            test = validation.open(
                net, training_data=False, classes=train.classes, beside_training=beside_training
            )
            tests.append(test)

    job = TrainingJob(
        solver=solver,
        solver_name=display(definition.path),
        train=train,
        tests=tuple(tests),
        models=models,
        resume=resume,
        seed=_seed(solver, resume),
        shuffle=conf.shuffle,
        sync=_plan_sync(conf, train, solver),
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
    """Plans a run of the test net, over the test data or over the training data.

    `blobs` are the features to compute. None asks for a test, which gives the net's outputs.
    """
    conf = inputs.conf
    storage = storage_of_config(conf)
    net = files_of(conf).test_net()
    if training_data:
        net = _with_data_of(files_of(conf).train_net(), net)
    path = conf.modelPath or conf.snapshotModelFile
    classes = saved_classes(conf, path) if with_model else ()
    net_with_inputs = inputs.open(net, training_data, classes)
    batches = next(iter(conf.solverParameter.test_iter), 0)
    if net_with_inputs.inputs:
        _check_equal_sizes(net_with_inputs.inputs)
    else:
        _check_makes_own_data(net, batches)
    net_inputs = tuple(
        replace(each, spec=each.spec.for_inference()) for each in net_with_inputs.inputs
    )
    if with_model and not path:
        raise SettingError("no model is given. Name it with -model (modelPath) or -weights.")
    if blobs is None:
        read = paths_read(conf)
        add_model(read, path)
        check_layer_outputs(storage, [net_with_inputs], read)
    return InferenceJob(
        net_with_inputs=replace(net_with_inputs, inputs=net_inputs),
        models=_read_models(storage, [path]) if with_model and path else (),
        blobs=None if blobs is None else tuple(blobs),
        batches=batches,
        devices=_device_request(conf),
    )


def feature_blobs(conf: Config) -> list[str]:
    """Returns the blobs that the Config names as features, each once."""
    if not conf.features:
        raise SettingError("no features are named. List their blobs, as in -features ip1,ip2.")
    return list(dict.fromkeys(map(str, conf.features)))


def _starting_weights(
    conf: Config, resume: Resume | None, models: Sequence[Weights]
) -> tuple[str, ...]:
    """The files that the run first started from, which no snapshot may replace or prune."""
    if resume is None:
        return tuple(absolute(model.name) for model in models)
    # The model of the state is one of this run's own snapshots, even if -weights names it.
    (model,) = models
    resumed = absolute(model.name)
    storage = storage_of_config(conf)
    return tuple(path for path in named_weights(conf) if not storage.contains(path, resumed))


def _validation_nets(conf: Config, count: int) -> list[StatedNet]:
    """The test nets of the validation source, for a training solver with `count` test_iter."""
    files = files_of(conf)
    nets = files.test_nets() if count > 1 else [files.test_net()]
    if len(nets) != count:
        raise SparkdlError("the validation source's solver must have as many test_iter.")
    return nets


def _seed(solver: pb.SolverParameter, resume: Resume | None) -> int:
    if resume and resume.state.resume:
        return resume.state.resume.seed
    return solver.random_seed if solver.random_seed >= 0 else secrets.randbits(63)


def _check_equal_sizes(net_inputs: Sequence[NetInput]) -> None:
    first = net_inputs[0]
    for other in net_inputs[1:]:
        has_same_count = len(other.dataset) == len(first.dataset)
        if not has_same_count or other.spec.batch_size != first.spec.batch_size:
            raise SparkdlError(
                f"{other.spec.place}: test and features pair the records of all data layers, so "
                "each needs the same batch_size and the same number of records."
            )


def _check_makes_own_data(net: StatedNet, batches: int) -> None:
    """A net with no data layer needs a layer that makes data, and a number of batches to take."""
    makes_data = any(
        layer.proto.type in ("DummyData", "Python") and not layer.proto.bottom
        for layer in net.definition.layers(net.state)
    )
    if not makes_data:
        raise SparkdlError(
            f"{net.definition.title} has no data layer for the TEST phase. Add a Data or a "
            "MemoryData layer."
        )
    if not batches:
        raise SparkdlError(
            f"{net.definition.title} makes its own data, so the solver must say how many batches "
            "to take. Set test_iter."
        )


def _with_data_of(source: StatedNet, net: StatedNet) -> StatedNet:
    """Returns a copy of `net`, with the data layers of `source` in place of its own."""
    merged = net.frozen()
    layers = merged.definition.proto.layer
    for placed in reversed(merged.data_layers()):
        del layers[placed.index]
    for placed in reversed(source.data_layers()):
        layers.insert(0, placed.proto)
        del layers[0].include[:]
        del layers[0].exclude[:]
    return merged


def _plan_sync(conf: Config, train: NetWithInputs, solver: pb.SolverParameter) -> Sync:
    iterations_per_epoch = None
    if train.inputs:
        first = train.inputs[0]
        global_batch = first.spec.batch_size * solver.iter_size * conf.clusterSize * conf.devices
        iterations_per_epoch = math.ceil(len(first.dataset) / global_batch)
    sync = plan_sync(conf, iterations_per_epoch)
    if solver.snapshot_diff and (sync.update_type != "BSP" or sync.steps_locally):
        raise SettingError(
            f"snapshot_diff saves the one update that all trainers have made, and under {sync} "
            "there is none. Remove it from the solver."
        )
    return sync


def _device_request(conf: Config) -> DeviceRequest:
    solver = conf.solverParameter
    return DeviceRequest(
        accelerator=conf.accelerator,
        gpu_mode=solver.solver_mode == solver.GPU,
        first_gpu=solver.device_id,
        precision=conf.precision,
        avoids_busy_gpus=not solver.HasField("device_id"),
    )


def _outputs(conf: Config, solver: SolverDefinition) -> OutputPaths:
    """Snapshots go beside -model if that is given, and else where the solver's prefix says."""
    prefix = solver.proto.snapshot_prefix
    if not prefix or prefix.endswith("/"):
        # As in Caffe, they then take the name of the solver's file.
        prefix += base_name(solver.path).rsplit(".", 1)[0]
    if not conf.modelPath:
        return OutputPaths(absolute(prefix), None)
    storage_of_config(conf).check_file_path(conf.modelPath)
    prefix_name = prefix.rpartition("/")[2]
    return OutputPaths(sibling(conf.modelPath, prefix_name), absolute(conf.modelPath))


def _starting_point(
    conf: Config, solver: SolverDefinition, outputs: OutputPaths
) -> tuple[Resume | None, tuple[Weights, ...]]:
    """Returns the solver state to resume from, if there is one, and the models to load."""
    storage = storage_of_config(conf)
    weights = conf.snapshotModelFile
    if conf.snapshotStateFile == "latest":
        latest = SnapshotStore(outputs, storage).latest()
        if latest:
            resume, model = latest
            return resume, (model,)
        log.info(
            "There is no snapshot of %s yet, so training starts afresh.",
            display(outputs.snapshot_prefix),
        )
    if conf.snapshotStateFile in (None, "latest"):
        if weights:
            return None, _read_models(storage, [weights])
        return None, _read_models(storage, solver.proto.weights, solver.path)
    path = storage.find(str(conf.snapshotStateFile), "solver state")
    state = parse_state(storage.read(path), display(path))
    resume = Resume(display(path), state)
    model_path = storage.find(_model_of(resume, path, weights, storage), "model")
    data = storage.read(model_path)
    if base_name(model_path) == base_name(state.model_path):
        check_model(resume, data, model_path)
    elif not state.fits(data):
        log.warning("%s is not the model that %s was saved with.", weights, resume.name)
    return resume, (parse_model(data, display(model_path)),)


def _model_of(resume: Resume, path: str, weights: str | None, storage: Storage) -> str:
    """Finds the model that belongs with the solver state at `path`.

    It looks beside the state first, so that a copied folder does not use the original's model.
    """
    named = resume.state.model_path
    if weights and (not named or base_name(weights) == base_name(named)):
        return weights
    places = [sibling(path, base_name(named)), named] if named else []
    for place in places:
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
    paths = []
    for entry in entries:
        names = [entry] if storage.exists(entry) else entry.split(",")
        paths += [name.strip() for name in names]
    return tuple(read_model(storage, storage.find(path, "model", named_in)) for path in paths)
