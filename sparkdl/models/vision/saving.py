"""The files and the manifest's entry of a saved image stage."""

from dataclasses import dataclass
from typing import Any

from sparkdl.data.labels import Classes
from sparkdl.models.caffe.formats.stages import read_bundle
from sparkdl.models.modules.module_files import load_module, module_files
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_backbone import HubBackbone
from sparkdl.models.vision.net_form import caffe_backbone, from_net, to_net
from sparkdl.models.vision.own_backbone import OwnBackbone
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.storage.stages import WEIGHTS, SavedStage

#: The classes of the stages that are saved in this way.
IMAGE_STAGES = ("ImageClassifierModel", "ImageFeaturizer")


@dataclass(frozen=True)
class ImageModel:
    """All that a fitted image stage holds beside its Params."""

    backbone: Backbone
    #: The number of classes, if it is a classifier.
    class_count: int | None = None
    #: The name of each class, if the labels were text.
    classes: Classes = ()

    def to_files(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        files, model = _backbone_files(self.backbone)
        return files, {"model": model, "numClasses": self.class_count, "labels": self.classes}

    @staticmethod
    def load(saved: SavedStage) -> "ImageModel":
        entry = saved.entry
        if saved.version == 1:
            net = read_bundle(saved.storage, saved.folder, entry)
            return ImageModel(from_net(net), net.notes.get("classes"), net.classes)
        backbone = _load_backbone(saved, entry["model"])
        return ImageModel(backbone, entry["numClasses"], tuple(entry["labels"]))


def _backbone_files(backbone: Backbone) -> tuple[dict[str, bytes], dict[str, Any]]:
    if isinstance(backbone, HubBackbone):
        return {WEIGHTS: backbone.weights}, {
            "kind": backbone.library,
            "arguments": backbone.arguments,
            "output": backbone.output,
            "preprocessing": backbone.preprocessing.to_json(),
        }
    if isinstance(backbone, OwnBackbone):
        entry = {"kind": "module", "preprocessing": backbone.preprocessing.to_json()}
        return module_files(backbone.module), entry
    # A net stays in files that Caffe's tools take. Its first layer has the preprocessing.
    files, net_entry = to_net(backbone).files()
    return files, {"kind": "prototxt", "net": net_entry}


def _load_backbone(saved: SavedStage, entry: dict[str, Any]) -> Backbone:
    if entry["kind"] == "prototxt":
        return caffe_backbone(read_bundle(saved.storage, saved.folder, entry["net"]))
    preprocessing = Preprocessing.from_json(entry["preprocessing"])
    if entry["kind"] == "module":
        return OwnBackbone(preprocessing=preprocessing, module=load_module(saved))
    return HubBackbone(
        preprocessing=preprocessing,
        library=entry["kind"],
        arguments=entry["arguments"],
        output=entry["output"],
        weights=saved.read(WEIGHTS),
    )
