"""The files and the manifest's entry of a saved image stage."""

from dataclasses import dataclass, replace
from typing import Any

from sparkdl import pickling
from sparkdl.models.caffe.formats.stages import read_bundle
from sparkdl.models.modules.module_files import load_module, module_files
from sparkdl.models.targets.labels import CLASSIFICATION, Targets
from sparkdl.models.vision.adapters import HubAdapter
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_backbone import PROCESSORS, HubBackbone
from sparkdl.models.vision.net_form import caffe_backbone, from_net, to_net
from sparkdl.models.vision.own_backbone import OwnBackbone
from sparkdl.models.vision.own_transform import OwnTransform
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import WEIGHTS, SavedStage

#: The classes of the stages that are saved in this way.
IMAGE_STAGES = ("ImageClassifierModel", "ImageFeaturizer")
_TRANSFORM = "transform.pkl"


@dataclass(frozen=True)
class ImageModel:
    """All that a fitted image stage holds beside its Params."""

    backbone: Backbone
    #: What its scores stand for. A model that was not fitted has none.
    targets: Targets | None = None
    #: After a hub model's fit with LoRA. It is merged into the backbone's weights already.
    adapter: HubAdapter | None = None

    def to_files(self, adapter_only: bool = False) -> tuple[dict[str, Contents], dict[str, Any]]:
        files, model = _backbone_files(self.backbone)
        if self.adapter:
            files |= self.adapter.files()
            if adapter_only:
                del files[WEIGHTS]
        return files, {
            "model": model,
            "targets": self.targets and self.targets.to_json(),
            "adapter": self.adapter and self.adapter.to_json(),
        }

    @staticmethod
    def load(saved: SavedStage) -> "ImageModel":
        entry = saved.entry
        if saved.version == 1:
            backbone = from_net(read_bundle(saved.storage, saved.folder, entry))
        else:
            backbone = _load_backbone(saved, entry["model"])
        targets = saved_targets(saved)
        if targets is None:
            return ImageModel(backbone)
        adapter = HubAdapter.load(saved, entry["adapter"]) if entry.get("adapter") else None
        if adapter and WEIGHTS not in saved.files:
            assert isinstance(backbone, HubBackbone)
            backbone = adapter.with_merged_weights(backbone, targets.count)
        return ImageModel(backbone.with_targets(targets), targets, adapter)


def saved_targets(saved: SavedStage) -> Targets | None:
    """Before version 3, every fitted image model had one class in a row."""
    entry = saved.entry
    if saved.version >= 3:
        return Targets.from_json(entry["targets"]) if entry["targets"] else None
    if saved.version == 2:
        count, names = entry["numClasses"], entry["labels"]
    else:
        count, names = entry["notes"].get("classes"), entry["classes"]
    return Targets(CLASSIFICATION, count, tuple(names)) if count else None


def has_transform(saved: SavedStage) -> bool:
    """Whether imageTransform or a processor prepares its images, which no data layer can do."""
    return saved.version >= 3 and bool(saved.entry["model"]["transform"])


def rounds_crop(saved: SavedStage) -> bool:
    """Its `Preprocessing.rounds_crop`, with no need to load the model."""
    preprocessing = saved.entry["model"].get("preprocessing", {}) if saved.version >= 3 else {}
    return bool(preprocessing.get("roundsCrop"))


def decoding_options(saved: SavedStage) -> dict[str, bool]:
    """The fields of its `Decoding` that a data layer cannot state."""
    preprocessing = saved.entry["model"].get("preprocessing", {}) if saved.version >= 3 else {}
    return {
        "resizes_with_torch": bool(preprocessing.get("resizesWithTorch")),
        "reduces": bool(saved.metadata.get("paramMap", {}).get("reducedDecoding")),
    }


def _backbone_files(backbone: Backbone) -> tuple[dict[str, Contents], dict[str, Any]]:
    files, entry = _model_files(backbone)
    entry["transform"] = None
    if isinstance(backbone.transform, OwnTransform):
        # Only the user's own function is pickled, and a fitted stage never trains again.
        files[_TRANSFORM] = pickling.dumps(backbone.transform.evaluation, "imageTransform")
        entry["transform"] = "own"
    elif backbone.transform:
        entry["transform"] = "processor"
    return files, entry


def _model_files(backbone: Backbone) -> tuple[dict[str, Contents], dict[str, Any]]:
    if isinstance(backbone, HubBackbone):
        return {WEIGHTS: backbone.weights}, {
            "kind": backbone.library,
            "arguments": backbone.arguments,
            "output": backbone.output,
            "preprocessing": backbone.preprocessing.to_json(),
            "processor": backbone.processor and backbone.processor.settings,
        }
    if isinstance(backbone, OwnBackbone):
        entry = {"kind": "module", "preprocessing": backbone.preprocessing.to_json()}
        return module_files(backbone.module), entry
    # A net stays in files that Caffe's tools take. Its first layer has the preprocessing.
    net_files, net_entry = to_net(backbone).files()
    files: dict[str, Contents] = dict(net_files)
    return files, {"kind": "prototxt", "net": net_entry}


def _load_backbone(saved: SavedStage, entry: dict[str, Any]) -> Backbone:
    backbone = _load_model(saved, entry)
    if entry.get("transform") == "own":
        function = pickling.load_pickle(saved, _TRANSFORM)
        shape_only = Preprocessing.of_shape(backbone.preprocessing.shape)
        transform = OwnTransform(training=function, evaluation=function)
        return replace(backbone, preprocessing=shape_only, transform=transform)
    if entry.get("transform") == "processor":
        assert isinstance(backbone, HubBackbone)
        return replace(backbone, transform=backbone.processor)
    return backbone


def _load_model(saved: SavedStage, entry: dict[str, Any]) -> Backbone:
    if entry["kind"] == "prototxt":
        return caffe_backbone(read_bundle(saved.storage, saved.folder, entry["net"]))
    preprocessing = Preprocessing.from_json(entry["preprocessing"])
    if entry["kind"] == "module":
        return OwnBackbone(preprocessing=preprocessing, module=load_module(saved))
    settings = entry.get("processor")
    return HubBackbone(
        preprocessing=preprocessing,
        processor=PROCESSORS[entry["kind"]](settings) if settings else None,
        library=entry["kind"],
        arguments=entry["arguments"],
        output=entry["output"],
        weights=saved.read_large(WEIGHTS) if WEIGHTS in saved.files else b"",
    )
