"""The search of an estimator of sparkdl.ml."""

import csv
import json
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
import torchmetrics
from pyspark.ml.classification import LogisticRegression
from pyspark.sql import functions as F
from torch import nn

from sparkdl import Config, Search, SearchTrialSpec, Task, TrainTrialSpec
from sparkdl.engine.fitting import TaskFit
from sparkdl.ml import (
    ImageClassifier,
    ImageClassifierModel,
    TaskEstimator,
    TaskModel,
    TextGenerator,
    TorchEstimator,
)
from sparkdl.ml.persistence import _Writer
from sparkdl.ml.targets import LearnsTargets
from sparkdl.report.history import History
from sparkdl.search.estimator_params import EstimatorCandidate
from sparkdl.search.results import as_table
from sparkdl.search.scores import ask_for_metric, choose_goal, final_score
from sparkdl.search.space import Space
from sparkdl.search.study import Study, TrialRow
from sparkdl.spark import classic_cluster
from tests.support import FIXTURES, images_and_labels, png, refusal, trainer_processes

RATES = {"learningRate": {"log": [0.01, 0.1]}}


class Line(Task):
    """It learns y = 2x + 1. The score `ids` tells which rows have validated."""

    def model(self):
        return nn.Linear(1, 1)

    def predict(self, model, batch):
        return {"estimate": model(batch["x"][:, None])[:, 0]}

    def loss(self, model, batch):
        errors = self.predict(model, batch)["estimate"] - batch["y"]
        return {"loss": errors.square().mean(), "ids": batch["x"].mean()}


class ScoredLine(Line):
    def metrics(self):
        return {
            "mae": torchmetrics.MeanAbsoluteError(),
            "r2": torchmetrics.R2Score(),
            "mean": torchmetrics.MeanMetric(),
        }


class SlowLine(Line):
    """An epoch takes minutes. The file `started` shows that one is under way."""

    def __init__(self):
        self.started = Path("started").absolute()

    def loss(self, model, batch):
        self.started.touch()
        time.sleep(5)
        return super().loss(model, batch)


def line(task=Line, **params):
    defaults = {"inputCols": ["x", "y"], "validationIndicatorCol": "held", "batchSize": 8}
    return TaskEstimator(task=task(), **defaults | params)


def classifier(**params):
    return ImageClassifier(validationIndicatorCol="held", **params)


def generator():
    return TextGenerator(validationIndicatorCol="held")


def regressor():
    columns = {"inputCols": ["x"], "labelCol": "y", "validationIndicatorCol": "held"}
    return TorchEstimator(model=partial(nn.Linear, 1, 1), **columns)


@pytest.fixture
def points(spark):
    x = F.col("id") / 32 - 1
    rows = spark.range(64, numPartitions=2)
    return rows.select(x.alias("x"), (2 * x + 1).alias("y"), (F.col("id") % 4 == 0).alias("held"))


def table():
    with Path("out/trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_all_trials_see_one_split_and_the_best_is_fitted_in_full(spark, points):
    coin = F.udf(lambda: time.time_ns() // 1000 % 3 == 0, "boolean").asNondeterministic()
    epochs = []
    estimator = line(reportPath="report.html", logDir="logs", callbacks=[epochs.append])
    search = Search(
        spark,
        estimator,
        "out",
        data=points.withColumn("held", coin()),
        space={
            "frozenLayers": {"choice": [[], ["weight"], ["nothing"]]},
            "learningRate": {"choice": [0.2]},
        },
        algorithm="grid",
        search=SearchTrialSpec(3, 2, settings={"epochs": 2}),
        train=TrainTrialSpec(settings={"epochs": 12, "clusterSize": 2}),
    ).run()

    states = {(row["stage"], row["frozenLayers"]): row["state"] for row in table()}
    assert states == {
        ("search", "[]"): "complete",
        ("search", '["weight"]'): "complete",
        ("search", '["nothing"]'): "failed",
        ("train", "[]"): "complete",
    }
    assert len(epochs) == 2 + 2 + 12
    ids = [row["validation"]["ids"][0] for row in epochs]
    assert ids == pytest.approx([ids[0]] * len(ids), abs=1e-6)

    model = search.bestModel
    assert search.best["frozenLayers"] == []
    assert search.best["loss"] == model.history[-1]["validation"]["loss"][0] < 0.3
    assert len(model.history.trainers) == 2
    assert model.transform(points).where("abs(estimate - y) > 1").count() == 0
    assert torch.equal(TaskModel.load("out/best").module.weight, model.module.weight)
    assert search.trials().where("state = 'complete'").count() == 3
    assert Path("out/trials.png").exists()

    names = {f"{row['stage']}-{row['trial']}" for row in table() if row["state"] == "complete"}
    assert {path.name for path in Path("logs").iterdir()} >= names
    assert {path.name for path in Path().glob("*.html")} == {f"report-{n}.html" for n in names}
    assert [path.name for path in Path("out/trials").glob("*/*")] == ["model"]
    assert (estimator.getLogDir(), estimator.getCallbacks()) == ("logs", [epochs.append])


@pytest.mark.slow
def test_build_makes_the_model_of_an_image_classifier_that_is_ranked_by_f1(spark):
    weights = []

    def build(trial):
        width = trial.suggest_int("width", 5, 9)
        module = nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.Linear(width, 3))
        weights.append(module[1].weight.clone())
        return {"model": module}

    images, labels = images_and_labels(40)
    values = [(png(images[at]), int(labels[at]), at % 4 == 0) for at in range(40)]
    rows = spark.createDataFrame(values, "content binary, label int, held boolean").coalesce(1)
    output = "viewfs://test/d/classifiers"
    options = {"data": rows, "build": build, "metric": "f1", "search": SearchTrialSpec(1)}
    search = Search(spark, classifier(imageSize=8), output, **options).run()
    model = ImageClassifierModel.load(f"{output}/best")
    assert model.history[-1]["validation"]["f1"] == [search.best["f1"]]
    assert len(weights) == 2
    assert torch.equal(*weights)
    assert (search.best["width"], 192) in [each.shape for each in model.module.parameters()]


@pytest.mark.slow
def test_the_pruner_ends_a_trial_that_is_behind(spark, points):
    epochs = []
    search = Search(
        spark,
        line(callbacks=[epochs.append]),
        "out",
        data=points,
        build=lambda trial: {"learningRate": 0 if trial.number == 4 else 0.1},
        pruner="median",
        search=SearchTrialSpec(5, settings={"epochs": 3}),
    )
    # The pruner needs four finished trials, which need not be real fits.
    for _ in range(4):
        trial = search._study.ask()
        trial.report(0.001, 1)
        search._study.tell(trial, "complete", 0.001)
    search.run()
    assert table()[4]["message"] == "it was behind the median after epoch 1."
    assert [row["state"] for row in table()[4:]] == ["pruned", "complete"]
    assert [row["epoch"] for row in epochs] == [1, 1]


@pytest.mark.slow
def test_an_interrupt_ends_a_fit_within_its_epoch(spark, points):
    interrupted = []

    def interrupt():
        deadline = time.monotonic() + 200
        while not Path("started").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        interrupted.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    estimator = line(SlowLine, batchSize=1)
    search = Search(spark, estimator, "out", data=points, space=RATES, search=SearchTrialSpec(2))
    # Spark's own handler cancels all jobs, which would hide whether the search ends its fits.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            search.run()
    finally:
        signal.signal(signal.SIGINT, former)
    assert time.monotonic() - interrupted[0] < 30
    assert (table(), trainer_processes()) == ([], {})


@pytest.mark.slow
def test_an_interrupted_train_trial_goes_on_from_its_last_epoch(spark, points):
    epochs = []

    def interrupt_once(row):
        epochs.append(row["epoch"])
        if epochs == [1, 1, 2, 3]:
            raise KeyboardInterrupt

    def search():
        options = {"search": SearchTrialSpec(1), "train": TrainTrialSpec(settings={"epochs": 4})}
        estimator = line(callbacks=[interrupt_once])
        return Search(spark, estimator, "out", data=points, space=RATES, **options)

    with pytest.raises(KeyboardInterrupt):
        search().run()
    assert "Run the search first" in refusal(getattr, search(), "bestModel")
    assert search().run().bestModel.history[-1]["epoch"] == 4
    assert epochs[4:] in ([2, 3, 4], [3, 4])


@pytest.mark.slow
def test_a_score_that_the_fit_lacks_ends_the_search_at_its_first_validation(spark, points):
    epochs = []
    estimator = line(epochs=3, callbacks=[epochs.append])
    options = {"data": points, "space": RATES, "goal": "minimize", "search": SearchTrialSpec(4)}
    search = Search(spark, estimator, "out", metric="idz", **options)
    assert 'no such score. Did you mean "ids"?' in refusal(search.run)
    assert not epochs
    Search(spark, estimator, "out", metric="ids", **options)


@pytest.mark.slow
def test_a_train_trial_keeps_its_checkpoints_until_the_journal_has_it(spark, points, monkeypatch):
    epochs = []
    record = Study.save_train_trial

    def search():
        options = {"search": SearchTrialSpec(1), "train": TrainTrialSpec(settings={"epochs": 3})}
        estimator = line(callbacks=[epochs.append])
        return Search(spark, estimator, "out", data=points, space=RATES, **options)

    def fill_disk(*_):
        raise OSError("no room")

    def interrupt_at_the_end(study, row):
        if row.state == "complete":
            raise KeyboardInterrupt
        record(study, row)

    with monkeypatch.context() as patch:
        patch.setattr(_Writer, "save", fill_disk)
        assert "(no room). Its checkpoints are kept" in refusal(search().run)
    epochs.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Study, "save_train_trial", interrupt_at_the_end)
        with pytest.raises(KeyboardInterrupt):
            search().run()
    assert search().run().bestModel.history[-1]["epoch"] == 3
    assert all(row["epoch"] == 3 for row in epochs)
    assert not Path("out/trials/train-0/checkpoints").exists()


def prepare(search, number=0, stage="search"):
    """Returns the estimator that the trial would fit."""
    trial = optuna.trial.FixedTrial({}, number)
    return search._subject.trials.prepare(trial, stage).run.args[0]


@pytest.mark.slow
def test_build_may_not_change_the_loss_that_ranks_the_trials(spark, points):
    options = {"data": points, "build": lambda _: {"loss": "l1"}, "search": SearchTrialSpec(2)}
    assert 'another "loss" have' in refusal(Search(spark, regressor(), "out", **options).run)
    assert prepare(Search(spark, classifier(), "out", metric="f1", **options)).getLoss() == "l1"

    tasks = [Line(), ScoredLine(), SlowLine()]
    options["build"] = lambda trial: {"task": tasks[trial.number]}
    search = Search(spark, line(), "out", **options)
    prepare(search, 0)
    prepare(search, 1)
    assert "compared: Line.loss and SlowLine.loss" in refusal(prepare, search, 2)


@pytest.mark.slow
def test_build_may_give_the_epochs_that_the_pruner_needs(spark, points):
    options = {"data": points, "pruner": "median", "search": SearchTrialSpec(2)}
    search = Search(spark, line(), "out", build=lambda _: {"epochs": 3}, **options)
    assert prepare(search).getEpochs() == 3
    search = Search(spark, line(), "out", build=lambda _: {"seed": 3}, **options)
    assert "these have only one" in refusal(search.run)


@pytest.mark.slow
def test_a_setting_may_be_a_dict(spark, points):
    train = TrainTrialSpec(settings={"classWeight": {"a": 2}})
    options = {"data": points, "build": lambda _: {}, "search": SearchTrialSpec(2), "train": train}
    search = Search(spark, classifier(), "out", **options)
    assert prepare(search, stage="train").getClassWeight() == {"a": 2}


@pytest.mark.slow
def test_parallel_trials_share_the_cores(spark, points, monkeypatch):
    shares = []

    def note_share(_, gang):
        shares.append(gang.layout.cores)
        raise ValueError

    monkeypatch.setattr(classic_cluster, "usable_cores", lambda: 12)
    monkeypatch.setattr(TaskFit, "run_on", note_share)
    specs = {"search": SearchTrialSpec(3, 3, 3)}
    refusal(Search(spark, line(), "out", data=points, space=RATES, **specs).run)
    assert shares == [4, 4, 4]


@pytest.mark.slow
def test_best_has_both_a_parameter_and_the_metric_of_one_name(spark, points):
    space = {"seed": {"choice": [7]}}
    options = {"metric": "seed", "goal": "minimize", "search": SearchTrialSpec(1)}
    search = Search(spark, line(), "out", data=points, space=space, **options)
    search._study.save_train_trial(TrialRow(0, "train", "complete", {"seed": 7}, 0.5))
    assert (search.best["param_seed"], search.best["seed"]) == (7, 0.5)
    assert tuple(search.trials().select("param_seed", "seed").first()) == (7, 0.5)


@pytest.mark.parametrize(
    ("keys", "metric", "expected"),
    [
        (["solver.base_lr"], "loss", ["solver.base_lr", "loss"]),
        (["loss", "State"], "loss", ["param_loss", "param_State", "loss"]),
        (["loss", "param_loss"], "loss", ["param_param_loss", "param_loss", "loss"]),
        (["width"], "seconds", ["width", "metric_seconds"]),
    ],
)
def test_no_two_columns_have_one_name(keys, metric, expected):
    header, _ = as_table([TrialRow(0, "search", "complete", dict.fromkeys(keys))], metric)
    assert header == ["trial", "stage", "state", *expected, "seconds", "message"]


def saved_search(spark, data, kind=TorchEstimator, **params):
    """The search of which version_2.journal holds the search trials."""
    defaults = {"inputCols": ["x"], "validationIndicatorCol": "held", "learningRate": 0.2}
    if kind is TorchEstimator:
        defaults |= {"model": partial(nn.Linear, 1, 1), "labelCol": "y"}
    space = {"frozenLayers": {"choice": [["bias"], ["weight"]]}}
    options = {"data": data, "space": space, "algorithm": "grid", "search": SearchTrialSpec(2)}
    return Search(spark, kind(**defaults | params), "out", **options)


@pytest.mark.slow
def test_a_journal_of_version_2_goes_on_with_the_same_rows_and_params_alone(spark, points):
    Path("out").mkdir()
    shutil.copy(FIXTURES / "version_2.journal", "out/study.journal")
    stored = spark.sparkContext._jsc.getPersistentRDDs
    stored_before = set(stored())
    other_split = points.withColumn("held", F.col("x") > 0.5)
    assert "another DataFrame, whose" in refusal(saved_search, spark, other_split)
    assert "another Param seed, whose" in refusal(saved_search, spark, points, seed=1)
    wider = partial(nn.Linear, 1, 2)
    assert "another Param model, whose" in refusal(saved_search, spark, points, model=wider)
    assert "another estimator" in refusal(saved_search, spark, points, TaskEstimator, task=Line())
    assert "validat" in refusal(saved_search, spark, points.where("not held"))

    epochs = []
    reordered = points.select("y", "held", "x").repartition(3)
    search = saved_search(spark, reordered, timeout=200, callbacks=[epochs.append]).run()
    assert (len(epochs), search.best["frozenLayers"]) == (1, ["bias"])
    assert set(stored()) <= stored_before


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"space": {"learningrate": {"log": [1, 2]}}}, 'Did you mean "learningRate"?'),
        ({"space": {"optimizer": {"choice": ["adam", "sdg"]}}}, "sdg"),
        ({"space": {"task": {"choice": [Line()]}}}, "Other values need build"),
        ({"space": {"validationIndicatorCol": {"choice": ["held"]}}}, "on the same rows"),
        ({"train": TrainTrialSpec(settings={"epoch": 2})}, "train trials: TaskEstimator has no"),
        ({"train": TrainTrialSpec(settings={"monitorMode": "min"})}, "nothing without monitor"),
        ({"metric": "los"}, 'Did you mean "loss"?'),
        ({"goal": "maximize"}, '"loss" is best at its lowest'),
        ({"max_parameters": 10}, "max_parameters is only for a Caffe solver"),
        ({"max_latency_ms": 10}, "max_latency_ms is only for a Caffe solver"),
        ({"pruner": "median"}, "these have only one"),
        ({"data": None}, "Give it as data"),
        ({"data": [1]}, "takes a Spark DataFrame"),
        ({"conf": line(validationIndicatorCol=None)}, "Set the estimator's validationIndicatorCol"),
        ({"conf": line(inputCols=["xx"])}, 'inputCols: the data has no column "xx"'),
        ({"conf": classifier(), "metric": "mse", "goal": "minimize"}, "is not a score of this"),
        ({"conf": classifier(), "space": {"labelSmoothing": {"choice": [0]}}}, "be compared"),
        ({"conf": classifier(), "space": {"task": {"choice": ["regression"]}}}, "be compared"),
        ({"conf": regressor(), "space": {"labelCol": {"choice": ["x", "y"]}}}, "be compared"),
        ({"conf": generator(), "space": {"model": {"choice": ["hf:a", "hf:b"]}}}, "be compared"),
        ({"conf": generator(), "space": {"maxLength": {"int": [8, 64]}}}, "be compared"),
        ({"space": {"inputCols": {"choice": [["x"], ["xx"], ["y"]]}}}, 'no column "xx"'),
        ({"conf": Config()}, "data is for an estimator"),
    ],
)
def test_a_mistake_is_named_before_the_rows_are_read(spark, options, expected):
    unreadable = spark.sql("select 1.0 x, raise_error('read') y, true held")
    defaults = {"conf": line(), "data": unreadable, "space": RATES, "search": SearchTrialSpec(2)}
    assert expected in refusal(Search, spark, output="out", **defaults | options)


def test_an_estimator_of_spark_itself_is_refused(spark):
    options = {"space": RATES, "search": SearchTrialSpec(2)}
    assert "not a LogisticRegression" in refusal(
        Search, spark, LogisticRegression(), "out", **options
    )


@pytest.mark.parametrize(
    ("estimator", "metric", "given", "expected"),
    [
        (line(), "loss", None, "minimize"),
        (line(ScoredLine), "mae", None, "minimize"),
        (line(ScoredLine, monitor="mae"), "r2", None, "maximize"),
        (line(monitor="ids", monitorMode="min"), "ids", None, "minimize"),
        (line(), "ids", "maximize", "maximize"),
        (classifier(), "accuracy", None, "maximize"),
        (classifier(), "f1", None, "maximize"),
        (LearnsTargets(task="regression", validationIndicatorCol="held"), "rmse", None, "minimize"),
    ],
)
def test_the_goal_follows_from_the_metric(estimator, metric, given, expected):
    ask_for_metric(estimator, metric)
    assert choose_goal(metric, given, [estimator]) == expected


def test_a_goal_is_never_guessed():
    assert "set goal to" in refusal(choose_goal, "ids", None, [line()])
    assert "whether higher is better" in refusal(choose_goal, "mean", None, [line(ScoredLine)])
    assert "best at its lowest" in refusal(choose_goal, "mae", "maximize", [line(ScoredLine)])
    opposed = [line(monitor="ids", monitorMode=mode) for mode in ("min", "max")]
    assert "one monitorMode" in refusal(choose_goal, "ids", None, opposed)


def test_the_score_is_that_of_the_epoch_that_was_kept():
    rows = [
        {"iteration": 1, "validation": {"f1": [0.9], "each": [1, 2], "odd": [0]}},
        {"iteration": 2, "validation": {"f1": [0.5], "each": [1, 2], "odd": [float("nan")]}},
    ]
    last = History.from_json({"rows": rows, "trainers": []})
    kept = History.from_json({"rows": rows, "trainers": [], "best": 1})
    assert (final_score(last, "f1"), final_score(kept, "f1")) == (0.5, 0.9)
    assert "needs one number" in refusal(final_score, last, "each")
    assert "its odd is nan" in refusal(final_score, last, "odd")


def test_draws_suit_their_params():
    choices = [None, [], ["a", "b"]]
    ranges = {"batchSize": {"log": [1, 64]}, "epochs": {"uniform": [1, 2]}}
    space = Space(ranges | {"frozenLayers": {"choice": choices}})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    draws = [space.draw(study.ask(), EstimatorCandidate(line())) for _ in range(12)]
    assert {(type(each["batchSize"]), type(each["epochs"])) for each in draws} == {(int, float)}
    assert {json.dumps(each["frozenLayers"]) for each in draws} == set(map(json.dumps, choices))
