"""Compares the Spark that scripts/check-spark-versions has put first with the environment's own.

The second one runs this file as a program.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest
import torch
from pyspark.ml import PipelineModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from torch import nn

from sparkdl import CaffeOnSpark, Config, DataSource, Task
from sparkdl.ml import ImageClassifier, TaskEstimator, TorchEstimator
from tests.support import FIXTURES, images_and_labels, memory_layer, png, write_project

ROOT = FIXTURES.parents[1]
#: The folder that this process has its pyspark from.
PACKAGES = str(Path(pyspark.__file__).parents[1])
PYTHON_PATH = os.environ.get("PYTHONPATH", "").split(os.pathsep)


def make_rows(spark):
    images, labels = images_and_labels(48)
    values = [(at, png(images[at]), int(label)) for at, label in enumerate(labels)]
    rows = spark.createDataFrame(values, "id long, content binary, label int")
    # The hash of each type has a say in the order of the rows.
    rows = rows.selectExpr(
        "*",
        "concat('é', label) name",
        "id % 4 = 0 held",
        "if(id = 1, -0.0d, id / 48) x",
        "cast(id / 8 as decimal(20, 3)) price",
        "timestamp_seconds(id) at",
        "if(id % 5 = 0, null, map('tags', array(id, null))) extra",
    )
    return rows.withColumn("vector", array_to_vector(F.array("x", F.lit(1.0))))


def make_estimators():
    """The classes are local, so that a saved stage holds them."""

    class Line(Task):
        def model(self):
            return nn.Linear(1, 1)

        def collate(self, rows, training):
            return {name: torch.tensor(rows[name].to_pylist()).float() for name in ("x", "label")}

        def loss(self, model, batch):
            return (model(batch["x"][:, None])[:, 0] - batch["label"]).square().mean()

        def predict(self, model, batch):
            scores = model(batch["x"][:, None])
            return {"scores": scores, "note": [str(len(each)) for each in scores]}

    outputs = T.StructType().add("scores", T.ArrayType(T.FloatType())).add("note", T.StringType())
    common = {"epochs": 2, "batchSize": 4, "clusterSize": 2, "validationIndicatorCol": "held"}
    return [
        TaskEstimator(
            task=Line(), inputCols=["x", "label", "at", "extra"], outputSchema=outputs, **common
        ),
        TorchEstimator(
            model=lambda: nn.Linear(3, 1),
            inputCols=["vector", "price"],
            labelCol="x",
            loss="mse",
            predictionCol="number",
            **common,
        ),
        ImageClassifier(
            model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
            imageSize=8,
            labelCol="name",
            classWeight="balanced",
            **common,
        ),
    ]


def fit_and_save(spark, folder):
    rows = make_rows(spark)
    PipelineModel([each.fit(rows) for each in make_estimators()]).save(f"{folder}/pipeline")
    conf = Config(spark, protoFile="solver.prototxt", modelPath=f"{folder}/net", clusterSize=2)
    CaffeOnSpark(spark).train(DataSource(spark).fromDataFrame(conf, rows, True))


def predictions(spark, folder):
    rows = make_rows(spark).coalesce(1)
    found = PipelineModel.load(f"{folder}/pipeline").transform(rows).orderBy("id").collect()
    return [
        [row.scores, row.note, row.number, row.predictedLabel, *row.probability] for row in found
    ]


def weights(folder):
    # A stage's folder begins with its place in the pipeline.
    paths = sorted(folder.glob("pipeline/stages/*/weights.safetensors"))
    assert len(paths) == 3
    return [path.read_bytes() for path in (*paths, folder / "net")]


@pytest.mark.skipif(PACKAGES not in PYTHON_PATH, reason="scripts/check-spark-versions runs it")
@pytest.mark.timeout(900)
def test_two_versions_fit_the_same_weights_and_load_each_others_stages(spark, tmp_path):
    write_project(memory_layer(transform="scale: 0.01"))
    fit_and_save(spark, tmp_path / "first")
    others = [each for each in PYTHON_PATH if each != PACKAGES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *others])}
    environment.pop("SPARK_HOME", None)
    done = subprocess.run(
        [sys.executable, "-m", "tests.spark.test_across_versions"],
        env=environment,
        capture_output=True,
        text=True,
    )
    if "UnsupportedClassVersionError" in done.stderr:
        pytest.skip("the environment's own Spark needs a newer Java")
    assert done.returncode == 0, done.stderr[-3000:]
    version, predicted_there = json.loads(done.stdout.splitlines()[-1])
    assert version != spark.version
    assert weights(tmp_path / "first") == weights(tmp_path / "second")
    assert predictions(spark, tmp_path / "second") == predicted_there


if __name__ == "__main__":
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.config("spark.sql.shuffle.partitions", "3").getOrCreate() as session:
        fit_and_save(session, Path.cwd() / "second")
        print(json.dumps([session.version, predictions(session, Path.cwd() / "first")]))
