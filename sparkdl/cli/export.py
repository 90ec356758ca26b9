"""`sparkdl export`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sparkdl.cli.options import ToolFlags
from sparkdl.config.settings import Setting, boolean, choice, names, positive, text
from sparkdl.errors import SettingError, SparkdlError, format_names
from sparkdl.logs import log
from sparkdl.storage.files import Storage, absolute, display, local_path
from sparkdl.storage.stages import SavedStage

if TYPE_CHECKING:
    from sparkdl.models.caffe.net.net import Net

_FORMATS = {".onnx": "onnx", ".pt2": "torch", ".safetensors": "safetensors"}


def _shape(value: object) -> tuple[int, ...]:
    return tuple(map(positive, str(value).replace("x", ",").split(",")))


class Flags(ToolFlags):
    """sparkdl export -net deploy.prototxt -model M -output net.onnx|net.pt2|net.safetensors

    Writes a trained net for other tools. Its inputs are batches that are already transformed.
    """

    required = ("model", "output")
    # fmt: off
    net = Setting[str | None]("net", text, None, "The prototxt. A saved stage needs none.", "FILE")
    model = Setting("model", text, "", "The .caffemodel, or a saved stage of sparkdl.ml.", "PATH")
    output = Setting("output", text, "", "The file to write.", "FILE")
    outputFormat = Setting[str | None](
        "outputFormat", choice(*_FORMATS.values()), None,
        "By default, what -output ends with.", "onnx|torch|safetensors")
    blobs = Setting[list[str]]("blobs", names, [], "The outputs, if not the net's own.", "A,B")
    inputShape = Setting[tuple[int, ...] | None](
        "inputShape", _shape, None, "The first input's, as in 1,3,227,227.", "SHAPE")
    overwrite = Setting("overwrite", boolean, False, "Replace an output that exists.")
    # fmt: on


def run(args: Sequence[str]) -> None:
    flags = Flags(args)
    if not (kind := flags.outputFormat or _FORMATS.get(os.path.splitext(flags.output)[1].lower())):
        raise SettingError(f"end -output in {format_names(_FORMATS)}, or give -outputFormat.")
    if (
        all(local_path(path) for path in (flags.net or ".", flags.model, flags.output))
        and not flags.master
    ):
        _export(flags, kind, Storage())
        return
    from sparkdl.spark.startup import command_session
    from sparkdl.spark.storage import HadoopStorage

    with command_session(flags.master, 1, flags.verbose) as session:
        _export(flags, kind, HadoopStorage(session))


def _export(flags: Flags, kind: str, storage: Storage) -> None:
    from sparkdl.models.caffe.formats.models import Blobs, Weights
    from sparkdl.models.caffe.formats.weight_files import serialize_safetensors
    from sparkdl.models.caffe.inputs.read_paths import add_model, add_net
    from sparkdl.models.caffe.net.exporting import Exported, onnx_bytes, program_bytes
    from sparkdl.models.caffe.training.snapshots import to_array
    from sparkdl.storage.protection import ReadPaths, prepare_output_file

    net, outputs = _load(flags, storage)
    read = ReadPaths()
    add_model(read, flags.model)
    add_net(read, net.definition, storage)
    if storage.is_folder(flags.model):
        read.add(*SavedStage.open(storage, absolute(flags.model)).paths())
    prepare_output_file(storage, flags.output, read, "-output", flags.overwrite)
    blobs = flags.blobs or outputs
    # By name, since a submodule's blob comes from a stand-in for its layer.
    reached = {step.node.name for step in net.route(tuple(map(net.graph.find, blobs))).steps}
    used = [node for node in net.graph.nodes[: len(net.layers)] if node.name in reached]
    if fresh := [node.name for node in used if node.name in net.load_report.fresh]:
        raise SparkdlError(
            f"{flags.model} has no weights for {format_names(fresh)}. Give the net's own model."
        )
    if kind == "safetensors":
        layers: dict[str, Blobs] = {
            node.name: {key: to_array(tensor) for key, tensor in node.layer.keyed_blobs().items()}
            for node in used
        }
        data = serialize_safetensors(Weights(flags.model, layers))
    else:
        module = Exported(net, blobs)
        data = onnx_bytes(module) if kind == "onnx" else program_bytes(module)
    storage.publish(flags.output, data)
    log.info("Wrote %s, for %s.", display(flags.output), format_names(blobs))


def _load(flags: Flags, storage: Storage) -> tuple["Net", list[str]]:
    """The net, and its outputs. Those of a training net are the scores that its losses read."""
    from sparkdl.models.caffe.formats import caffe_pb2 as pb
    from sparkdl.models.caffe.formats.definitions import parse_net
    from sparkdl.models.caffe.formats.models import read_model
    from sparkdl.models.caffe.formats.solver_files import StatedNet
    from sparkdl.models.caffe.formats.stages import read_trained
    from sparkdl.models.caffe.net.net import Blueprint, Net, prepare

    outputs = []
    if storage.is_folder(flags.model):
        if storage.is_folder(stages := f"{flags.model}/stages"):
            raise SparkdlError(
                f"{flags.model} is a whole pipeline. Name one of the folders in {stages}: "
                f"{format_names(sorted(storage.names(stages)))}."
            )
        if flags.net or not (entry := SavedStage.open(storage, absolute(flags.model)).entry):
            raise SparkdlError("a saved stage must be a fitted one, and takes no -net.")
        trained = read_trained(storage, absolute(flags.model), entry)
        definition, model, outputs = trained.net, trained.weights, [trained.output]
        if (data := definition.proto.layer[0]).type == "CoSData":  # It leaves its batch open.
            data.cos_data_param.batch_size = 1
    elif flags.net:
        path = storage.find(flags.net, "net")
        definition, model = parse_net(storage.read(path), path), read_model(storage, flags.model)
    else:
        storage.find(flags.model, "model")
        raise SettingError("-net is missing. Name the model's prototxt.")
    stated = prepare(StatedNet(definition, definition.state(pb.TEST)), storage)
    first = next(
        (top for each in stated.definition.layers(stated.state) for top in each.proto.top), ""
    )
    net = Net(Blueprint(stated, {first: flags.inputShape} if flags.inputShape else {}, [model]))
    graph = net.graph
    for name in graph.outputs if not outputs else ():
        node = graph.producers[graph.find(name)]
        if node.layer.is_loss or node.layer.proto.type == "Accuracy":
            outputs.append(graph.names[node.bottoms[0]])
        elif name not in graph.inputs:
            outputs.append(name)
    return net, list(dict.fromkeys(outputs))
