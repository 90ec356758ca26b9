"""A net with its weights, as a saved stage of sparkdl.ml holds it."""

from dataclasses import dataclass, field
from typing import Any

from google.protobuf import text_format

from sparkdl.data.labels import Classes
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles, parse_net
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.weight_files import parse_safetensors, serialize_safetensors
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display
from sparkdl.storage.stages import WEIGHTS

_NET = "net.prototxt"


@dataclass(frozen=True, eq=False)
class ModelBundle:
    """A net whose first layer is its data layer, with its weights."""

    net: NetDefinition
    weights: Weights
    #: The blob that is its result.
    output: str
    #: The name of each class, if the labels were names.
    classes: Classes = ()
    #: What else a stage of version 1 has saved, as JSON values.
    notes: dict[str, Any] = field(default_factory=dict)

    def files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Returns the files that hold it, and its part of the manifest."""
        net = self.net.frozen()
        layer_files = {}
        for index, layer in enumerate(net.proto.layer):
            for block, field_name, ending in (
                (layer.torch_param, "pickle", "pkl"),
                (layer.transform_param, "mean_file", "mean"),
            ):
                old_name = getattr(block, field_name)
                if old_name in net.files.contents:
                    new_name = f"layer{index}.{ending}"
                    layer_files[new_name] = net.files.contents[old_name]
                    setattr(block, field_name, new_name)
        files = {
            _NET: text_format.MessageToString(net.proto).encode(),
            WEIGHTS: serialize_safetensors(self.weights),
            **layer_files,
        }
        entry = {
            "output": self.output,
            "classes": self.classes,
            "notes": self.notes,
            "files": list(layer_files),
        }
        return files, entry


def read_bundle(storage: Storage, folder: str, entry: dict[str, Any]) -> ModelBundle:
    """`entry` is the part of the manifest that `ModelBundle.files` gave."""
    net_path = f"{folder}/{_NET}"
    weights_path = f"{folder}/{WEIGHTS}"
    proto = parse_net(storage.read(net_path), net_path).proto
    contents = {name: storage.read(f"{folder}/{name}") for name in entry["files"]}
    return ModelBundle(
        net=NetDefinition(proto, files=NetFiles(None, contents)),
        weights=parse_safetensors(storage.read(weights_path), display(weights_path)),
        output=entry["output"],
        classes=tuple(entry["classes"]),
        notes=entry["notes"],
    )
