"""`sparkdl export`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sparkdl.cli.options import ToolFlags
from sparkdl.cli.stages import open_fitted_stage, stage_as_net
from sparkdl.config.settings import Setting, boolean, choice, names, positive, text
from sparkdl.errors import SettingError, SparkdlError, format_names
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display, local_path
from sparkdl.storage.protection import ReadPaths, prepare_output_file
from sparkdl.storage.stages import SavedStage

if TYPE_CHECKING:
    from sparkdl.models.caffe.formats.definitions import NetDefinition
    from sparkdl.models.caffe.formats.models import Weights
    from sparkdl.models.caffe.net.net import Net

_FORMATS = {".onnx": "onnx", ".pt2": "torch", ".safetensors": "safetensors"}


def _shape(value: object) -> tuple[int, ...]:
    return tuple(map(positive, str(value).replace("x", ",").split(",")))


class Flags(ToolFlags):
    """sparkdl export -net deploy.prototxt -model M -output net.onnx|net.pt2|net.safetensors

    Writes a trained net for other tools. Its inputs are batches that are already transformed,
    or tokenized.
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
    ending = os.path.splitext(flags.output)[1].lower()
    kind = flags.outputFormat or _FORMATS.get(ending)
    if not kind:
        raise SettingError(f"end -output in {format_names(_FORMATS)}, or give -outputFormat.")
    is_local = all(local_path(path) for path in (flags.net or ".", flags.model, flags.output))
    if is_local and not flags.master:
        _export(flags, kind, Storage())
        return
    from sparkdl.spark.startup import command_session
    from sparkdl.spark.storage import HadoopStorage

    with command_session(flags.master, 1, flags.verbose) as session:
        _export(flags, kind, HadoopStorage(session))


def _export(flags: Flags, kind: str, storage: Storage) -> None:
    if storage.is_folder(flags.model):
        _export_stage(flags, kind, storage)
    else:
        _export_prototxt(flags, kind, storage)


def _export_stage(flags: Flags, kind: str, storage: Storage) -> None:
    from sparkdl.models.text.saving import TEXT_STAGES

    saved = open_fitted_stage(storage, flags.model, flags.net)
    if saved.class_name in TEXT_STAGES:
        _export_text_stage(flags, kind, storage, saved)
        return
    net = stage_as_net(saved)
    data_layer = net.net.proto.layer[0]
    if data_layer.type == "CoSData":
        # A saved layer of this type has no batch size.
        data_layer.cos_data_param.batch_size = 1
    _export_net(flags, kind, storage, net.net, net.weights, [net.output], ReadPaths(saved.paths()))


def _export_text_stage(flags: Flags, kind: str, storage: Storage, saved: SavedStage) -> None:
    from sparkdl.models.text.exporting import export_text_model, output_name
    from sparkdl.models.text.saving import TextModel

    if flags.blobs or flags.inputShape:
        raise SettingError(
            "a text model has one output, and takes any shape. Remove -blobs and -inputShape."
        )
    prepare_output_file(storage, flags.output, ReadPaths(saved.paths()), "-output", flags.overwrite)
    pretrained = TextModel.load(saved).pretrained
    storage.publish(flags.output, export_text_model(pretrained, kind))
    log.info("Wrote %s, for %s.", display(flags.output), output_name(pretrained))


def _export_prototxt(flags: Flags, kind: str, storage: Storage) -> None:
    from sparkdl.models.caffe.formats.definitions import parse_net
    from sparkdl.models.caffe.formats.models import read_model

    if not flags.net:
        # A path that does not exist may have been meant as a stage, which needs no -net.
        storage.find(flags.model, "model")
        raise SettingError("-net is missing. Name the model's prototxt.")
    path = storage.find(flags.net, "net")
    definition = parse_net(storage.read(path), path)
    _export_net(flags, kind, storage, definition, read_model(storage, flags.model), [], ReadPaths())


def _export_net(
    flags: Flags,
    kind: str,
    storage: Storage,
    definition: "NetDefinition",
    weights: "Weights",
    outputs: Sequence[str],
    read: ReadPaths,
) -> None:
    """`outputs` are the default blobs, if they are known. `read` is what must not be replaced."""
    from sparkdl.models.caffe.formats import caffe_pb2 as pb
    from sparkdl.models.caffe.formats.solver_files import StatedNet
    from sparkdl.models.caffe.inputs.read_paths import add_model, add_net
    from sparkdl.models.caffe.net.net import Blueprint, Net, prepare

    stated = prepare(StatedNet(definition, definition.state(pb.TEST)), storage)
    tops = [top for layer in stated.definition.layers(stated.state) for top in layer.proto.top]
    shapes = {tops[0]: flags.inputShape} if flags.inputShape and tops else {}
    net = Net(Blueprint(stated, shapes, [weights]))
    add_model(read, flags.model)
    add_net(read, net.definition, storage)
    prepare_output_file(storage, flags.output, read, "-output", flags.overwrite)
    blobs = flags.blobs or list(outputs) or _own_outputs(net)
    storage.publish(flags.output, _serialize(net, blobs, kind, flags.model))
    log.info("Wrote %s, for %s.", display(flags.output), format_names(blobs))


def _own_outputs(net: "Net") -> list[str]:
    """The outputs of a training net are the scores that its losses read."""
    graph = net.graph
    outputs = []
    for name in graph.outputs:
        node = graph.producers[graph.find(name)]
        if node.layer.is_loss or node.layer.proto.type == "Accuracy":
            outputs.append(graph.names[node.bottoms[0]])
        elif name not in graph.inputs:
            outputs.append(name)
    return list(dict.fromkeys(outputs))


def _serialize(net: "Net", blobs: Sequence[str], kind: str, source: str) -> bytes:
    from sparkdl.models.caffe.formats.models import Blobs, Weights
    from sparkdl.models.caffe.formats.weight_files import serialize_safetensors
    from sparkdl.models.caffe.net.exporting import Exported, onnx_bytes, program_bytes

    route = net.route(tuple(map(net.graph.find, blobs)))
    # Nodes are matched by name, since a submodule's blob comes from a stand-in for its layer.
    reached = {step.node.name for step in route.steps}
    used = [node for node in net.graph.nodes[: len(net.layers)] if node.name in reached]
    if fresh := [node.name for node in used if node.name in net.load_report.fresh]:
        raise SparkdlError(
            f"{source} has no weights for {format_names(fresh)}. Give the net's own model."
        )
    if kind == "onnx":
        return onnx_bytes(Exported(net, blobs))
    if kind == "torch":
        return program_bytes(Exported(net, blobs))
    layers: dict[str, Blobs] = {
        node.name: {key: blob.detach().numpy() for key, blob in node.layer.keyed_blobs().items()}
        for node in used
    }
    return serialize_safetensors(Weights(source, layers))
