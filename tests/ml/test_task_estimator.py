"""TaskEstimator on Spark. tests/engine has what needs no JVM."""

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import functions as F

from sparkdl.ml import TaskEstimator
from tests.engine.tasks import Recording, Regression
from tests.support import refusal


class Predicting(Regression):
    def predict(self, model, batch):
        return {"prediction": model(batch["x"])[:, 0]}


class RecordingAndPredicting(Recording):
    def predict(self, model, batch):
        return self.task.predict(model, batch)


def make_frame(spark, count=120):
    columns = ["id", "sin(id) a", "cos(3 * id) b", "sin(7 * id) c", "sin(id) - sin(7 * id) y"]
    return spark.range(0, count, 1, 5).selectExpr(*columns)


ASSEMBLER = {"inputCols": ["a", "b", "c"], "outputCol": "x"}


def test_a_shuffled_frame_is_split_once_and_the_fitted_pipeline_is_saved_whole(spark):
    frame = make_frame(spark).dropDuplicates().orderBy("y")
    frame = frame.withColumn(
        "held", F.expr("cast(reflect('java.lang.Math', 'random') as double) < 0.3")
    )
    task = RecordingAndPredicting(Predicting())
    epochs = []
    estimator = TaskEstimator(task=task, inputCols=["id", "x", "y"], clusterSize=2, batchSize=8)
    estimator.setParams(epochs=9, validationIndicatorCol="held", learningRate=0.05, monitor="loss")
    estimator.setCallbacks([lambda row: epochs.append(row["epoch"]) or row["epoch"] == 6])
    pipeline = Pipeline(stages=[VectorAssembler(**ASSEMBLER), estimator]).fit(frame)
    assert epochs == [1, 2, 3, 4, 5, 6]
    trained, validated = (
        [each for batches in task.batches(kind) for ids in batches for each in ids]
        for kind in ("train", "validation")
    )
    assert sorted(trained + validated) == sorted(list(range(120)) * 6)
    assert not set(trained) & set(validated)
    assert [each["epochs"] for each in pipeline.stages[1].history.trainers] == [6, 6]

    pipeline.save(path := str(task.folder / "pipeline"))
    loaded = PipelineModel.load(path)
    best = loaded.stages[1].history.best
    assert best == pipeline.stages[1].history.best
    held = loaded.transform(make_frame(spark)).where(F.col("id").isin(validated))
    error = RegressionEvaluator(labelCol="y", metricName="mse").evaluate(held)
    assert best["validation"]["loss"] == pytest.approx([error], rel=1e-4)
    assert error < 0.1


@pytest.mark.slow
def test_cross_validation_chooses_between_params_and_is_saved(spark, tmp_path):
    frame = VectorAssembler(**ASSEMBLER).transform(make_frame(spark))
    estimator = TaskEstimator(task=Predicting(), inputCols=["x", "y"], epochs=10)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [0.0, 0.05]).build()
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(labelCol="y"),
        numFolds=2,
        parallelism=2,
    )
    fitted = validator.fit(frame)
    assert fitted.avgMetrics[1] < fitted.avgMetrics[0] / 2
    fitted.save(path := str(tmp_path / "validator"))
    loaded = CrossValidatorModel.load(path)
    assert loaded.transform(frame).collect() == fitted.transform(frame).collect()


def test_a_broken_predict_fails_before_the_training(spark):
    class Broken(Recording):
        def predict(self, model, batch):
            return {"one": model(batch["x"]).sum()}

    task = Broken(Regression())
    frame = VectorAssembler(**ASSEMBLER).transform(make_frame(spark))
    assert '"one"' in refusal(TaskEstimator(task=task, inputCols=["id", "x", "y"]).fit, frame)
    assert not task.batches()
