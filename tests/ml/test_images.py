"""The image stages on Spark. tests/models/vision has all that needs no JVM."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F
from torch import nn

from sparkdl import Net
from sparkdl.ml import (
    ImageClassifier,
    ImageClassifierModel,
    ImageFeaturizer,
)
from sparkdl.spark.compat import IS_SPARK_3
from tests.cli.test_tools import DEPLOY
from tests.models.vision.images import PHOTOS
from tests.models.vision.test_reduced_decoding import photo
from tests.support import FIXTURES, images_and_labels, make_solver, png, refusal, write_project

IMAGES, LABELS = images_and_labels(60)
NAMES = ["10", "9", "cat"]
SCHEMA = "id int, content binary, label int, name string, held boolean"
FRESH = """
import json
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
builder = SparkSession.builder.remote("local[2]").config("spark.ui.enabled", "false")
spark = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
rows = spark.read.parquet("rows")
model = PipelineModel.load("pipeline")
found = model.transform(rows).orderBy("id").collect()
stream = model.stages[0].transform(spark.readStream.schema(rows.schema).parquet("rows"))
stream.writeStream.format("memory").queryName("all").start().processAllAvailable()
assert spark.table("all").where("name = predictedLabel").count() == len(found)
print(json.dumps([[row.predictedLabel, *row.probability, *row.features] for row in found]))
"""


@pytest.fixture
def rows(spark):
    values = [
        (at, png(IMAGES[at]), int(label), NAMES[label], at % 4 == 0)
        for at, label in enumerate(LABELS)
    ]
    return spark.createDataFrame(values, SCHEMA).coalesce(2)


def test_reduced_decoding_is_off_by_default_and_is_saved_with_the_stage(spark):
    frame = spark.createDataFrame([(photo(),)], "content binary").coalesce(1)
    stage = ImageFeaturizer(model=nn.Identity(), imageSize=32, outputType="array")
    whole = np.array(stage.transform(frame).first().features)
    stage.setReducedDecoding(True)
    reduced = np.array(stage.transform(frame).first().features)
    assert 0 < np.abs(reduced - whole).mean() < 0.02
    stage.save("stage")
    assert ImageFeaturizer.load("stage").transform(frame).first().features == reduced.tolist()


def test_a_saved_stage_keeps_its_way_of_decoding_and_resizing(spark):
    folder = FIXTURES / "version_3_images"
    frame = spark.read.format("binaryFile").load(str(folder / "photo.jpg"))
    found = ImageFeaturizer.load(str(folder / "reduced")).transform(frame).first().features
    expected = json.loads((folder / "reduced.json").read_text())
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("given", [None, "true"])
def test_photos_from_parquet_are_not_gathered_on_the_heap_unless_the_user_says(spark, given):
    setting = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
    session = spark.newSession()
    if not session.conf.isModifiable(setting):
        pytest.skip("this Spark always passes rows singly")
    if given:
        session.conf.set(setting, given)
    path = str(Path("photos.parquet").absolute())
    pq.write_table(pa.table({"content": [photo()]}), path)
    found = ImageFeaturizer(model=nn.Identity(), imageSize=2).transform(session.read.parquet(path))
    plan = found._jdf.queryExecution().executedPlan().toString()
    _, its_input = plan.split("ArrowEvalPython")
    assert ("ColumnarToRow" in its_input) == (given is None)


def test_a_fit_and_its_model_take_reduced_decoding(spark):
    frame = spark.createDataFrame([(photo(), 0), (photo(mode="L"), 1)], "content binary, label int")
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    classifier = ImageClassifier(model=module, imageSize=8, epochs=1, clusterSize=1)
    whole = classifier.fit(frame)
    reduced = classifier.setReducedDecoding(True).fit(frame)
    assert not torch.equal(reduced.module[1].weight, whole.module[1].weight)
    assert (whole.getReducedDecoding(), reduced.getReducedDecoding()) == (False, True)


@pytest.mark.slow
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
    assert "100.0% of 15 validation records" in Path("report.html").read_text()
    module = fitted.stages[0].module
    assert type(module) is Local
    scores = module(torch.from_numpy(IMAGES[:, ::-1] / np.float32(255))).detach()
    np.testing.assert_allclose([row.rawPrediction for row in found], scores, atol=1e-4)

    fitted.save(str(Path("pipeline").absolute()))
    rows.write.parquet(str(Path("rows").absolute()))
    if IS_SPARK_3:
        pytest.skip("pyspark.ml works over Connect from Spark 4.0 on")
    pytest.importorskip("grpc_status", reason="needs the packages of pyspark[connect]")
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", FRESH], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    again = json.loads(done.stdout.splitlines()[-1])
    assert again == [[row.predictedLabel, *row.probability, *row.features] for row in found]


@pytest.mark.slow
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
    assert isinstance(model.module, Net)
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


@pytest.mark.slow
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
    processor = transformers.AutoImageProcessor.from_pretrained("hub")
    pixels = processor(photos, return_tensors="pt")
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
    kept = stage.copy().setOnBadRecord("keep").transform(broken).where("features is null")
    assert [(row.id, row.error[:15]) for row in kept.collect()] == [(3, "it has no image")]
    monkeypatch.delattr(F, "arrow_udf", raising=False)  # As in Spark 4.0.
    np.testing.assert_allclose(
        [row.features for row in stage.transform(broken).orderBy("id").collect()], expected, 1e-6
    )
    with pytest.raises(Exception, match=r"id='3'.*it has no image(.|\n)*onBadRecord=.skip"):
        stage.setOnBadRecord("fail").transform(broken).collect()


def test_odd_columns_validation_the_report_and_checkpoints(rows):
    # The last of nine held-out rows is wrong, and fills a batch of its own.
    label = F.when(F.col("id") == 8, (F.col("label") + 1) % 3).otherwise(F.col("label"))
    frame = rows.select(
        F.when(F.col("id") != 20, F.col("content")).alias("encoded"),
        F.when(F.col("id") != 21, label).alias("a.`b"),
        (F.col("id") < 9).alias("height"),
        F.concat(F.lit("photo"), "id").alias("path"),
    )
    classifier = ImageClassifier(
        model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        inputCol="encoded",
        labelCol="a.`b",
        validationIndicatorCol="height",
        monitor="accuracy",
        onBadRecord="skip",
        imageSize=8,
        batchSize=8,
        epochs=6,
        learningRate=0.02,
        checkpointDir="checkpoints",
        clusterSize=2,
    )
    model = classifier.copy().setReportPath("report.html").fit(frame)
    scored = model.transform(frame)
    assert scored.columns[:-3] == frame.columns
    held = scored.where("height").collect()
    loss = -np.mean([np.log(row.probability[row[1]]) for row in held])
    validations = [row["validation"] for row in model.history if row["validation"]]
    best = max(validations, key=lambda scores: scores["accuracy"])
    assert best == {"loss": [pytest.approx(loss, 1e-4)], "accuracy": [pytest.approx(8 / 9)]}
    report = Path("report.html").read_text()
    assert "88.9% of 9 validation records" in report
    assert report.count("<figure><img") == 1
    assert "<small>photo8</small>" in report

    # Neither the ids, the partitions nor the threads make it another fit.
    moved = frame.withColumn("path", F.expr("uuid()")).repartition(3)
    again = classifier.setParams(transform_thread_per_device=3).fit(moved)
    assert len(os.listdir("checkpoints")) == 1
    torch.testing.assert_close(again.module.state_dict(), model.module.state_dict())


@pytest.mark.slow
def test_every_kind_of_image_column_gives_the_same_pixels(spark):
    # The file is as long as its pixels would be.
    pixels = np.tile(np.uint8([10, 20, 30]), (8, 8, 1))
    pixels[0, 1] = 255
    file = png(pixels.transpose(2, 0, 1)).ljust(192, b"\0")
    assert len(file) == pixels.size
    raw = pixels.tobytes()
    columns = {
        "content binary": (file,),
        "image struct<bytes: binary, path: string>": ((file, "a.png"),),
        "image struct<origin: string, height: int, width: int, nChannels: int, data: binary>": (
            ("a.png", 8, 8, 3, raw),
        ),
        "data binary, channels int, height int, width int, encoded boolean": (raw, 3, 8, 8, False),
        "data array<float>, id int, id int": (list(map(float, raw)), 1, 2),
    }
    stage = ImageFeaturizer(model=nn.Flatten(), imageSize=8)
    expected = pixels.transpose(2, 0, 1)[::-1].ravel() / 255
    for schema, row in columns.items():
        found = stage.transform(spark.createDataFrame([row], schema).coalesce(1)).first()
        np.testing.assert_allclose(found.features, expected, 1e-6, err_msg=schema)


def test_stages_of_version_1_give_their_results_and_are_saved_again(spark):
    folder = FIXTURES / "version_1_images"
    expected = json.loads((folder / "expected.json").read_text())
    frame = spark.createDataFrame([(png(PHOTOS[0]),)], "content binary").coalesce(1)
    Pipeline(
        stages=[
            ImageClassifierModel.load(folder / "prototxt"),
            ImageFeaturizer.load(folder / "layer_features"),
        ]
    ).fit(frame).save(saved := str(Path("again").absolute()))
    found = PipelineModel.load(saved).transform(frame).first()
    np.testing.assert_allclose(found.rawPrediction, expected["prototxt"][0], rtol=1e-4)
    np.testing.assert_allclose(found.features, expected["layer_features"][0], atol=1e-5)
    assert found.predictedLabel == "abc"[np.argmax(expected["prototxt"][0])]


def test_mistakes(rows, monkeypatch):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert 'Did you mean "epochs"?' in refusal(ImageClassifier, epoch=3)
    assert "batchSize must be a whole number" in refusal(ImageClassifier, batchSize=0)
    assert "epochs must be a number above 0" in refusal(ImageClassifier, epochs=0)
    assert "fit takes a Spark DataFrame" in refusal(ImageClassifier().fit, [])
    for options, expected in (
        ({"model": "microsoft/resnet-18"}, 'write "hf:microsoft/resnet-18"'),
        ({"model": None}, "give a model"),
        ({"imageSize": 9}, "given images of 3 x 9 x 9"),
        ({"labelCol": "lable"}, 'Did you mean "label"?'),
        ({"labelCol": "content"}, "must be text or a whole number"),
        ({"inputCol": "name"}, "is string, but must be images"),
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
