"""Tiny hub models in local folders, and what their own libraries make of such folders."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.vision.images import pillow

#: Wide, tall and small, with margins around a crop that are odd and even.
SHAPES = [(20, 30), (41, 23), (9, 14), (18, 21), (37, 40), (35, 46)]
IMAGES = [np.random.RandomState(0).randint(0, 256, (3, *each), np.uint8) for each in SHAPES]
CONVNEXT = {"size": {"shortest_edge": 16}, "crop_pct": 0.875, "image_mean": [0.4, 0.5, 0.6]}
IS_TRANSFORMERS_5 = not version("transformers").startswith("4.")


def write_transformers(kind="ConvNext", folder="hub", channels=3, **settings):
    import transformers

    config = transformers.ResNetConfig(
        num_channels=channels, embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor", **(settings or CONVNEXT)}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return f"hf:{folder}"


def write_timm(architecture="test_resnet", folder="hub", arguments=None, **settings):
    import timm
    from safetensors.torch import save_file

    if not timm.is_model(architecture):
        pytest.skip(f"this timm has no {architecture}")
    module = timm.create_model(architecture, num_classes=7, **(arguments or {}))
    own = module.pretrained_cfg
    structure = {key: own[key] for key in ("classifier", "first_conv", "fixed_input_size")}
    pictures = {"input_size": [3, 32, 32], "crop_pct": 0.875, "interpolation": "bicubic"}
    config = {
        "architecture": architecture,
        "num_classes": 7,
        "model_args": arguments,
        "pretrained_cfg": structure | pictures | settings,
    }
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), f"{folder}/model.safetensors")
    return f"timm:{folder}"


def transformers_pixels(folder, images=IMAGES):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return processor(list(map(pillow, images)), return_tensors="pt")["pixel_values"]


def timm_outputs(source, images=IMAGES, **options):
    import timm

    module = timm.create_model(source, pretrained=True, **options).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.no_grad():
        return module(torch.stack([transform(pillow(each)) for each in images]))


def library_scores(library, folder, images=IMAGES):
    import transformers

    if library == "timm":
        return timm_outputs(f"local-dir:{folder}", images)
    module = transformers.AutoModelForImageClassification.from_pretrained(folder)
    with torch.no_grad():
        return module(transformers_pixels(folder, images)).logits
