"""A Spark application that fits, saves and loads stages in each folder that it is given."""

import sys

import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

from sparkdl.errors import SparkdlError
from sparkdl.ml import TorchEstimator, TorchModel


def predictions(model, frame):
    return [row.prediction for row in model.transform(frame).orderBy("id").collect()]


def check(spark, folder):
    columns = ["id", "sin(id) as a", "cos(id) as b", "2 * sin(id) - cos(id) as label"]
    spark.range(256, numPartitions=2).selectExpr(*columns).write.parquet(f"{folder}/rows")
    frame = spark.read.parquet(f"{folder}/rows")
    assembler = VectorAssembler(inputCols=["a", "b"], outputCol="features")
    epochs_seen = []

    def give_up_once(row):
        epochs_seen.append(row["epoch"])
        if len(epochs_seen) == 3:
            raise RuntimeError("given up on purpose")

    torch.manual_seed(0)
    estimator = TorchEstimator(
        model=torch.nn.Linear(2, 1),
        loss="mse",
        inputCols=["features"],
        epochs=6,
        batchSize=16,
        learningRate=0.2,
        checkpointDir=f"{folder}/checkpoints",
        callbacks=[give_up_once],
    )
    pipeline = Pipeline(stages=[assembler, estimator])
    try:
        pipeline.fit(frame)
    except SparkdlError as error:
        if "given up on purpose" not in str(error):
            raise
    fitted = pipeline.fit(frame)
    assert epochs_seen.count(epochs_seen[0]) == 1, f"it has started afresh: {epochs_seen}"
    expected = predictions(fitted, frame)
    labels = [row.label for row in frame.orderBy("id").collect()]
    error = torch.nn.functional.l1_loss(torch.tensor(expected), torch.tensor(labels))
    assert error < 0.2, f"the mean error is {error}"

    fitted.save(f"{folder}/pipeline")
    assert predictions(PipelineModel.load(f"{folder}/pipeline"), frame) == expected
    assembler.save(f"{folder}/stage")
    fitted.stages[-1].write().overwrite().save(f"{folder}/stage")
    assert predictions(TorchModel.load(f"{folder}/stage"), assembler.transform(frame)) == expected
    print(f"Checked {folder}, with a mean error of {error:.3f}.", flush=True)
    return expected


if __name__ == "__main__":
    with SparkSession.builder.getOrCreate() as session:
        first, *others = [check(session, folder) for folder in sys.argv[1:]]
    assert all(each == first for each in others), "the predictions depend on the file system"
