"""Downloads a hub's model on the driver, with its preprocessing. Executors need no hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sparkdl.errors import SparkdlError, first_line
from sparkdl.extras import require_extra
from sparkdl.logs import warn_once
from sparkdl.ml.modules import OUTPUT, image_layer, module_net
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.stages import ModelBundle

Size = tuple[int, int]


@dataclass(frozen=True)
class HubModel:
    module: nn.Module
    recipe: pb.TorchParameter
    data: pb.LayerParameter
    #: The names of the new submodules.
    head: Sequence[str]
    #: Its output is a sequence, whose first token stands for the image.
    first_token: bool = False

    def as_net(self, frozen: Sequence[str]) -> ModelBundle:
        trained = module_net(self.data, self.module, frozen, self.recipe)
        if self.first_token:
            trained.net.proto.layer[1].top[0] = "tokens"
            points = pb.SliceParameter(slice_point=[1])
            trained.net.proto.layer.add(
                name="first",
                type="Slice",
                bottom=["tokens"],
                top=[OUTPUT, "rest"],
                slice_param=points,
            )
        return trained


def load(name: str, classes: int | None, size: Size | None) -> HubModel:
    hub, _, model = name.partition(":")
    try:
        return (_from_transformers if hub == "hf" else _from_timm)(model, classes, size)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        cause = first_line(error)
        raise SparkdlError(
            f'cannot load the image model "{name}": {cause} Check its name, and that the driver '
            "can reach the hub."
        ) from None


def _from_transformers(name: str, classes: int | None, size: Size | None) -> HubModel:
    transformers = require_extra("transformers", "hf", 'A model that begins with "hf:"')
    with _quiet(transformers):
        settings = _processor_settings(transformers, name)
        kind = transformers.AutoModelForImageClassification if classes else transformers.AutoModel
        options = {"num_labels": classes, "ignore_mismatched_sizes": True} if classes else {}
        module, loading = kind.from_pretrained(name, output_loading_info=True, **options)
    head = (
        [child for child, _ in module.named_children() if child != module.base_model_prefix]
        if classes
        else []
    )
    _renew(module, head)
    # A classifier's checkpoint may lack the pooler, which would then be random.
    pooled = not any("pooler" in key for key in loading["missing_keys"])
    arguments = {"config": json.loads(module.config.to_json_string()), "classifies": bool(classes)}
    output = "logits" if classes else "pooler_output" if pooled else "last_hidden_state"
    recipe = pb.TorchParameter(
        factory="sparkdl.hubs:transformers_model", args=json.dumps(arguments), output=[output]
    )
    channels = getattr(module.config, "num_channels", 3)
    return HubModel(
        module,
        recipe,
        _processor_layer(settings, channels, size),
        head,
        output == "last_hidden_state",
    )


def _renew(module: nn.Module, head: Sequence[str]) -> None:
    """A checkpoint with as many classes as the labels would have left its own head."""
    for layer in (each for name in head for each in module.get_submodule(name).modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.reset_parameters()


def _processor_settings(transformers: Any, name: str) -> dict[str, Any]:
    """A processor's file leaves out what is the default of its class."""
    require_extra("PIL", "hf", 'A model that begins with "hf:"')
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    settings = {key: value for key, value in processor.to_dict().items() if value is not None}
    if type(processor).__name__.startswith("Levit"):  # It has this in its code.
        settings["crop_pct"] = 224 / 256
    return settings


def _processor_layer(
    settings: dict[str, Any], channels: int, size: Size | None
) -> pb.LayerParameter:
    given, crop = settings["size"], settings.get("do_center_crop") and settings.get("crop_size")
    side = given.get("shortest_edge") or given["height"]
    own, share = (side, given.get("width") or side), settings.get("crop_pct")
    if crop:
        own, share = (crop["height"], crop["width"]), (share or 1) * crop["height"] / side
    elif side >= 384:  # From that size on, ConvNeXt's processor warps.
        share = None
    mean, std = (
        np.atleast_1d(settings[key] if settings.get("do_normalize") else plain)
        for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
    )
    if settings.get("include_top"):  # EfficientNet's divides twice.
        std = std * np.atleast_1d(settings["image_std"])
    unit = 1 / settings["rescale_factor"] if settings.get("do_rescale") else 1
    # Pillow's filters 2 and 3 are the bilinear and the bicubic one.
    if settings.get("resample", 2) not in (2, 3):
        warn_once(
            "the model's processor resizes images with a filter that sparkdl lacks, so they are "
            "resized bilinearly. The results may differ a little from the processor's."
        )
    data = _data_layer(
        channels,
        size or own,
        share,
        (unit * (mean + bool(settings.get("rescale_offset")))).tolist(),
        (unit * std).tolist(),
        bicubic=settings.get("resample") == 3,
        warps=not given.get("shortest_edge"),
    )
    data.transform_param.rgb &= not settings.get("do_flip_channel_order")
    return data


def _from_timm(name: str, classes: int | None, size: Size | None) -> HubModel:
    timm = require_extra("timm", "timm", 'A model that begins with "timm:"')
    name, options = name.removeprefix("timm/"), dict[str, Any](num_classes=classes or 0)
    if "/" in name and ":" not in name:  # timm would load its own model of the last part's name.
        name = f"hf-hub:{name}"
    module = timm.create_model(name, pretrained=True, **options)
    settings = timm.data.resolve_model_data_config(module)
    if size and module.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = size[0] if size[0] == size[1] else size
        module = timm.create_model(name, pretrained=True, **options)
    channels, height, width = settings["input_size"]
    mean, std = ([255 * each for each in settings[key]] for key in ("mean", "std"))
    data = _data_layer(
        channels,
        size or (height, width),
        settings["crop_pct"],
        mean,
        std,
        bicubic=settings["interpolation"] == "bicubic",
        warps=settings["crop_mode"] == "squash",
    )
    if ":" in name:  # Executors and saved stages must not need that repository.
        name = module.pretrained_cfg["architecture"]
        if module.pretrained_cfg.get("fixed_input_size"):
            options.setdefault("img_size", height if height == width else (height, width))
    recipe = pb.TorchParameter(
        factory="sparkdl.hubs:timm_model", args=json.dumps({"name": name, **options})
    )
    # A distilled model has two classifiers.
    found = module.get_classifier() if classes else ()
    found = found if isinstance(found, tuple) else (found,)
    _renew(module, head := [path for path, each in module.named_modules() if each in found])
    return HubModel(module, recipe, data, head)


def _data_layer(
    channels: int,
    size: Size,
    crop_share: float | None,
    mean: list[float],
    std: list[float],
    bicubic: bool,
    warps: bool,
) -> pb.LayerParameter:
    """Before a crop, images are resized to a square if it `warps`, and else keep their shape."""
    transform = pb.TransformationParameter(
        rgb=channels == 3,
        mean_value=mean,
        std_value=std,
        interpolation=pb.TransformationParameter.BICUBIC
        if bicubic
        else pb.TransformationParameter.BILINEAR,
    )
    if crop_share and size[0] == size[1]:
        transform.crop_size, side = size[0], int(size[0] / min(1, crop_share) + 1e-6)
        if warps:
            size = (side, side)
        else:
            transform.resize_shorter = side
    return image_layer(channels, size, transform)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """It would warn of the new head, and draw bars."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
