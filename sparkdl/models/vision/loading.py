"""Turns what users give as `model` into a backbone."""

import os
from dataclasses import replace

from sparkdl.engine.seeds import seeded
from sparkdl.errors import SparkdlError
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_loading import HUB_PREFIXES, load_from_hub
from sparkdl.models.vision.own_backbone import load_own_module
from sparkdl.models.vision.own_transform import load_own_transform
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.prototxt_loading import load_prototxt
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.storage.files import Storage


def load_backbone(spec: ModelSpec, storage: Storage) -> Backbone:
    if spec.model is None:
        raise SparkdlError(
            'give a model: a torch module, a function that makes one, a prototxt, "hf:NAME" or '
            '"timm:NAME".'
        )
    if spec.transform is None:
        return _load(spec, storage, channels=None)
    if spec.mean or spec.std:
        raise SparkdlError(
            "imageTransform does all the preprocessing, so imageMean and imageStd would have no "
            "effect. Unset them, and end the transform with Normalize."
        )
    transform, shape = load_own_transform(spec.transform, spec.size)
    channels, height, width = shape
    # A mean stands in for a prototxt's mean_file, which is not used and need not fit this size.
    backbone = _load(replace(spec, size=(height, width), mean=[0.0]), storage, channels)
    if backbone.preprocessing.channels != channels:
        raise SparkdlError(
            f"imageTransform gives {channels} channels, but the model takes "
            f"{backbone.preprocessing.channels}. The transform gets RGB images: for a model of "
            "grey ones, begin it with Grayscale()."
        )
    return replace(backbone, preprocessing=Preprocessing.of_shape(shape), transform=transform)


def is_prototxt(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and not is_from_hub(model)


def is_from_hub(model: object) -> bool:
    return isinstance(model, str) and model.startswith(HUB_PREFIXES)


def _load(spec: ModelSpec, storage: Storage, channels: int | None) -> Backbone:
    """`channels` is what imageTransform gives, if there is one."""
    model = spec.model
    if spec.weights and not is_prototxt(model):
        raise SparkdlError("weights is the .caffemodel of a prototxt. A module brings its own.")
    with seeded(spec.seed):
        if is_prototxt(model):
            return load_prototxt(os.fspath(model), spec, storage)
        if is_from_hub(model):
            return load_from_hub(spec, needs_processor=spec.transform is None)
        backbone = load_own_module(spec, channels)
    preprocessing = backbone.preprocessing.with_statistics(spec.mean, spec.std)
    return replace(backbone, preprocessing=preprocessing)
