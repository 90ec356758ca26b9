"""What the classifiers find out about their labels on Spark, and the advice on mistaken types."""

import pytest
from pyspark.sql import functions as F

from sparkdl.ml import (
    ImageClassifier,
    TextClassifier,
    TextFeaturizer,
    TextGenerator,
    TorchEstimator,
)
from sparkdl.ml.fitting import training_rows
from sparkdl.models.targets.labels import Targets
from tests.support import refusal


def objective_of(frame, **params):
    stage = TextClassifier(**params)
    with training_rows(stage, frame, stage._label_columns(frame)) as rows:
        return stage._objective(rows)


def test_a_mistaken_type_gets_advice_that_fits_it(spark):
    schema = "review string, words array<string>, photo binary, stars int,"
    schema += "meta struct<n int, body string>"
    frame = spark.createDataFrame([], schema)
    text = {"model": "hf:absent"}
    cases = [
        (TextClassifier(inputCol="words", **text).fit, 'F.concat_ws(" ", "words")'),
        (
            TextClassifier(inputCol="review", pairCol="stars", **text).fit,
            '"stars" of pairCol is int',
        ),
        (TextFeaturizer(inputCol="photo", **text).transform, "use ImageClassifier"),
        (TextFeaturizer(inputCol="meta", **text).transform, 'such as "meta.body"'),
        (TextGenerator(inputCol="review", labelCol="stars", **text).fit, '"stars" of labelCol'),
        (TextClassifier(inputCol="review", labelCol="words", **text).fit, 'set task="multilabel"'),
        (
            TextClassifier(inputCol="review", labelCol="review", task="multilabel", **text).fit,
            'F.split("review", ",")',
        ),
        (ImageClassifier(inputCol="review", labelCol="stars", **text).fit, "use TextClassifier"),
        (ImageClassifier(inputCol="stars", labelCol="stars", **text).fit, "use TorchEstimator"),
        (TorchEstimator(inputCols=["review"], **text).fit, '"review" of inputCols is string'),
        (TorchEstimator(inputCols=["photo"], **text).fit, "use ImageClassifier"),
    ]
    for action, advice in cases:
        assert advice in refusal(action, frame)


@pytest.mark.slow
def test_balanced_weights_come_from_the_training_rows_and_their_weights(spark):
    rows = [("a", 1.0, False)] * 4 + [(" a", 2.0, False), ("b", 2.0, False), ("c", 3.0, True)]
    rows += [(None, 9.0, False), ("b", None, False), ("b", float("nan"), False)]
    frame = spark.createDataFrame(rows, "label string, w double, held boolean").repartition(3)
    params = {"weightCol": "w", "validationIndicatorCol": "held"}
    objective = objective_of(frame, classWeight="balanced", monitor="f1", **params)
    assert objective.class_weights == pytest.approx((8 / 12, 8 / 4, 1))
    assert objective.mean_weights == pytest.approx((8 / 6, 3))
    assert list(objective.metrics()) == ["f1"]
    numbers = spark.createDataFrame([(0.0,), (1.0,), (1.0,), (float("nan"),)], ["label"])
    assert objective_of(numbers, classWeight="balanced").class_weights == (1.5, 0.75)
    assert objective_of(frame, classWeight={"b": 5}).class_weights == (1, 5, 1)
    assert '"d", which is not a class' in refusal(objective_of, frame, classWeight={"d": 5})
    assert 'Did you mean "recall"' in refusal(objective_of, frame, monitor="recal", **params)


@pytest.mark.slow
def test_several_labels_are_read_by_their_type_and_never_guessed(spark):
    rows = [([0, 2], [1, 0, 1]), ([0], [1, 0, 0]), ([], [0, 0, 0]), ([1, 1], [0, 1, 0])]
    frame = spark.createDataFrame([*rows, (None, None)], "listed array<int>, flags array<int>")
    params = {"task": "multilabel", "classWeight": "balanced"}

    def with_label(name, kind):
        return frame.withColumn("label", F.col(name).cast(f"array<{kind}>"))

    for name, kind in [("listed", "int"), ("listed", "string"), ("flags", "boolean")]:
        objective = objective_of(with_label(name, kind), **params)
        assert objective.targets.count == 3
        assert objective.class_weights == (1, 3, 3)
    assert 'cast("array<boolean>")' in refusal(objective_of, with_label("flags", "int"), **params)
    assert 'cast("array<int>")' in refusal(objective_of, with_label("listed", "double"), **params)
    two_classes = spark.createDataFrame([([0.0],), ([1.0],), ([0.0, 1.0],)], ["label"])
    assert 'cast("array<int>")' in refusal(objective_of, two_classes, **params)
    found = objective_of(with_label("flags", "int"), task="regression").targets
    assert found == Targets("regression", 3, is_vector=True)


@pytest.mark.slow
def test_unused_class_numbers_and_a_taken_column_are_announced(spark, caplog):
    frame = spark.createDataFrame([(1, 0), (2, 0), (4, 0)], ["stars", "Prediction"])
    assert objective_of(frame, labelCol="stars").targets.count == 5
    assert '"stars" makes 5, though no row has 0, 3' in caplog.text
    assert 'has a column "prediction"' in caplog.text
