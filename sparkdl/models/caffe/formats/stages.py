"""A net with its weights, as the stages of sparkdl.ml hold it and save it."""

from dataclasses import dataclass, field, replace
from typing import Any

from google.protobuf import text_format

from sparkdl.data.labels import Classes
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles, parse_net
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.weight_files import parse_safetensors, serialize_safetensors
from sparkdl.storage.files import Storage, display


@dataclass(frozen=True, eq=False)
class ModelBundle:
    """The net's first layer is its data layer."""

    net: NetDefinition
    weights: Weights
    #: The blob that is its result.
    output: str
    #: The name of each class, if the labels were names.
    classes: Classes = ()
    #: What else its stage needs, as JSON.
    notes: dict[str, Any] = field(default_factory=dict)

    def edited(self) -> tuple["ModelBundle", pb.NetParameter]:
        """A copy, and its proto."""
        copy = replace(self, net=self.net.frozen())
        return copy, copy.net.proto

    def files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """The files that hold it, and its part of the manifest."""
        copy, proto = self.edited()
        files = {"weights.safetensors": serialize_safetensors(self.weights)}
        for index, layer in enumerate(proto.layer):
            for block, name, ending in (
                (layer.torch_param, "pickle", "pkl"),
                (layer.transform_param, "mean_file", "mean"),
            ):
                if (given := getattr(block, name)) in copy.net.files.contents:
                    files[f"layer{index}.{ending}"] = copy.net.files.contents[given]
                    setattr(block, name, f"layer{index}.{ending}")
        entry = {
            "output": self.output,
            "classes": self.classes,
            "notes": self.notes,
            "files": list(files)[1:],
        }
        return files | {"net.prototxt": text_format.MessageToString(proto).encode()}, entry


def read_trained(storage: Storage, folder: str, entry: dict[str, Any]) -> ModelBundle:
    net = parse_net(storage.read(f"{folder}/net.prototxt"), f"{folder}/net.prototxt")
    contents = {name: storage.read(f"{folder}/{name}") for name in entry["files"]}
    path = f"{folder}/weights.safetensors"
    weights = parse_safetensors(storage.read(path), display(path))
    net = NetDefinition(net.proto, files=NetFiles(None, contents))
    return ModelBundle(net, weights, entry["output"], tuple(entry["classes"]), entry["notes"])
