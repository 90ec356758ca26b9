"""The processors of hub models, timm's models, and savePretrained's files."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.pretrained import settings_files, weight_files
from sparkdl.models.vision.saving import ImageModel
from tests.models.vision.hubs import (
    IMAGES,
    library_scores,
    timm_outputs,
    transformers_pixels,
    write_timm,
    write_transformers,
)
from tests.models.vision.images import (
    classification,
    learning_shapes,
    load,
    opened,
    outputs,
    rows_of,
    save,
)
from tests.support import FIXTURES, refusal

TARGETS = Targets("multilabel", 3, ("a", "b", "c"))
SQUARE = {"height": 16, "width": 16}
NEAREST = {"kind": "ViT", "size": SQUARE, "resample": 0}
slow = pytest.mark.slow


def saved_and_loaded(backbone, targets=None):
    """Nothing is left of the hub's folder."""
    save(ImageModel(backbone, targets), "stage")
    shutil.rmtree("hub")
    return ImageModel.load(opened("stage")).backbone


def write_pretrained(backbone, targets=None):
    Path("out").mkdir()
    for name, data in (weight_files(backbone) | settings_files(backbone, targets)).items():
        Path("out", name).write_bytes(data)


@pytest.mark.parametrize(
    ("kind", "settings", "is_imitated"),
    [
        ("DeiT", {"size": SQUARE, "crop_size": 14}, True),
        ("EfficientNet", {"size": SQUARE, "resample": 3}, True),
        ("Levit", {"size": {"shortest_edge": 14}, "crop_size": 14}, True),
        ("MobileViT", {"size": {"shortest_edge": 16}, "crop_size": 14}, True),
        ("PoolFormer", {"size": {"shortest_edge": 14}, "crop_size": 14}, True),
        ("ViT", {"size": SQUARE, "resample": 0}, False),
        # The first pads its crop, and the second crops before it resizes.
        ("Bit", {"size": {"shortest_edge": 12}, "crop_size": 16}, False),
        ("Perceiver", {"size": SQUARE, "crop_size": 20}, False),
    ],
)
def test_images_go_in_as_the_hubs_processor_has_them(kind, settings, is_imitated, caplog):
    caplog.set_level("INFO", "sparkdl")
    backbone = load(write_transformers(kind, **settings))
    expected = transformers_pixels("hub").flatten(1)
    assert (backbone.transform is None) == is_imitated
    assert ("that processor prepares the images" in caplog.text) != is_imitated
    errors = np.abs(outputs(saved_and_loaded(backbone), IMAGES, "data") - expected.numpy())
    assert errors.mean() <= (0.005 * float(expected.std()) if is_imitated else 0)


def test_a_processor_takes_the_params_or_refuses_them():
    name = write_transformers(**NEAREST)
    backbone = load(name, size=(10, 15), mean=[0.1, 0.2, 0.3], std=[0.5])
    (found,) = outputs(backbone, IMAGES[:1], "data").reshape(1, 3, 10, 15)
    pixels = (found * 0.5 + np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) * 255
    np.testing.assert_allclose(pixels, IMAGES[0][::-1, 1::2, 1::2], atol=1e-3)
    name = write_transformers("MobileViT", size={"shortest_edge": 16}, crop_size=14, resample=0)
    assert "does not take imageMean" in refusal(load, name, mean=[0.5])


def test_a_processor_that_keeps_proportions_gives_one_size():
    name = write_transformers("Bit", size={"shortest_edge": 16}, do_center_crop=False)
    assert outputs(load(name), IMAGES, "data").shape == (6, 3 * 16 * 16)


def test_augmentation_comes_before_a_processor():
    backbone = load(write_transformers(**NEAREST), classes=3)
    rows = rows_of([IMAGES[4][:, :16, :16]] * 16)

    def images(augmentation, training=True):
        task = classification(backbone, augmentation=augmentation)
        return task.make_batch(rows, training, seed=0)["image"]

    plain = images("none")
    assert torch.equal(images("crop", training=False), plain)
    assert len(images("crop").unique(dim=0)) > 8
    both = torch.stack([plain[0], plain[0].flip(2)])
    assert torch.equal(images("flip").unique(dim=0), both.unique(dim=0))


@pytest.mark.parametrize(
    ("architecture", "options", "is_imitated"),
    [
        ("test_resnet", {"arguments": {"act_layer": "gelu"}}, True),
        ("test_resnet", {"crop_mode": "border"}, False),
        pytest.param("test_vit", {"arguments": {"img_size": 32}}, True, marks=slow),
        pytest.param("test_convnext", {"crop_mode": "squash"}, True, marks=slow),
        pytest.param("test_efficientnet", {"interpolation": "lanczos"}, False, marks=slow),
    ],
)
def test_timms_features_are_its_own(architecture, options, is_imitated):
    backbone = load(write_timm(architecture, **options))
    expected = timm_outputs("local-dir:hub", num_classes=0)
    assert (backbone.transform is None) == is_imitated
    found = outputs(saved_and_loaded(backbone), IMAGES)
    np.testing.assert_allclose(found, expected, atol=1e-4 * float(expected.abs().max()))


def test_a_timm_model_gets_a_new_head():
    task = classification(load(write_timm(), classes=7))
    module = task.model()
    assert not torch.allclose(library_scores("timm", "hub"), torch.tensor(outputs(task.backbone)))
    task.freeze(module, ["*"])
    assert learning_shapes(module) == [(7, module.num_features), (7,)]


@slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "timm/resnet18.a1_in1k", "hf-hub:timm/"])
def test_a_model_of_timms_hub_gives_timms_features(name):
    backbone = load(f"timm:{name}resnet18.a1_in1k" if name.endswith("/") else f"timm:{name}")
    assert backbone.transform is None
    expected = timm_outputs("resnet18.a1_in1k", num_classes=0)
    np.testing.assert_allclose(outputs(backbone, IMAGES), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("write", "spec"),
    [
        (write_transformers, {"size": (24, 24), "mean": [0.1, 0.2, 0.3]}),
        # ConvNeXt's processor has only squares, so a general one takes its place.
        (write_transformers, {"size": (12, 20), "std": [0.1]}),
        (lambda: write_transformers(**NEAREST), {"std": [0.1]}),
        (write_timm, {"size": (40, 40), "mean": [0.1, 0.2, 0.3]}),
        pytest.param(write_transformers, {}, marks=slow),
        pytest.param(write_timm, {"size": (32, 48), "std": [0.1]}, marks=slow),
        pytest.param(lambda: write_timm(crop_mode="border"), {"mean": [0.9]}, marks=slow),
        pytest.param(
            lambda: write_timm("test_vit", arguments={"img_size": 32}),
            {"size": (48, 48)},
            marks=slow,
        ),
    ],
)
def test_the_library_gives_the_stages_scores_from_the_folder(write, spec):
    backbone = saved_and_loaded(load(write(), classes=3, **spec), TARGETS)
    write_pretrained(backbone, TARGETS)
    expected = outputs(backbone, IMAGES)
    spread = expected.std(0).mean()
    np.testing.assert_allclose(library_scores(backbone.library, "out"), expected, atol=spread / 20)
    config = Path("out/config.json").read_text()
    assert '"multi_label_classification"' in config
    assert '"c"' in config


def test_a_stage_with_no_processor_gets_a_general_one_or_is_refused():
    model = ImageModel.load(opened(FIXTURES / "version_2_images" / "hub"))
    backbone = model.backbone
    assert backbone.build(1).config.id2label == {0: "a", 1: "b", 2: "c"}
    write_pretrained(backbone, model.targets)
    found = transformers_pixels("out").flatten(1)
    assert np.abs(outputs(backbone, IMAGES, "data") - found.numpy()).mean() < 0.005
    in_bgr = replace(backbone, preprocessing=replace(backbone.preprocessing, rgb=False))
    assert "an earlier sparkdl saved" in refusal(settings_files, in_bgr, None)


def test_a_folder_has_no_processor_for_an_image_transform(caplog):
    backbone = load(write_transformers(), transform=lambda image: torch.zeros(3, 8, 8))
    assert list(settings_files(backbone, None)) == ["config.json"]
    assert "cannot hold imageTransform" in caplog.text


@slow
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_featurizers_folder_gives_its_features(library):
    import transformers

    name = write_timm() if library == "timm" else write_transformers("ViT", size=SQUARE)
    if library == "transformers":
        # This classifier has no pooler, so the folder must not get a random one.
        sizes = {"hidden_size": 12, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
        config = transformers.ViTConfig(num_hidden_layers=1, **sizes)
        transformers.ViTForImageClassification(config).save_pretrained("hub")
    backbone = load(name)
    write_pretrained(backbone)
    again = load(name.replace("hub", "out"))
    np.testing.assert_array_equal(outputs(again, IMAGES), outputs(backbone, IMAGES))
