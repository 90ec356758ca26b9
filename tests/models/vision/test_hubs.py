"""The processors of hub models, timm's models, and savePretrained's files."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl.logs import warn_once
from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.batches import preprocess
from sparkdl.models.vision.pretrained import settings_files, weight_files
from sparkdl.models.vision.saving import ImageModel
from tests.models.vision.hubs import (
    CONVNEXT,
    IMAGES,
    IS_TRANSFORMERS_5,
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
    raw_image,
    rows_of,
    save,
)
from tests.support import FIXTURES, refusal

TARGETS = Targets("multilabel", 3, ("a", "b", "c"))
SQUARE = {"height": 16, "width": 16}
NEAREST = {"kind": "ViT", "size": SQUARE, "resample": 0}
NOT_GREY = "3 channels" if IS_TRANSFORMERS_5 else "trial image"
GREY_BIT = {"kind": "Bit", "channels": 1, "size": {"shortest_edge": 18}, "crop_size": 16}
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


def test_images_are_resized_by_the_library_that_the_processor_uses():
    backbone = load(write_transformers())
    expected = transformers_pixels("hub").flatten(1)
    found = outputs(saved_and_loaded(backbone), IMAGES, "data")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not load(write_timm()).preprocessing.resizes_with_torch


def test_a_processor_takes_the_params():
    name = write_transformers(**NEAREST)
    backbone = load(name, size=(10, 15), mean=[0.1, 0.2, 0.3], std=[0.5])
    (found,) = outputs(backbone, IMAGES[:1], "data").reshape(1, 3, 10, 15)
    pixels = (found * 0.5 + np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) * 255
    np.testing.assert_allclose(pixels, IMAGES[0][::-1, 1::2, 1::2], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "spec", "shape", "cause"),
    [
        ({**GREY_BIT, "image_mean": [0.5], "image_std": [0.5]}, {}, (1, 16, 16), NOT_GREY),
        (GREY_BIT, {"mean": [0.5], "std": [0.5]}, (1, 16, 16), NOT_GREY),
        ({**NEAREST, "channels": 5, "do_normalize": False}, {}, (5, 16, 16), "5 channels"),
        ({**CONVNEXT, "resample": 1}, {"size": (16, 24)}, (3, 16, 24), "trial image"),
        ({**NEAREST, "do_rescale": False, "do_normalize": False}, {}, (3, 16, 16), "trial image"),
        (
            {"kind": "MobileViT", "size": {"shortest_edge": 16}, "crop_size": 14, "resample": 0},
            {"mean": [0.5]},
            (3, 14, 14),
            "does not follow imageMean",
        ),
    ],
)
def test_our_preprocessing_stands_in_for_an_unusable_processor(
    settings, spec, shape, cause, caplog
):
    backbone = saved_and_loaded(load(write_transformers(**settings), classes=3, **spec))
    assert "cannot be used" in caplog.text
    assert cause in caplog.text
    assert backbone.transform is None
    assert backbone.preprocessing.shape == shape
    assert outputs(backbone, [raw_image(np.ones((shape[0], 20, 30), np.uint8))]).shape == (1, 3)


def test_a_grey_model_needs_one_mean():
    assert "Give imageMean and imageStd" in refusal(load, write_transformers(**GREY_BIT))


@pytest.mark.parametrize("kind", ["DeiT", "Bit"])
def test_our_preprocessing_takes_the_pixels_that_a_processor_cannot(kind, caplog):
    warn_once.cache_clear()
    size = {"height": 18, "width": 18} if kind == "DeiT" else {"shortest_edge": 18}
    settings = {"kind": kind, "size": size, "crop_size": 14}
    ours = load(write_transformers(**settings, resample=2), mean=[0.2]).preprocessing
    backbone = saved_and_loaded(load(write_transformers(**settings, resample=0), mean=[0.2]))
    assert backbone.transform
    whole = IMAGES[2].astype(np.float32)
    found = outputs(backbone, [raw_image(whole), IMAGES[2]], "data")
    np.testing.assert_array_equal(found[0], found[1])
    assert "takes only whole numbers" not in caplog.text

    fractions = np.random.RandomState(0).rand(*ours.spec().record_shape).astype(np.float32)
    vector = raw_image(fractions) | {"channels": 0, "height": 0, "width": 0}
    found = outputs(backbone, [raw_image(whole - 0.5), vector], "data")
    expected = [preprocess(each, ours).flatten() for each in (whole - 0.5, fractions)]
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-6)
    assert "takes only whole numbers" in caplog.text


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
