"""What the tests have both a Connect client and a classic session do."""

import os
import signal
from pathlib import Path

import psutil
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator
from torch import nn

from sparkdl import (
    CaffeOnSpark,
    Config,
    DataSource,
    Search,
    SearchTrialSpec,
    Shards,
    TrainTrialSpec,
)
from sparkdl.errors import Stopped
from sparkdl.ml import (
    ImageClassifier,
    TaskModel,
    TextClassifier,
    TextGenerator,
    TorchEstimator,
)
from sparkdl.spark.file_access import file_access_of
from tests.cluster import tasks
from tests.data.streams.files import write_parquet
from tests.models.text.tiny import reviews
from tests.support import images_and_labels, png, refusal


def access_to_a_bucket(session):
    settings = {"endpoint": "http://127.0.0.1:1", "access.key": "id", "secret.key": "secret"}
    for name, value in settings.items():
        session.conf.set(f"fs.s3a.bucket.own.{name}", value)
    return file_access_of(session, "s3a://own/rows").s3


def numbers(session):
    return session.range(0, 64, 1, 3).selectExpr("id", "sin(id) x", "2 * sin(id) + 1 label")


def line():
    module = nn.Linear(1, 1)
    nn.init.zeros_(module.weight)
    nn.init.zeros_(module.bias)
    return module


def fit_torch_estimator(session):
    estimator = TorchEstimator(model=line(), inputCols=["x"], clusterSize=2, batchSize=8, epochs=2)
    model = Pipeline(stages=[estimator]).fit(numbers(session))
    return [row.prediction for row in model.transform(numbers(session)).orderBy("id").collect()]


def fit_image_classifier(session):
    images, labels = images_and_labels(24)
    rows = [(png(images[at]), "abc"[label], at % 4 == 0) for at, label in enumerate(labels)]
    frame = session.createDataFrame(rows, "content binary, label string, held boolean")
    model = ImageClassifier(
        model=lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3)),
        imageSize=8,
        clusterSize=2,
        batchSize=4,
        validationIndicatorCol="held",
        reportPath="report.html",
    ).fit(frame.repartition(3))
    assert "of 6 validation records" in Path("report.html").read_text()
    return model.labels, tasks.weights_of(model)


def fit_on_shards(session):
    images, labels = images_and_labels(24)
    for label in set(labels):
        path = Path(f"photos/label={'abc'[label]}/0.parquet")
        write_parquet(path, {"content": list(map(png, images[labels == label]))})
    model = ImageClassifier(
        model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        imageSize=8,
        clusterSize=2,
        batchSize=4,
    ).fit(Shards("photos"))
    return model.labels, tasks.weights_of(model)


def texts(session):
    rows = [tuple(row.values()) for row in reviews(16)]
    return session.createDataFrame(rows, "text string, label string")


def fit_text_classifier(session):
    model = TextClassifier(model="hf:bert", lora=2, batchSize=4).fit(texts(session))
    return model.labels, tasks.weights_of(model)


def fit_text_generator(session):
    stage = TextGenerator(model="hf:gpt", inputCol="text", labelCol="label", batchSize=4)
    return tasks.weights_of(stage.fit(texts(session)))


def cross_validate(session):
    estimator = TorchEstimator(model=line(), inputCols=["x"], clusterSize=2, batchSize=8)
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=[{estimator.learningRate: rate} for rate in (0.1, 0.01)],
        evaluator=RegressionEvaluator(),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
    )
    frame = numbers(session).selectExpr("*", "int(id % 2) fold")
    return [round(each, 6) for each in validator.fit(frame).avgMetrics]


def search(session):
    found = Search(
        session,
        tasks.make_estimator(epochs=1, clusterSize=1),
        data=tasks.make_baskets(session),
        space={"learningRate": {"choice": [0.001, 0.03]}},
        algorithm="grid",
        search=SearchTrialSpec(max_trial_count=2, max_parallel_trial_count=2),
        train=TrainTrialSpec(frequency=2),
        output=f"search-{os.getpid()}",
    ).run()
    return tasks.weights_of(found.bestModel)


def fit_and_look_around(session):
    """Returns the weights, the epochs in the history, and the ports that the client listens on."""
    ports = []

    def end_epoch(row):
        ports.extend(each for each in psutil.Process().net_connections() if each.status == "LISTEN")

    model = tasks.make_estimator(callbacks=[end_epoch]).fit(tasks.make_baskets(session))
    model.write().overwrite().save("model")
    epochs = [row["epoch"] for row in model.history if row["validation"]]
    return tasks.weights_of(TaskModel.load("model")), epochs, ports


def fit_until_interrupted(session):
    def end_epoch(row):
        if row["epoch"] == 3:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        tasks.fit(session, callbacks=[end_epoch], checkpointDir="checkpoints")
    except Stopped as stopped:
        return str(stopped)
    raise AssertionError("the fit has not stopped")


def fit_until_cancelled(session):
    session.addTag("mine")
    try:
        callback = lambda row: session.interruptTag("mine")  # noqa: E731
        return refusal(tasks.fit, session, callbacks=[callback], epochs=1000)
    finally:
        session.clearTags()


def save_pipeline(session, path):
    PipelineModel([TaskModel(task=tasks.Baskets(), inputCols=["items"])]).save(path)


def refusals(session):
    conf = Config(session, protoFile="solver.prototxt")
    source = DataSource(session).getSource(conf, True)
    return [
        refusal(source.makeRDD, session),
        refusal(CaffeOnSpark, session),
        refusal(tasks.fit, session, checkpointDir="viewfs://test/d/checkpoints"),
        refusal(save_pipeline, session, "viewfs://test/d/pipeline"),
        refusal(tasks.fit, session, clusterSize=3),
    ]
