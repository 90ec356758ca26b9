"""Downloads a hub's model on the driver, and reads its preprocessing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.errors import SparkdlError, first_line
from sparkdl.extras import require_extra
from sparkdl.logs import warn_once
from sparkdl.models.vision.hub_backbone import TOKENS, HubBackbone
from sparkdl.models.vision.preprocessing import Preprocessing

HUB_PREFIXES = ("hf:", "timm:")

Size = tuple[int, int]

#: Pillow's numbers for its filters.
_FILTERS = {2: "bilinear", 3: "bicubic"}
#: From this size on, ConvNeXt's processor resizes to a square and does not crop.
_CONVNEXT_WARPS_FROM = 384


def load_from_hub(name: str, classes: int | None, size: Size | None) -> HubBackbone:
    """With `classes` it gets a new head, and without them it gives pooled features."""
    hub, _, model = name.partition(":")
    load = _from_transformers if hub == "hf" else _from_timm
    try:
        return load(model, classes, size)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise SparkdlError(
            f'cannot load the image model "{name}": {first_line(error)} Check its name, and that '
            "the driver can reach the hub."
        ) from None


def _from_transformers(name: str, classes: int | None, size: Size | None) -> HubBackbone:
    transformers = require_extra("transformers", "hf", 'A model that begins with "hf:"')
    with _quiet(transformers):
        settings = processor_settings(transformers, name)
        if classes:
            module = transformers.AutoModelForImageClassification.from_pretrained(
                name, num_labels=classes, ignore_mismatched_sizes=True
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
    channels = getattr(module.config, "num_channels", 3)
    return HubBackbone(
        preprocessing=processor_preprocessing(settings, channels, size),
        head=head,
        library="transformers",
        arguments={
            "config": json.loads(module.config.to_json_string()),
            "classifies": bool(classes),
        },
        output=output,
        weights=serialize_weights(module.float()),
    )


def processor_settings(transformers: Any, name: str) -> dict[str, Any]:
    """All the settings of a model's image processor. Its file leaves out the defaults."""
    require_extra("PIL", "hf", 'A model that begins with "hf:"')
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    settings = {key: value for key, value in processor.to_dict().items() if value is not None}
    if type(processor).__name__.startswith("Levit"):
        # This processor has the share in its code.
        settings["crop_pct"] = 224 / 256
    return settings


def processor_preprocessing(
    settings: Mapping[str, Any], channels: int, size: Size | None
) -> Preprocessing:
    """What a processor of transformers with these settings does. `size` replaces its own."""
    resize = settings["size"]
    side = resize.get("shortest_edge") or resize["height"]
    own_size = (side, resize.get("width") or side)
    crop_share = settings.get("crop_pct")
    if settings.get("do_center_crop") and (crop := settings.get("crop_size")):
        own_size = (crop["height"], crop["width"])
        crop_share = (crop_share or 1) * crop["height"] / side
    elif side >= _CONVNEXT_WARPS_FROM:
        crop_share = None
    resample = settings.get("resample", 2)
    if resample not in _FILTERS:
        warn_once(
            "the model's processor resizes images with a filter that sparkdl lacks, so they are "
            "resized bilinearly. The results may differ a little from the processor's."
        )
    mean, std = _processor_statistics(settings)
    uncropped = Preprocessing(
        channels=channels,
        size=size or own_size,
        interpolation=_FILTERS.get(resample, "bilinear"),
        rgb=channels == 3 and not settings.get("do_flip_channel_order"),
        mean=mean,
        std=std,
    )
    return _with_crop(uncropped, crop_share, keeps_shape=bool(resize.get("shortest_edge")))


def _processor_statistics(
    settings: Mapping[str, Any],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation, for pixels from 0 to 255."""
    normalizes = settings.get("do_normalize")
    mean = np.atleast_1d(settings["image_mean"] if normalizes else 0.0)
    std = np.atleast_1d(settings["image_std"] if normalizes else 1.0)
    if settings.get("include_top"):
        # EfficientNet's processor divides twice.
        std = std * np.atleast_1d(settings["image_std"])
    if settings.get("rescale_offset"):
        mean = mean + 1
    unit = 1 / settings["rescale_factor"] if settings.get("do_rescale") else 1
    return tuple((unit * mean).tolist()), tuple((unit * std).tolist())


def _from_timm(name: str, classes: int | None, size: Size | None) -> HubBackbone:
    timm = require_extra("timm", "timm", 'A model that begins with "timm:"')
    name = name.removeprefix("timm/")
    if "/" in name and ":" not in name:
        # Otherwise timm would load its own model of the last part's name.
        name = f"hf-hub:{name}"
    options: dict[str, Any] = {"num_classes": classes or 0}
    module = timm.create_model(name, pretrained=True, **options)
    settings = timm.data.resolve_model_data_config(module)
    channels, height, width = settings["input_size"]
    has_fixed_size = module.pretrained_cfg.get("fixed_input_size")
    if size and has_fixed_size:
        options["img_size"] = _timm_size(size)
        module = timm.create_model(name, pretrained=True, **options)
    if ":" in name:
        # Executors and saved stages must not need that repository.
        name = module.pretrained_cfg["architecture"]
        if has_fixed_size:
            options.setdefault("img_size", _timm_size((height, width)))
    head = _timm_head(module) if classes else ()
    _reset(module, head)
    uncropped = Preprocessing(
        channels=channels,
        size=size or (height, width),
        interpolation="bicubic" if settings["interpolation"] == "bicubic" else "bilinear",
        rgb=channels == 3,
        mean=tuple(255 * each for each in settings["mean"]),
        std=tuple(255 * each for each in settings["std"]),
    )
    keeps_shape = settings["crop_mode"] != "squash"
    return HubBackbone(
        preprocessing=_with_crop(uncropped, settings["crop_pct"], keeps_shape=keeps_shape),
        head=head,
        library="timm",
        arguments={"name": name, **options},
        output=None,
        weights=serialize_weights(module.float()),
    )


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


def _with_crop(uncropped: Preprocessing, share: float | None, keeps_shape: bool) -> Preprocessing:
    """Resize images to more than a square size, and then crop that size, which is `share` of it."""
    assert uncropped.size is not None
    height, width = uncropped.size
    if not share or height != width:
        return uncropped
    side = int(height / min(1, share) + 1e-6)
    if keeps_shape:
        return replace(uncropped, size=None, shorter_side=side, crop=height)
    return replace(uncropped, size=(side, side), crop=height)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Otherwise transformers would warn of the new head, and draw progress bars."""
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
