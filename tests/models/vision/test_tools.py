"""`sparkdl predict` and `sparkdl export` on stages with transforms and other kinds of label."""

import csv
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

from sparkdl.cli.main import main
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.saving import ImageModel
from sparkdl.spark import startup
from sparkdl.storage.stages import SavedStage
from tests.models.vision.hubs import IMAGES, IS_TRANSFORMERS_5, write_timm, write_transformers
from tests.models.vision.images import image_file, load, outputs, save
from tests.support import png, raw_datum, write_datums

PREDICT = ["predict", "-model", "stage", "-input", "photos", "-output", "classes.csv"]


def with_transform():
    def transform(image):
        return torch.from_numpy(np.array(image.resize((6, 4), 0))).permute(2, 0, 1)[:2] / 100

    return load(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), transform=transform)


def with_prototxt():
    Path("net.prototxt").write_text("""
        input: "data" input_shape { dim: [1, 1, 8, 8] }
        layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
          inner_product_param { num_output: 3 } }""")

    def transform(image):
        return np.array(image.convert("L").resize((5, 5)))[None] / 100

    return load("net.prototxt", classes=3, transform=transform)


def with_processor():
    return load(write_transformers("ViT", size=16, resample=0), classes=3)


def with_timm():
    return load(write_timm(), classes=3)


def write_stage_and_photos(backbone, task="multilabel"):
    save(ImageModel(backbone, Targets(task, 3, ("a", "b", "c"))), "stage")
    Path("photos").mkdir()
    for number, pixels in enumerate(IMAGES):
        Path(f"photos/{number}.png").write_bytes(png(pixels))


def predicted_scores():
    _, *rows = csv.reader(Path("classes.csv").read_text().splitlines())
    by_class = [dict(zip(row[1::2], map(float, row[2::2]), strict=True)) for row in rows]
    return [[each[name] for name in "abc"] for each in by_class]


@pytest.mark.parametrize(
    "make",
    [
        with_transform,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (with_prototxt, with_processor, with_timm)
        ),
    ],
)
def test_predict_and_export_give_the_stages_scores(make):
    backbone = make()
    write_stage_and_photos(backbone)
    expected = outputs(backbone, IMAGES)
    assert main(PREDICT) == 0
    np.testing.assert_allclose(predicted_scores(), expected, atol=1e-5)
    assert main(["export", "-model", "stage", "-output", "n.pt2"]) == 0
    images = outputs(backbone, IMAGES, "data").reshape(6, *backbone.preprocessing.shape)
    found = torch.export.load("n.pt2").module()(torch.from_numpy(images)).detach()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("reduces", [False, True])
def test_predict_decodes_and_resizes_as_the_stage_does(reduces):
    backbone = load(write_transformers(), classes=3)
    # Before its version 5, transformers resizes with Pillow.
    assert backbone.preprocessing.resizes_with_torch == IS_TRANSFORMERS_5
    model = ImageModel(backbone, Targets("multilabel", 3, ("a", "b", "c")))
    save(model, "stage", reducedDecoding=reduces)
    Path("photos").mkdir()
    pixels = np.random.RandomState(0).randint(0, 256, (100, 150, 3), np.uint8)
    Image.fromarray(pixels).save("photos/0.jpg")
    image = image_file(IMAGES[0]) | {"data": Path("photos/0.jpg").read_bytes()}
    assert main(PREDICT) == 0
    expected = outputs(backbone, [image], reduces=reduces)
    np.testing.assert_allclose(predicted_scores(), expected, atol=1e-5)
    assert not np.allclose(expected, outputs(backbone, [image], reduces=not reduces), atol=1e-4)


def test_predict_refuses_reduced_decoding_beside_a_transform(capsys):
    model = ImageModel(with_transform(), Targets("multilabel", 3, ("a", "b", "c")))
    save(model, "stage", reducedDecoding=True)
    Path("photos").mkdir()
    Path("photos/0.png").write_bytes(png(IMAGES[0]))
    assert main(PREDICT) != 0
    assert "reducedDecoding needs the size" in capsys.readouterr().err


def test_predict_names_or_skips_a_bad_image_and_refuses_other_preprocessing(capsys):
    backbone = with_transform()
    write_stage_and_photos(backbone)
    Path("photos/1.png").write_bytes(png(IMAGES[1])[:50])
    assert main([*PREDICT, "-scale", "2"]) != 0
    assert "Remove -scale" in capsys.readouterr().err
    assert main(PREDICT) != 0
    assert '1.png"' in capsys.readouterr().err
    assert main([*PREDICT, "-onBadRecord", "skip"]) == 0
    expected = np.delete(outputs(backbone, IMAGES), 1, 0)
    np.testing.assert_allclose(predicted_scores(), expected, atol=1e-5)


def test_a_regression_is_exported_but_not_ranked(capsys):
    write_stage_and_photos(with_transform(), "regression")
    assert main(PREDICT) != 0
    assert "holds a regression" in capsys.readouterr().err
    assert main(["export", "-model", "stage", "-output", "n.safetensors"]) == 0


def test_predict_on_spark_refuses_a_transform(capsys):
    write_stage_and_photos(with_transform())
    assert main([*PREDICT[:-1], "classes.parquet"]) != 0
    assert "only without Spark" in capsys.readouterr().err


def test_predict_gives_a_transform_the_raw_pixels_of_an_lmdb():
    backbone = with_transform()
    write_stage_and_photos(backbone)
    datums = [raw_datum(each) for each in IMAGES]
    datums[1] = pb.Datum(channels=3, height=41, width=23, float_data=IMAGES[1].ravel().tolist())
    write_datums("db", datums)
    with mock.patch.object(SavedStage, "open", wraps=SavedStage.open) as opening:
        assert main(["predict", "-model", "stage", "-input", "db", "-output", "classes.csv"]) == 0
    assert opening.call_count == 1
    np.testing.assert_allclose(predicted_scores(), outputs(backbone, IMAGES), atol=1e-5)


@pytest.mark.slow
def test_a_timm_stage_takes_spark_patterns_and_resize(spark, monkeypatch):
    monkeypatch.setattr(startup, "command_session", lambda *_: nullcontext(spark))
    backbone = load(write_timm(crop_pct=0.9), classes=3)
    assert backbone.preprocessing.rounds_crop
    write_stage_and_photos(backbone)
    images = {"id": list("012345"), "data": [png(each) for each in IMAGES]}
    pq.write_table(pa.table(images), "in.parquet")
    assert (
        main(["predict", "-model", "stage", "-input", "in*.parquet", "-output", "o.parquet"]) == 0
    )
    rows = sorted(tuple(row.values()) for row in pq.read_table("o.parquet").to_pylist())
    expected = -np.sort(-outputs(backbone, IMAGES))
    np.testing.assert_allclose([scores for _, _, scores in rows], expected, atol=1e-6)
    assert main([*PREDICT, "-resize", "40"]) == 0
