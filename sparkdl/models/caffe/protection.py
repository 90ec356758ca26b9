"""Lists the files that a job with a solver reads, and refuses outputs that would replace them."""

from collections.abc import Iterable
from contextlib import suppress

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.data.labels import classes_beside
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.inputs.read_paths import add_model, add_net
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display
from sparkdl.storage.protection import ReadPaths, refuse_to_replace


def paths_read(conf: Config, with_nets: bool = True) -> ReadPaths:
    """Lists the solver, its nets, their sources and the settings' other files, but no model."""
    read = ReadPaths()
    files = files_of(conf)
    read.add(files.solver().path, conf.imageRoot, conf.labelFile, conf.classes)
    if with_nets:
        nets = [files.train_net(), files.test_net()]
        # Only a job that validates needs the solver's list of test nets to be right.
        with suppress(SparkdlError):
            nets += files.test_nets()
        # Several nets often share one definition, which is searched once.
        definitions = {id(net.definition): net.definition for net in nets}
        for definition in definitions.values():
            add_net(read, definition, storage_of_config(conf))
    return read


def named_weights(conf: Config) -> list[str]:
    """Lists every path at which the weights that -weights or the solver name may be found."""
    solver = files_of(conf).solver()
    storage = storage_of_config(conf)
    places: list[str] = []
    for entry in (conf.snapshotModelFile, *solver.proto.weights):
        if not entry:
            continue
        # An entry is one file, or several with commas between.
        names = {entry, *map(str.strip, entry.split(","))}
        for name in filter(None, names):
            places.extend(storage.places(name, solver.path))
    return places


def add_starting_point(read: ReadPaths, conf: Config) -> None:
    """Adds to `read` the weights and the solver state that the settings or the solver name."""
    for place in named_weights(conf):
        add_model(read, place)
    if conf.snapshotStateFile != "latest":
        read.add(conf.snapshotStateFile)


def check_training_outputs(conf: Config, job: TrainingJob, validating: Config) -> None:
    """Refuses a model, a report or a layer's file that would replace what the job reads.

    `validating` is the Config of the validation source, which may differ from `conf`.
    """
    storage = storage_of_config(conf)
    outputs = job.outputs
    read = paths_read(conf)
    if validating is not conf:
        read.extend(paths_read(validating))
    read.add(*(model.name for model in job.models))
    if job.resume:
        read.add(job.resume.name)
    if outputs.model_path:
        refuse_to_replace(storage, outputs.model_path, read, "-model")
        # In Caffe's own command, -model names the net.
        if outputs.model_path.endswith(".prototxt") and storage.exists(outputs.model_path):
            raise SparkdlError(
                f"the trained weights would replace {display(outputs.model_path)}. Give -model "
                "a file such as net.caffemodel."
            )
        # Training writes the names of -classes beside the model, so the two may be one file.
        names_path = classes_beside(outputs.model_path)
        if not (conf.classes and storage.contains(names_path, conf.classes)):
            refuse_to_replace(storage, names_path, read, "-model")
    add_model(read, outputs.model_path)
    if conf.reportPath:
        refuse_to_replace(storage, conf.reportPath, read, "-report")
    check_layer_outputs(storage, (job.train, *job.tests), read)


def check_layer_outputs(storage: Storage, nets: Iterable[NetWithInputs], read: ReadPaths) -> None:
    """Refuses an HDF5Output layer whose file would replace one in `read`."""
    for net_with_inputs in nets:
        net = net_with_inputs.net
        for layer in net.definition.layers(net.state):
            path = layer.proto.hdf5_output_param.file_name
            if path:
                refuse_to_replace(storage, path, read, f'the file_name of "{layer.proto.name}"')
