"""Downloads a hub's model on the driver, with its processor."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.errors import SparkdlError, first_line
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.models.vision.hub_backbone import TOKENS, HubBackbone
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.processor import Size
from sparkdl.models.vision.processor_choice import choose_preprocessing
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.models.vision.timm_processor import TimmProcessor, require_timm
from sparkdl.models.vision.transformers_processor import TransformersProcessor

HUB_PREFIXES = ("hf:", "timm:")

_TIMM_FOLDER = "local-dir:"
_TIMM_REPOSITORY = "hf-hub:"


def load_from_hub(spec: ModelSpec, needs_processor: bool) -> HubBackbone:
    """With `spec.classes` it gets a new head, and without them it gives pooled features."""
    hub, _, name = spec.model.partition(":")
    load = _from_transformers if hub == "hf" else _from_timm
    try:
        backbone = load(name, spec, needs_processor)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise SparkdlError(
            f'cannot load the image model "{spec.model}": {first_line(error)} Check its name, and '
            "that the driver can reach the hub."
        ) from None
    if backbone.processor is None:
        return backbone
    choice = choose_preprocessing(backbone.processor, backbone.preprocessing.channels, spec)
    return replace(
        backbone,
        preprocessing=choice.preprocessing,
        processor=choice.processor,
        transform=choice.processor if choice.uses_processor else None,
    )


def lasting_name(model: str) -> str:
    """The same "hf:NAME" or "timm:NAME", in a form that holds in any working directory."""
    hub, _, name = model.partition(":")
    folder = name.removeprefix(_TIMM_FOLDER)
    return f"{hub}:{os.path.abspath(folder)}" if _is_model_folder(folder) else model


def _is_model_folder(name: str) -> bool:
    return Path(name, "config.json").is_file()


def _from_transformers(name: str, spec: ModelSpec, needs_processor: bool) -> HubBackbone:
    with quiet_transformers() as transformers:
        processor = TransformersProcessor.load(name) if needs_processor else None
        if spec.classes:
            module = transformers.AutoModelForImageClassification.from_pretrained(
                name, num_labels=spec.classes, problem_type=None, ignore_mismatched_sizes=True
            )
            children = [child for child, _ in module.named_children()]
            head = tuple(child for child in children if child != module.base_model_prefix)
            output = "logits"
        else:
            module, loading = transformers.AutoModel.from_pretrained(name, output_loading_info=True)
            head = ()
            # A classifier's checkpoint may lack the pooler, which would then be random.
            lacks_pooler = any("pooler" in key for key in loading["missing_keys"])
            output = TOKENS if lacks_pooler else "pooler_output"
    _reset(module, head)
    return HubBackbone(
        preprocessing=Preprocessing(channels=getattr(module.config, "num_channels", 3)),
        processor=processor,
        head=head,
        library="transformers",
        arguments={
            "config": json.loads(module.config.to_json_string()),
            "classifies": bool(spec.classes),
        },
        output=output,
        weights=serialize_weights(module.float()),
    )


def _from_timm(name: str, spec: ModelSpec, needs_processor: bool) -> HubBackbone:
    timm = require_timm()
    source = _timm_source(name)
    options: dict[str, Any] = {"num_classes": spec.classes or 0}
    module = timm.create_model(source, pretrained=True, **options)
    settings = json.loads(json.dumps(timm.data.resolve_model_data_config(module)))
    channels, height, width = settings["input_size"]
    if module.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = _timm_size(spec.size or (height, width))
        if spec.size:
            module = timm.create_model(source, pretrained=True, **options)
    if channels != 3:
        options["in_chans"] = channels
    # Executors and saved stages must not need the repository or the folder.
    architecture = module.pretrained_cfg["architecture"] if ":" in source else source
    head = _timm_head(module) if spec.classes else ()
    _reset(module, head)
    return HubBackbone(
        preprocessing=Preprocessing(channels=channels),
        processor=TimmProcessor(settings) if needs_processor else None,
        head=head,
        library="timm",
        arguments={**_timm_model_args(timm, source), "name": architecture, **options},
        output=None,
        weights=serialize_weights(module.float()),
    )


def _timm_source(name: str) -> str:
    """The name as `timm.create_model` takes it."""
    if _is_model_folder(name):
        return _TIMM_FOLDER + os.path.abspath(name)
    name = name.removeprefix("timm/")
    # Without the prefix, timm would load its own model of the last part's name.
    return _TIMM_REPOSITORY + name if "/" in name and ":" not in name else name


def _timm_model_args(timm: Any, source: str) -> dict[str, Any]:
    """How a repository or a folder changes the architecture that it names."""
    if source.startswith(_TIMM_FOLDER):
        config = json.loads(Path(source.removeprefix(_TIMM_FOLDER), "config.json").read_text())
        return config.get("model_args") or {}
    if ":" in source:
        _, _, arguments = timm.models.load_model_config_from_hf(source.partition(":")[2])
        return dict(arguments)
    return {}


def _timm_size(size: Size) -> int | list[int]:
    return size[0] if size[0] == size[1] else list(size)


def _timm_head(module: Any) -> tuple[str, ...]:
    found = module.get_classifier()
    # A distilled model has two classifiers.
    classifiers = found if isinstance(found, tuple) else (found,)
    return tuple(name for name, each in module.named_modules() if each in classifiers)


def _reset(module: nn.Module, head: Sequence[str]) -> None:
    """A checkpoint with as many classes as the labels would otherwise keep its own head."""
    for name in head:
        for layer in module.get_submodule(name).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
