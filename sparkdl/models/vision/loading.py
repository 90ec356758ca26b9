"""Turns what users give as `model` into a backbone."""

import os
from dataclasses import replace

from sparkdl.engine.seeds import seeded
from sparkdl.errors import SparkdlError
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.hub_loading import HUB_PREFIXES, load_from_hub
from sparkdl.models.vision.own_backbone import load_own_module
from sparkdl.models.vision.prototxt_loading import load_prototxt
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.storage.files import Storage


def load_backbone(spec: ModelSpec, storage: Storage) -> Backbone:
    model = spec.model
    if model is None:
        raise SparkdlError(
            'give a model: a torch module, a function that makes one, a prototxt, "hf:NAME" or '
            '"timm:NAME".'
        )
    is_from_hub = isinstance(model, str) and model.startswith(HUB_PREFIXES)
    is_prototxt = isinstance(model, str | os.PathLike) and not is_from_hub
    if spec.weights and not is_prototxt:
        raise SparkdlError("weights is the .caffemodel of a prototxt. A module brings its own.")
    backbone: Backbone
    with seeded(spec.seed):
        if is_prototxt:
            return load_prototxt(os.fspath(model), spec, storage)
        if is_from_hub:
            backbone = load_from_hub(model, spec.classes, spec.size)
        else:
            backbone = load_own_module(model, spec.classes, spec.size, spec.mean)
    preprocessing = backbone.preprocessing.with_statistics(spec.mean, spec.std)
    return replace(backbone, preprocessing=preprocessing)
