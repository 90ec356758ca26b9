"""Image stages with transforms, other kinds of label, LoRA and savePretrained, on Spark."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

from sparkdl.ml import ImageClassifier, ImageClassifierModel, ImageFeaturizer
from sparkdl.spark.compat import array_position
from tests.models.vision.hubs import (
    library_scores,
    transformers_pixels,
    write_timm,
    write_transformers,
)
from tests.models.vision.images import PHOTOS, pillow
from tests.support import FIXTURES, images_and_labels, png, refusal

pytestmark = pytest.mark.slow

IMAGES, LABELS = images_and_labels(48)
NAMES = ["ant", "bee", "cat"]
WITHOUT_SPARKDL = """
import json, sys, torch, transformers
from PIL import Image
sys.modules["sparkdl"] = None
processor = transformers.AutoImageProcessor.from_pretrained("out")
model = transformers.AutoModelForImageClassification.from_pretrained("out")
scores = model(**processor(Image.open("photo.png"), return_tensors="pt")).logits[0]
print(json.dumps([model.config.problem_type, model.config.id2label, scores.sigmoid().tolist()]))
"""


@pytest.fixture
def rows(spark):
    values = [
        (at, png(IMAGES[at]), NAMES[label], [NAMES[label], NAMES[label - 1]], at % 4 == 0)
        for at, label in enumerate(LABELS)
    ]
    schema = "id int, content binary, label string, tags array<string>, held boolean"
    return spark.createDataFrame(values, schema).coalesce(2)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 5))


def column(stage, frame, name):
    return [row[name] for row in stage.transform(frame).orderBy("id").collect()]


def test_a_pair_of_transforms_trains_validates_and_is_saved(rows):
    from torchvision.transforms import v2

    steps = [v2.Resize((8, 8)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    evaluation = v2.Compose([*steps, lambda image: image - 0.5])
    training = v2.Compose([evaluation, v2.GaussianNoise(sigma=0.05, clip=False)])
    ImageClassifier(
        model=linear,
        imageTransform=(training, evaluation),
        epochs=4,
        batchSize=8,
        learningRate=0.02,
        clusterSize=2,
        validationIndicatorCol="held",
        monitor="f1",
        classWeight="balanced",
        reportPath="report.html",
    ).save("estimator")
    fitted = ImageClassifier.load("estimator").fit(rows)
    assert fitted.history.best["validation"]["f1"] == [1]
    assert "100.0% of 12 validation records" in Path("report.html").read_text()
    fitted.save("model")
    assert b"sparkdl" not in Path("model/transform.pkl").read_bytes()
    model = ImageClassifierModel.load("model")
    inputs = torch.stack([evaluation(pillow(each)) for each in IMAGES])
    expected = model.module(inputs).detach()
    np.testing.assert_allclose(column(model, rows, "rawPrediction"), expected, atol=1e-5)
    for stage in (
        ImageFeaturizer(model=model, layer="data"),
        ImageFeaturizer(model=nn.Flatten(), imageTransform=evaluation),
    ):
        stage.write().overwrite().save("features")
        found = column(ImageFeaturizer.load("features"), rows, "features")
        np.testing.assert_array_equal(found, inputs.flatten(1))
    assert "this one is not" in refusal(model.savePretrained, "out")


def test_a_regression_follows_its_weights_and_its_loss(rows):
    # Every other row has a label that is far off, and no weight.
    is_noise = F.col("id") % 2 == 1
    amount = array_position(F.lit(NAMES), F.col("label"))
    frame = rows.withColumns(
        {"amount": F.when(is_noise, 50).otherwise(amount), "weight": (~is_noise).cast("int")}
    )
    model = ImageClassifier(
        model=linear,
        imageSize=8,
        task="regression",
        labelCol="amount",
        weightCol="weight",
        loss="huber",
        metrics=["mae"],
        validationIndicatorCol="held",
        epochs=40,
        learningRate=0.02,
        reportPath="report.html",
    ).fit(frame)
    model.save("model")
    found = np.array(column(ImageClassifierModel.load("model"), rows, "prediction"))
    errors = np.abs(found - (LABELS + 1))
    assert errors.mean() < 0.3
    assert model.history[-1]["validation"]["mae"] == [pytest.approx(errors[::4].mean(), 1e-3)]


def test_several_labels_with_lora_are_saved_and_taken_out(rows):
    import peft
    import transformers

    model = ImageClassifier(
        model=write_transformers(),
        task="multilabel",
        labelCol="tags",
        imageSize=12,
        imageStd=0.3,
        lora=2,
        saveAdapterOnly=True,
        epochs=3,
        learningRate=0.02,
        clusterSize=2,
    ).fit(rows)
    assert type(model.module) is transformers.ResNetForImageClassification
    assert model.module.config.id2label == dict(enumerate(NAMES))
    expected = column(model, rows, "probability")
    model.save("model")
    assert not Path("model/weights.safetensors").exists()
    again = ImageClassifierModel.load("model")
    assert column(again, rows, "probability") == expected
    assert "hub" in refusal(again.savePretrained, "hub", overwrite=True)

    again.savePretrained("adapter", adapterOnly=True)
    config = transformers.AutoConfig.from_pretrained("adapter")
    base = transformers.AutoModelForImageClassification.from_pretrained(
        "hub", config=config, ignore_mismatched_sizes=True
    )
    adapted = peft.PeftModel.from_pretrained(base, "adapter").eval()
    scores = adapted(pixel_values=transformers_pixels("adapter", IMAGES)).logits.detach()
    np.testing.assert_allclose(scores.sigmoid(), expected, atol=1e-3)

    again.savePretrained("out")
    shutil.rmtree("hub")
    Path("photo.png").write_bytes(png(IMAGES[0]))
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_SPARKDL])
    assert json.loads(printed) == [
        "multi_label_classification",
        {"0": "ant", "1": "bee", "2": "cat"},
        pytest.approx(list(expected[0]), abs=1e-3),
    ]


def test_timms_own_transform_runs_on_the_executors(rows, capsys):
    name = write_timm(crop_mode="border")
    fitted = ImageClassifier(model=name, augmentation="flip", clusterSize=2).fit(rows)
    assert "that processor prepares the images" in capsys.readouterr().err
    ImageFeaturizer(model=name).savePretrained("features")
    assert "fitted with lora" in refusal(fitted.savePretrained, "out", adapterOnly=True)
    fitted.save("model")
    shutil.rmtree("hub")
    model = ImageClassifierModel.load("model")
    model.savePretrained("out")
    expected = library_scores("timm", "out", IMAGES)
    np.testing.assert_allclose(column(model, rows, "rawPrediction"), expected, atol=1e-4)


def test_a_stage_of_version_3_gives_its_results(spark):
    expected = json.loads((FIXTURES / "version_3_images" / "expected.json").read_text())
    model = ImageClassifierModel.load(FIXTURES / "version_3_images" / "hub")
    found = model.transform(spark.createDataFrame([(png(PHOTOS[0]),)], "content binary")).first()
    np.testing.assert_allclose(found.rawPrediction, expected["scores"][0], atol=1e-5)
    assert found.predictedLabel == expected["predictedLabel"]


def test_params_that_do_not_go_together(rows):
    assert "Join steps with Compose" in refusal(ImageClassifier, imageTransform=[abs, abs])
    assert "Give Flatten()" in refusal(ImageClassifier, imageTransform=nn.Flatten)
    for options, expected in (
        ({"imageTransform": abs, "augmentation": "flip"}, "augmentation would have no effect"),
        ({"model": "net.prototxt", "lora": 2}, "For a prototxt, use frozenLayers"),
        ({"lora": 2, "saveAdapterOnly": True}, "a base model that load can fetch"),
        ({"inputCol": "label"}, '"label" of inputCol is string, but must be images'),
        ({"labelCol": "tags"}, 'set task="multilabel"'),
    ):
        assert expected in refusal(ImageClassifier(**{"model": linear} | options).fit, rows)
