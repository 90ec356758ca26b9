"""The text stages on Spark, with tiny models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.errors import PythonException
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MultilabelClassificationEvaluator
from pyspark.sql import functions as F

from sparkdl.ml import (
    TextClassifier,
    TextClassifierModel,
    TextFeaturizer,
    TextGenerator,
    TextGeneratorModel,
)
from sparkdl.models.text.embedding import TextEmbedding
from sparkdl.spark.compat import array_position
from tests.models.text.test_generation import PROMPTS, by_transformers
from tests.models.text.tiny import CHAT_TEMPLATE, GOOD, reviews, write_bert, write_gpt
from tests.support import FIXTURES, refusal

WITHOUT_SPARKDL = """
import json, sys
sys.modules["sparkdl"] = sys.modules["peft"] = None
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("out")
module = transformers.AutoModelForSequenceClassification.from_pretrained("out")
inputs = tokenizer(json.load(sys.stdin), padding=True, truncation=True, return_tensors="pt")
print(json.dumps([module.config.id2label, module(**inputs).logits.softmax(1).tolist()]))
"""


def frame_of(spark, count, seed=0):
    rows = [(number, *row.values()) for number, row in enumerate(reviews(count, seed))]
    frame = spark.createDataFrame(rows, "id long, review string, verdict string")
    return frame.withColumn("held", F.col("id") % 5 == 0).repartition(3)


def column_of(stage, frame, name):
    return [row[name] for row in sorted(stage.transform(frame).collect(), key=lambda row: row.id)]


def test_a_saved_classifier_gives_its_columns_and_marks_odd_texts(spark):
    model = TextClassifierModel.load(str(FIXTURES / "version_3_text.stage"))
    model.setParams(truncatedCol="cut", onBadRecord="keep")
    texts = ["good", "the film was bad", None, "", "a " * 100]
    frame = spark.createDataFrame(enumerate(texts), "id long, text string").coalesce(1)
    rows = model.transform(frame).collect()
    assert [row.predictedLabel for row in rows[:3]] == ["good", "bad", None]
    assert [row.cut for row in rows] == [False, False, None, False, True]
    assert rows[2].error == "its text is null."
    logits = model.module(**model.tokenizer("good", return_tensors="pt")).logits[0]
    np.testing.assert_allclose(rows[0].probability, logits.softmax(0).detach(), atol=1e-5)
    assert "would discard" in refusal(model.copy().setModel("hf:other").transform, frame)


def test_the_error_of_a_bad_row_has_the_users_name_for_its_column(spark):
    model = TextClassifierModel.load(str(FIXTURES / "version_3_text.stage")).setInputCol("review")
    frame = spark.createDataFrame([(None,)], "review string").coalesce(1)
    with pytest.raises(PythonException, match=r"\(review=None\): its text is null.\nTo leave out"):
        model.transform(frame).collect()


@pytest.mark.slow
def test_lora_on_two_trainers_goes_through_a_pipeline_and_out_of_sparkdl(spark):
    estimator = TextClassifier(
        model=f"hf:{write_bert('bert', width=32)}",
        inputCol="review",
        labelCol="verdict",
        lora=4,
        maxLength=10,
        learningRate=0.01,
        epochs=12,
        batchSize=16,
        clusterSize=2,
        validationIndicatorCol="held",
        monitor="f1",
        classWeight="balanced",
        saveAdapterOnly=True,
        reportPath="report.html",
    )
    mislabelled = spark.createDataFrame([(0, "<b> good great", "bad", True)])
    frame = frame_of(spark, 400).union(mislabelled)
    pipeline = Pipeline(stages=[estimator]).fit(frame)
    (model,) = pipeline.stages
    assert model.history.best["validation"]["f1"] > [0.9]
    report = Path("report.html").read_text()
    assert "of 81 validation records are right" in report
    assert "<small>&lt;b&gt; good great" in report
    unseen = frame_of(spark, 30, seed=1)
    probabilities = column_of(model, unseen, "probability")

    path = Path("pipeline").absolute()
    pipeline.save(str(path))
    assert [each.name for each in path.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    loaded = PipelineModel.load(str(path))
    assert column_of(loaded, unseen, "probability") == probabilities

    loaded.stages[0].savePretrained("out")
    texts = json.dumps([row["text"] for row in reviews(30, seed=1)])
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_SPARKDL], input=texts, text=True
    )
    names, theirs = json.loads(printed)
    assert names == {"0": "bad", "1": "good"}
    np.testing.assert_allclose(theirs, probabilities, atol=1e-5)
    assert "overwrite=True" in refusal(model.savePretrained, "out")
    (path / "config.json").write_text("{}")
    assert "holds no model" in refusal(model.savePretrained, "pipeline", overwrite=True)
    os.chdir("out")
    assert "would replace" in refusal(model.savePretrained, "../bert", overwrite=True)


@pytest.mark.slow
def test_several_labels_and_a_regression_over_pairs(spark):
    frame = frame_of(spark, 300)
    has_film = F.col("review").contains("film")
    tags = F.array_compact(F.array("verdict", F.when(has_film, "film")))
    frame = frame.withColumn("tags", tags)
    params = {"model": f"hf:{write_bert('bert', width=32)}", "learningRate": 0.005, "epochs": 30}
    params["clipGradNorm"] = 1
    model = TextClassifier(inputCol="review", labelCol="tags", task="multilabel", **params).fit(
        frame
    )
    assert model.labels == ["bad", "film", "good"]
    scored = model.transform(frame)
    assert scored.where(F.array_sort("tags") == F.col("predictedLabel")).count() > 270
    numbers = F.transform("tags", lambda tag: array_position(F.lit(model.labels), tag) - 1.0)
    evaluator = MultilabelClassificationEvaluator(metricName="microF1Measure")
    assert evaluator.evaluate(scored.withColumn("label", numbers)) > 0.9
    strict = model.transform(frame, {model.threshold: 1 - 1e-9})
    assert strict.where(F.size("prediction") > 0).count() == 0

    # Only the second text tells the number.
    pairs = frame.select("review", F.lit("the plot").alias("text"))
    pairs = pairs.withColumn("label", F.col("review").rlike("|".join(GOOD)).cast("int") * 2.5)
    scored = (
        TextClassifier(pairCol="review", task="regression", **params).fit(pairs).transform(pairs)
    )
    assert scored.columns == [*pairs.columns, "prediction"]
    assert scored.agg(F.mean(F.abs(F.col("prediction") - F.col("label")))).first()[0] < 0.3


@pytest.mark.slow
def test_a_featurizer_is_saved_with_its_model(spark):
    frame = frame_of(spark, 9)
    stage = TextFeaturizer(model=f"hf:{write_bert('bert')}", inputCol="review", pooling="cls")
    features = column_of(stage, frame, "features")
    assert stage.transform(frame).schema["features"].metadata == {"ml_attr": {"num_attrs": 16}}
    inputs = stage.tokenizer([row["text"] for row in reviews(9)], padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = stage.module.transformer(**inputs).last_hidden_state[:, 0]
    np.testing.assert_allclose(features, expected, atol=1e-5)
    stage.save("stage")
    Path("bert").rename("gone")
    arrays = column_of(TextFeaturizer.load("stage").setOutputType("array"), frame, "features")
    np.testing.assert_allclose(arrays, features, atol=1e-6)


@pytest.mark.parametrize(
    ("need_padding", "widths"), [(set(), [3, 3, 11, 4, 11, 4]), ({"bert"}, [3, 3, 11, 11, 11, 11])]
)
def test_a_featurizer_sorts_its_texts_unless_the_model_reads_its_padding(
    spark, monkeypatch, need_padding, widths
):
    monkeypatch.setattr("sparkdl.models.text.padding._NEED_PADDING", need_padding)

    class Widths(TextEmbedding):
        def predict(self, model, batch):
            outputs = super().predict(model, batch)
            mask = batch["inputs"]["attention_mask"]
            outputs["values"][:, 0] = mask.sum(1)
            outputs["values"][:, 1] = mask.shape[1]
            return outputs

    stage = TextFeaturizer(model=f"hf:{write_bert('bert')}", batchSize=2, outputType="array")
    stage._make_task = lambda: Widths(pretrained=stage._text_model.pretrained, max_length=32)
    words = [1, 1, 9, 2, 9, 2]
    frame = spark.createDataFrame([("good " * count,) for count in words], "text string")
    rows = stage.transform(frame.coalesce(1)).collect()
    assert [row.features[0] for row in rows] == [count + 2 for count in words]
    assert [row.features[1] for row in rows] == widths


@pytest.mark.slow
def test_a_generator_writes_before_and_after_a_fit(spark):
    folder = write_gpt("chat", chat_template=CHAT_TEMPLATE)
    rows = [(number, text, text[-1] * 3) for number, text in enumerate(PROMPTS)]
    frame = spark.createDataFrame(rows, "id long, question string, answer string")
    stage = TextGenerator(model=f"hf:{folder}", inputCol="question", labelCol="answer")
    stage.setParams(maxNewTokens=8, epochs=100, learningRate=0.02, clusterSize=2, lora=8)
    before = [by_transformers(folder, each) for each in PROMPTS]
    assert column_of(stage, frame, "generated") == before
    stage.fit(frame).save("stage")
    model = TextGeneratorModel.load("stage")
    answers = [answer for _, _, answer in rows]
    assert column_of(model, frame, "generated") == answers
    message = F.struct(F.lit("user").alias("role"), F.col("question").alias("content"))
    assert column_of(model, frame.withColumn("question", F.array(message)), "generated") == answers
    model.savePretrained("out")
    assert [by_transformers("out", each).strip() for each in PROMPTS] == answers
