import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F
from torch import nn

from sparkdl import Net
from sparkdl.ml import (
    ImageClassifier,
    ImageClassifierModel,
    ImageFeaturizer,
    TorchEstimator,
)
from sparkdl.ml.fitting import _run_name, _split
from tests.cli.test_tools import DEPLOY
from tests.support import FIXTURES, images_and_labels, make_solver, png, refusal, write_project

IMAGES, LABELS = images_and_labels(60)
NAMES = ["10", "9", "cat"]
SCHEMA = "id int, content binary, label int, name string, held boolean"
FRESH = """
import json
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
from sparkdl import SparkdlError
from sparkdl.ml import ImageClassifier
builder = SparkSession.builder.remote("local[2]").config("spark.ui.enabled", "false")
spark = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
rows = spark.read.parquet("rows")
model = PipelineModel.load("pipeline")
found = model.transform(rows).orderBy("id").collect()
stream = model.stages[0].transform(spark.readStream.schema(rows.schema).parquet("rows"))
stream.writeStream.format("memory").queryName("all").start().processAllAvailable()
assert spark.table("all").where("name = predictedLabel").count() == len(found)
try:
    ImageClassifier(model="x").fit(rows)
except SparkdlError as error:
    values = [[row.predictedLabel, *row.probability, *row.features] for row in found]
    print(json.dumps([str(error), values]))
"""


@pytest.fixture
def rows(spark):
    values = [
        (at, png(IMAGES[at]), int(label), NAMES[label], at % 4 == 0)
        for at, label in enumerate(LABELS)
    ]
    return spark.createDataFrame(values, SCHEMA).coalesce(2)


def test_a_pipeline_fits_and_gives_the_same_in_a_new_process_over_connect(rows):
    class Local(nn.Sequential):
        def __init__(self):
            super().__init__(
                nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 1000)
            )

    classifier = ImageClassifier(
        model=Local, labelCol="name", imageSize=8, epochs=8, batchSize=8, clusterSize=2
    )
    classifier.setLearningRate(0.01).setValidationIndicatorCol("held").setReportPath("report.html")
    fitted = Pipeline(
        stages=[classifier, ImageFeaturizer(model=Local(), imageSize=8, layer="2")]
    ).fit(rows)
    scored = fitted.transform(rows)
    found = scored.orderBy("id").collect()
    assert fitted.stages[0].labels == NAMES
    assert [row.predictedLabel for row in found] == [row.name for row in found]
    assert MulticlassClassificationEvaluator(metricName="logLoss").evaluate(scored) < 0.2
    np.testing.assert_allclose(
        found[0].probability, torch.tensor(found[0].rawPrediction).softmax(0), atol=1e-6
    )
    assert sum(row["validation"] is not None for row in fitted.stages[0].history) == 8
    assert "15 validation records" in Path("report.html").read_text()

    fitted.save(str(Path("pipeline").absolute()))
    rows.write.parquet(str(Path("rows").absolute()))
    pytest.importorskip("grpc_status", reason="needs the packages of pyspark[connect]")
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", FRESH], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    refused, again = json.loads(done.stdout.splitlines()[-1])
    assert "Train in a classic session" in refused
    assert again == [[row.predictedLabel, *row.probability, *row.features] for row in found]


def test_a_prototxt_gets_a_new_head_stops_early_and_keeps_what_is_frozen(rows, capsys):
    write_project()
    make_solver(modelPath="m").solve()
    Path("deploy.prototxt").write_text(DEPLOY)
    # The held-out labels are the opposite, so that learning makes their loss worse.
    frame = rows.withColumn("label", ((F.col("label") == 0) != F.col("held")).cast("int"))
    options = {"model": "deploy.prototxt", "weights": "m", "imageMean": 0.4, "imageStd": 0.4}
    model = ImageClassifier(
        **options,
        frozenLayers=["*"],
        epochs=10**5,
        schedule="constant",
        learningRate=0.05,
        validationIndicatorCol="held",
        patience=2,
    ).fit(frame)
    losses = {
        row["iteration"]: row["validation"]["loss"] for row in model.history if row["validation"]
    }
    assert f"that of iteration {min(losses, key=losses.get)}," in capsys.readouterr().err
    assert (model.numClasses, len(losses) < 50) == (2, True)
    expected = (
        Net("deploy.prototxt", "m")({"data": (IMAGES - 102.0) / 102}, ["pool"])["pool"]
        .flatten(1)
        .detach()
    )
    for stage in (ImageFeaturizer(model=model), ImageFeaturizer(**options)):
        stage.setParams(layer="pool", outputType="array").write().overwrite().save(
            "viewfs://test/d/stage"
        )
        found = (
            ImageFeaturizer.load("viewfs://test/d/stage").transform(rows).orderBy("id").collect()
        )
        np.testing.assert_allclose([row.features for row in found], expected, atol=1e-5)


def test_a_hub_model_matches_transformers_and_is_fine_tuned(rows):
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7)
    (original := transformers.ResNetForImageClassification(config).eval()).save_pretrained("hub")
    settings = {
        "size": 16,
        "crop_pct": 0.875,
        "resample": 3,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.4],
    }
    Path("hub/preprocessor_config.json").write_text(
        json.dumps(settings | {"feature_extractor_type": "ConvNextFeatureExtractor"})
    )
    photos = [Image.fromarray(image[::-1].transpose(1, 2, 0)) for image in IMAGES]
    pixels = transformers.AutoImageProcessor.from_pretrained("hub")(photos, return_tensors="pt")
    featurizer = ImageFeaturizer(model="hf:hub")
    found = featurizer.transform(rows).orderBy("id").collect()
    expected = original.resnet(**pixels).pooler_output.flatten(1).detach()
    np.testing.assert_allclose([row.features for row in found], expected, atol=1e-4)
    model = ImageClassifier(
        model="hf:hub", epochs=10, batchSize=10, learningRate=0.03, augmentation="crop"
    ).fit(rows)
    model.save(saved := str(Path("model").absolute()))
    shutil.rmtree("hub")
    assert not list(Path(saved).rglob("*.pkl"))
    assert (
        MulticlassClassificationEvaluator().evaluate(
            ImageClassifierModel.load(saved).transform(rows)
        )
        > 0.9
    )


def test_features_of_a_stream_and_bad_records(spark, rows, monkeypatch):
    broken = rows.withColumn("content", F.when(F.col("id") != 3, F.col("content")))
    broken.write.parquet(folder := str(Path("rows").absolute()))
    stage = ImageFeaturizer(model=nn.Flatten(), imageSize=8, onBadRecord="skip")
    stream = VectorAssembler(inputCols=["features"], outputCol="all").transform(
        stage.transform(spark.readStream.schema(SCHEMA).parquet(folder))
    )
    writer = stream.writeStream.format("memory").queryName("streamed").trigger(availableNow=True)
    assert writer.option("checkpointLocation", f"{folder}-progress").start().awaitTermination(120)
    expected = np.delete(IMAGES, 3, 0)[:, ::-1].reshape(59, -1) / 255
    np.testing.assert_allclose(
        [row.all.toArray() for row in spark.table("streamed").orderBy("id").collect()],
        expected,
        1e-6,
    )
    monkeypatch.delattr(F, "arrow_udf", raising=False)  # As in Spark 4.0.
    np.testing.assert_allclose(
        [row.features for row in stage.transform(broken).orderBy("id").collect()], expected, 1e-6
    )
    with pytest.raises(Exception, match=r'record "3": it has no image.*onBadRecord="skip"'):
        stage.setOnBadRecord("fail").transform(broken).collect()


def test_odd_columns_validation_and_checkpoints(rows):
    # The last of nine held-out rows is wrong, and would fill a batch of its own.
    label = F.when(F.col("id") == 8, (F.col("label") + 1) % 3).otherwise(F.col("label"))
    frame = rows.select(
        F.col("content").alias("encoded"), label.alias("a.`b"), (F.col("id") < 9).alias("height")
    )
    classifier = ImageClassifier(
        model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        inputCol="encoded",
        labelCol="a.`b",
        validationIndicatorCol="height",
        imageSize=8,
        batchSize=8,
        epochs=3,
        learningRate=0.02,
        checkpointDir="checkpoints",
    )
    model = classifier.fit(frame)
    scored = model.transform(frame)
    assert scored.columns[:-3] == frame.columns
    held = scored.where("height").collect()
    loss = -np.mean([np.log(row.probability[row[1]]) for row in held])
    assert model.history[-1]["validation"]["loss"] == [pytest.approx(loss, 1e-4)]

    def name(stage, data):
        return _run_name(stage, _split(stage, data), {"data": "encoded", "label": "a.`b"})

    (own,) = os.listdir("checkpoints")
    assert name(classifier.copy().setTimeout(9), frame.repartition(2)) == own
    assert name(classifier.copy().setLearningRate(0.5), frame) != own
    assert name(classifier, frame.withColumn("a.`b", F.lit(1))) != own


def test_a_file_as_long_as_its_pixels_is_still_a_file(spark):
    file = png(np.full((3, 8, 8), 255, np.uint8)).ljust(192, b"\0")
    frame = spark.createDataFrame([(file,)], "content binary").coalesce(1)
    found = ImageFeaturizer(model=nn.Flatten(), imageSize=8).transform(frame).first()
    np.testing.assert_allclose(found.features, np.ones(192), 1e-6)


def test_mistakes(rows, monkeypatch):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert 'Did you mean "epochs"?' in refusal(ImageClassifier, epoch=3)
    assert "batchSize must be a whole number" in refusal(ImageClassifier, batchSize=0)
    assert "epochs must be a number above 0" in refusal(ImageClassifier, epochs=0)
    assert TorchEstimator(inputCols=[" a"]).getInputCols() == [" a"]
    assert "fit takes a Spark DataFrame" in refusal(ImageClassifier().fit, [])
    for options, expected in (
        ({"model": "microsoft/resnet-18"}, 'write "hf:microsoft/resnet-18"'),
        ({"model": None}, "give a model"),
        ({"imageSize": 9}, "given images of 3 x 9 x 9"),
        ({"labelCol": "lable"}, 'Did you mean "label"?'),
        ({"labelCol": "content"}, "Cast it to a string"),
        ({"inputCol": "name"}, "is string, not an image"),
        ({"patience": 1}, "needs a validationIndicatorCol"),
        ({"frozenLayers": ["7"]}, 'no submodule "7"'),
        ({"model": "hf:absent/"}, "cannot load the image model"),
    ):
        assert expected in refusal(
            ImageClassifier(**{"model": linear, "imageSize": 8} | options).fit, rows
        )
    monkeypatch.setitem(sys.modules, "timm", None)
    assert 'pip install ".[timm]"' in refusal(
        ImageFeaturizer(model="timm:resnet18").transform, rows
    )
    assert 'a column "id" already' in refusal(
        ImageFeaturizer(model=linear, imageSize=8, outputCol="id").transform, rows
    )
    assert "Use TorchModel.load" in refusal(
        ImageClassifierModel.load, str(FIXTURES / "version_1.stage")
    )
