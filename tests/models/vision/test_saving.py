"""Saved image stages of every version, and their export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from sparkdl import Net
from sparkdl.cli.main import main
from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.saving import ImageModel
from tests.models.vision.hubs import IS_TRANSFORMERS_5
from tests.models.vision.images import PHOTOS, load, opened, outputs, save
from tests.support import FIXTURES, png

VERSION_1 = FIXTURES / "version_1_images"
VERSION_2 = FIXTURES / "version_2_images"
#: What the release that wrote version 1 gave for the first two photos.
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())


def load_version_1(name):
    if name == "hub_features" and not IS_TRANSFORMERS_5:
        pytest.skip("it has the names that transformers 5 gives a ViT's weights")
    return ImageModel.load(opened(VERSION_1 / name))


def check(model, name):
    layer = "1" if name == "layer_features" else None
    found = outputs(model.backbone, PHOTOS[:2], layer)
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_gives_its_results_and_is_saved_and_exported_again(name):
    model = load_version_1(name)
    check(model, name)
    assert isinstance(model.backbone.build(1), Net) == (name == "prototxt")
    save(model, "again")
    again = ImageModel.load(opened("again"))
    check(again, name)
    if "features" not in name:
        assert again.targets == Targets("classification", 3, ("a", "b", "c"))
    for path in Path("again").glob("*"):
        assert path.is_dir() or b"sparkdl." not in path.read_bytes()

    for folder, output in ((VERSION_1 / name, "old.safetensors"), ("again", "new.safetensors")):
        assert main(["export", "-model", str(folder), "-output", output]) == 0
    np.testing.assert_equal(load_file("new.safetensors"), load_file("old.safetensors"))


@pytest.mark.parametrize("name", ["module", "hub", "prototxt"])
def test_version_2_gives_its_results(name):
    saved = opened(VERSION_2 / name)
    assert saved.version == 2
    check(ImageModel.load(saved), name)


@pytest.mark.parametrize(("name", "blobs"), [("hub_features", []), ("layer_features", ["model/1"])])
def test_an_exported_program_gives_the_stages_values(name, blobs):
    model = load_version_1(name)
    save(model, "stage")
    flags = ["-blobs", *blobs] if blobs else []
    assert main(["export", "-model", "stage", "-output", "n.pt2", *flags]) == 0
    images = outputs(model.backbone, PHOTOS[:2], "data").reshape(2, 3, 8, 8)
    found = torch.export.load("n.pt2").module()(torch.from_numpy(images)).detach().flatten(1)
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_2])
@pytest.mark.parametrize("name", ["module", "hub", "prototxt"])
def test_predict_gives_a_stages_scores(folder, name):
    Path("photo.png").write_bytes(png(PHOTOS[0]))
    flags = ["-model", str(folder / name), "-input", "photo.png", "-output", "classes.csv"]
    assert main(["predict", *flags]) == 0
    _, *cells = Path("classes.csv").read_text().splitlines()[1].split(",")
    found = dict(zip(cells[::2], map(float, cells[1::2]), strict=True))
    assert found == pytest.approx(dict(zip("abc", EXPECTED[name][0], strict=True)), abs=1e-4)


def test_a_modules_weights_are_saved_once_and_stay_tied():
    class Tied(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Flatten(), nn.Linear(192, 192), nn.Linear(192, 192))
            self[2].weight = self[1].weight

    backbone = load(Tied(), size=(8, 8))
    save(ImageModel(backbone), "stage")
    size = sum(path.stat().st_size for path in Path("stage").glob("*.*"))
    assert size < 1.2 * 4 * 192 * 192
    again = ImageModel.load(opened("stage")).backbone
    np.testing.assert_array_equal(outputs(again), outputs(backbone))
    module = again.build(1)
    assert module[2].weight is module[1].weight


def test_preprocessing_comes_back_from_json():
    mean = PHOTOS[0] / np.float32(3)
    given = Preprocessing(channels=3, size=(20, 30), crop=8, rgb=True, mean_image=mean, scale=0.5)
    found = Preprocessing.from_json(json.loads(json.dumps(given.to_json())))
    np.testing.assert_equal(vars(found), vars(given))


def test_version_3_gives_its_results_with_its_processor():
    folder = FIXTURES / "version_3_images"
    model = ImageModel.load(opened(folder / "hub"))
    expected = json.loads((folder / "expected.json").read_text())["scores"]
    np.testing.assert_allclose(outputs(model.backbone, PHOTOS[:2]), expected, atol=1e-5)
    assert model.targets == Targets("multilabel", 3, ("a", "b", "c"))
    assert (model.adapter.base, model.adapter.adapter.config["r"]) == ("hf:tiny", 1)
