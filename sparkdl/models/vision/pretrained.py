"""The files of savePretrained, which transformers or timm loads with no sparkdl."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch

from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.models.targets.labels import PROBLEM_TYPES, Targets
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_backbone import PROCESSORS, TOKENS, HubBackbone
from sparkdl.models.vision.processor import Processor
from sparkdl.models.vision.processor_choice import agree

_CONFIG = "config.json"
#: The entries of timm's `pretrained_cfg` that hold for any weights of an architecture.
_TIMM_STRUCTURE = ("fixed_input_size", "first_conv", "classifier")


def require_hub_model(backbone: Backbone) -> HubBackbone:
    if not isinstance(backbone, HubBackbone):
        raise SparkdlError(
            'savePretrained is for a model from "hf:NAME" or "timm:NAME", and this one is not. Use '
            "save, or take the torch module from .module."
        )
    return backbone


def settings_files(backbone: HubBackbone, targets: Targets | None) -> dict[str, bytes]:
    """The model's config and its processor's."""
    processor = _find_processor(backbone)
    if backbone.library == "timm":
        return {_CONFIG: _as_json(_timm_config(backbone, processor, targets))}
    architectures = [type(backbone.build_untrained()).__name__]
    files = {_CONFIG: _as_json({**backbone.arguments["config"], "architectures": architectures})}
    if processor:
        files["preprocessor_config.json"] = _as_json(processor.settings)
    return files


def weight_files(backbone: HubBackbone) -> dict[str, bytes]:
    module: Any = backbone.build(1)
    state = module.state_dict()
    if backbone.library == "timm":
        separate = {name: each.clone() for name, each in state.items()}
        return {"model.safetensors": safetensors.torch.save(separate, {"format": "pt"})}
    if backbone.output == TOKENS:
        # The hub's checkpoint had no pooler. A random one must not pass for a trained one.
        state = {name: each for name, each in state.items() if "pooler" not in name}
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        module.save_pretrained(folder, state_dict=state)
        paths = [each for each in Path(folder).iterdir() if each.name != _CONFIG]
        return {path.name: path.read_bytes() for path in paths}


def _find_processor(backbone: HubBackbone) -> Processor | None:
    """One that prepares images as the stage does."""
    if isinstance(backbone.transform, Processor):
        return backbone.transform
    if backbone.transform:
        log.warning(
            "the folder cannot hold imageTransform, so it does not say how to prepare images. "
            "Give the loaded model images from that same transform."
        )
        return None
    if backbone.processor and agree(backbone.preprocessing, backbone.processor):
        return backbone.processor
    general = PROCESSORS[backbone.library].like(backbone.preprocessing)
    if backbone.processor:
        cause = "does not suit its channels, or this imageSize, imageMean or imageStd"
        remedy = "Fit without those Params if you set them"
    else:
        cause = "is not in this stage, which an earlier sparkdl saved"
        remedy = "Make the stage again"
    if not agree(backbone.preprocessing, general):
        raise SparkdlError(
            f"the model's own processor {cause}, and {backbone.library} has no other that prepares "
            f"images as the stage does. {remedy}, or take the torch module from .module."
        )
    log.info(
        "The model's own processor %s. The folder gets a general one that gives the same pixels.",
        cause,
    )
    return general


def _timm_config(
    backbone: HubBackbone, processor: Processor | None, targets: Targets | None
) -> dict[str, Any]:
    module: Any = backbone.build_untrained()
    arguments = dict(backbone.arguments)
    del arguments["name"]
    count = arguments.pop("num_classes")
    own = module.pretrained_cfg
    config = {
        "architecture": own["architecture"],
        "num_classes": count,
        "model_args": arguments,
        "pretrained_cfg": {
            **{key: own[key] for key in _TIMM_STRUCTURE if key in own},
            "input_size": backbone.preprocessing.shape,
            **(processor.settings if processor else {}),
            "num_classes": count,
        },
    }
    if targets:
        config["label_names"] = targets.shown_names
        config["problem_type"] = PROBLEM_TYPES[targets.kind]
    return config


def _as_json(values: object) -> bytes:
    return json.dumps(values, indent=2).encode()
