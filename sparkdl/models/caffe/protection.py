"""What a job with a solver reads, and the checks that keep its outputs away from that."""

from collections.abc import Iterable
from contextlib import suppress

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.data.labels import classes_beside
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.inputs.read_paths import add_model, add_net
from sparkdl.models.caffe.jobs import NetWithInputs, TrainingJob
from sparkdl.storage.files import Storage, display
from sparkdl.storage.protection import ReadPaths, refuse_to_replace


def paths_read(conf: Config, with_nets: bool = True) -> ReadPaths:
    """The solver, its nets, their sources, and the files that the settings name, but no model."""
    read = ReadPaths()
    files = files_of(conf)
    read.add(files.solver().path, conf.imageRoot, conf.labelFile, conf.classes)
    if with_nets:
        nets = [files.train_net(), files.test_net()]
        # Only a job that validates needs the solver's list of test nets to be right.
        with suppress(SparkdlError):
            nets += files.test_nets()
        for definition in {id(net.definition): net.definition for net in nets}.values():
            add_net(read, definition, storage_of_config(conf))
    return read


def named_weights(conf: Config) -> list[str]:
    """Each place in which the weights that -weights or the solver name may lie."""
    solver = files_of(conf).solver()
    places: list[str] = []
    for entry in filter(None, (conf.snapshotModelFile, *solver.proto.weights)):
        for name in filter(None, {entry, *map(str.strip, entry.split(","))}):
            places.extend(storage_of_config(conf).places(name, solver.path))
    return places


def add_starting_point(read: ReadPaths, conf: Config) -> None:
    """The weights and the solver state that the settings or the solver name."""
    for place in named_weights(conf):
        add_model(read, place)
    if conf.snapshotStateFile != "latest":
        read.add(conf.snapshotStateFile)


def check_training_outputs(conf: Config, job: TrainingJob, validating: Config) -> None:
    """`validating` is the Config of the validation source, which may be another."""
    storage = storage_of_config(conf)
    outputs = job.outputs
    read = paths_read(conf)
    if validating is not conf:
        read.extend(paths_read(validating))
    read.add(*(model.name for model in job.models), job.resume.name if job.resume else None)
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
    """The files that the nets' HDF5Output layers write."""
    for fed in nets:
        for layer in fed.net.definition.layers(fed.net.state):
            if path := layer.proto.hdf5_output_param.file_name:
                refuse_to_replace(storage, path, read, f'the file_name of "{layer.proto.name}"')
