"""TorchEstimator and TorchModel on Spark. What they decide is tested in tests/models/modules."""

import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from torch import nn

from sparkdl.ml import TorchEstimator, TorchModel
from sparkdl.ml.fitting import training_rows
from sparkdl.ml.number_columns import describe_columns
from tests.support import FIXTURES, refusal

FIRST_ID = 10**12


def test_names_ids_outputs_bad_rows_and_saving(spark):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.users = nn.Embedding(3, 3, sparse=True)
            self.words = nn.EmbeddingBag(5, 3)
            self.frozen = nn.Linear(3, 3)

        def forward(self, user, words=None, *, weight):
            scores = self.users(user.long().flatten() % 3) + self.words(words) * weight
            return {"scores": scores, "user": user, "other": self.frozen(scores)}

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.classes = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 1.0]))
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, outputs, labels):
            return self.classes(outputs["scores"] * self.scale.abs(), labels)

    rows = [(1.0, ([at % 5, 4],), FIRST_ID + at, float((at + 1) % 3)) for at in range(30)]
    rows[0] = (1.0, ([1, 2, 3],), FIRST_ID, 1.0)
    schema = "weight double, text struct<words: array<int>>, user long, label double"
    frame = spark.createDataFrame(rows, schema).repartition(2)
    start = Words()
    model = TorchEstimator(
        model=start,
        loss=Loss(),
        inputCols=["weight", "text.words", "user"],
        frozenLayers=["frozen"],
        optimizer="sgd",
        learningRate=0.3,
        epochs=30,
        onBadRecord="keep",
        clusterSize=2,
    ).fit(frame)
    assert type(model.module) is Words
    assert torch.equal(model.module.frozen.weight, start.frozen.weight)
    assert model.module.frozen.weight.requires_grad
    assert not torch.equal(model.module.users.weight, start.users.weight)
    scored = model.transform(frame)
    added = ["rawPrediction", "probability", "prediction", "prediction_user", "prediction_other"]
    assert scored.columns == [*frame.columns, *added, "error"]
    ragged, *found = scored.orderBy("user").collect()
    assert ragged.prediction is None
    assert 'the column "text.words" has an array of length 3' in ragged.error
    assert [row.prediction for row in found] == [row.label for row in found]
    assert [row.prediction_user for row in found] == [row.user for row in found]

    model.save("model")
    assert b"sparkdl" not in Path("model/module.pkl").read_bytes()
    loaded = TorchModel.load("model")
    assert list(loaded.history) == list(model.history) != []
    loaded.setParams(inputCols=["user", "weight", "text.words"], extraOutputCols=["", "more"])
    again = loaded.setOnBadRecord("skip").transform(frame).orderBy("user").collect()
    assert again[0].__fields__[-2:] == ["prediction", "more"]
    np.testing.assert_allclose(
        [[*row.probability, *row.more] for row in again],
        [[*row.probability, *row.prediction_other] for row in found],
        atol=1e-5,
    )


@pytest.mark.slow
def test_a_checkpoint_belongs_to_its_loss(spark):
    frame = spark.createDataFrame([(Vectors.dense([1.0]), 0.0)] * 4, ["features", "label"])

    def fit(target):
        stage = TorchEstimator(
            model=lambda: nn.Linear(1, 1),
            loss=lambda outputs, _: (outputs - target) ** 2,
            epochs=20,
            learningRate=0.5,
            checkpointDir="checkpoints",
        )
        return stage.fit(frame.coalesce(1)).module(torch.ones(1)).item()

    first = fit(100)
    assert fit(-100) < -3 < 3 < first
    assert fit(100) == first
    assert len(os.listdir("checkpoints")) == 2


@pytest.mark.slow
def test_any_module_and_loss_under_cross_validation(spark):
    values = np.random.RandomState(0).randn(200, 3).tolist()
    frame = spark.createDataFrame(
        [(a, [b, c], 2 * a - c + 1) for a, b, c in values], ["a", "rest", "label"]
    ).coalesce(2)
    TorchEstimator(
        model=nn.Linear(3, 1),
        loss=lambda y, t: (y - t).square(),
        inputCols=["a", "rest"],
        epochs=30,
    ).save("estimator")
    estimator = TorchEstimator.load("estimator")
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-5, 0.1]).build()
    tuned = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(),
        numFolds=2,
        parallelism=2,
    ).fit(frame)
    assert tuned.avgMetrics[1] < 0.2 < 1 < tuned.avgMetrics[0]
    assert tuned.bestModel.transform(frame).columns == [*frame.columns, "prediction"]


def test_only_numbers_that_float32_would_round_are_large(spark):
    exact = [0, 2**24, -(2**24), 2**24 + 2, 3 << 50, -(2**63), None]
    schema = "exact array<long>, int int, long long, negative array<long>, huge decimal(38)"
    row = (exact, 2**24 + 1, FIRST_ID, [1, -(2**24) - 1], Decimal(10**30))
    frame = spark.createDataFrame([row], schema).coalesce(1)
    with training_rows(TorchEstimator(), frame, {name: name for name in frame.columns}) as rows:
        columns = describe_columns(rows, rows.sample(1))
    assert [name for name, each in columns.items() if not each.has_large_numbers] == ["exact"]


def test_every_row_is_checked_before_the_training(spark):
    odd = (Decimal(FIRST_ID + 1), [[0], [7]], 0.5, True)
    usual = (Decimal(1 << 40), [[0], [None]], float("nan"), False)
    schema = "id decimal(20), classes array<array<int>>, `a.b` double, held boolean"
    frame = spark.createDataFrame([odd, *[usual] * 40], schema).coalesce(1)
    frame = frame.selectExpr("*", "1.0 x", "'a' text", "current_date() day", "double(null) none")
    per_position = nn.Sequential(nn.Linear(1, 6), nn.Unflatten(1, (3, 2, 1)))
    stage = TorchEstimator(
        model=nn.Linear(1, 1), inputCols=["x"], labelCol="x", validationIndicatorCol="held"
    )
    for params, expected in (
        ({"inputCols": ["id"]}, 'the column "id" has whole numbers above'),
        ({"model": per_position, "loss": "cross_entropy", "labelCol": "classes"}, "the label 7,"),
        ({"model": nn.Linear(1, 2), "loss": "cross_entropy", "labelCol": "a.b"}, "the label 0.5,"),
        ({"inputCols": ["none"]}, 'the column "none" has no values'),
        ({"inputCols": ["text"]}, "StringIndexer"),
        ({"inputCols": ["day"]}, 'the column "day" of inputCols is date'),
        ({"loss": "mes"}, 'Did you mean "mse"?'),
        ({"extraOutputCols": ["more"]}, "extraOutputCols names 1 column"),
    ):
        assert expected in refusal(stage.copy().setParams(**params).fit, frame)


def test_stages_of_both_versions_load_and_save_again(spark):
    frame = spark.createDataFrame([(1.0, 10)], ["a", "b"]).coalesce(1)
    TorchModel.load(FIXTURES / "version_1.stage").save("again")
    for folder in (FIXTURES / "version_1.stage", "again", FIXTURES / "version_2_module.stage"):
        model = TorchModel.load(folder)
        assert type(model.module) is nn.Linear
        assert model.transform(frame).first().asDict() == {"a": 1, "b": 10, "prediction": 35}
    assert b"sparkdl" not in Path("again/module.pkl").read_bytes()
    assert "must name 2 columns" in refusal(model.setInputCols(["a"]).transform, frame)
    assert "has no weights" in refusal(TorchModel().transform, frame)
