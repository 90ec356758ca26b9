"""Fits inside runs of a real MLflow, whose store is a folder."""

import csv
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from sparkdl import Search, SearchTrialSpec, Trainer
from sparkdl.engine import outputs
from sparkdl.errors import SparkdlError
from sparkdl.report import mlflow_run, waiting
from sparkdl.report.mlflow_values import param_texts
from tests.engine.tasks import Regression, assert_same_state, make_table
from tests.launcher.launching import launch, write_script
from tests.support import images_and_labels, png

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")


@pytest.fixture
def mlflow(_no_telemetry, tmp_path, monkeypatch):
    """It is imported here, since that takes seconds which other tests need not spend."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DFS_TMP", str(tmp_path / "dfs"))
    import mlflow

    mlflow.set_tracking_uri(tmp_path / "mlruns")
    yield mlflow
    mlflow.set_tracking_uri(None)


@pytest.fixture
def plain_report(monkeypatch):
    """Drawing the curves takes most of a small fit's time."""
    monkeypatch.setattr(outputs, "render_report", lambda **_: b"A report")


def fit(task=None, **params):
    trainer = Trainer(task or Regression(), validationIndicatorCol="held", batchSize=10, **params)
    trainer.fit(make_table())
    return trainer.history


def data_of(mlflow, run):
    return mlflow.get_run(run.info.run_id).data


def curve(mlflow, run, key):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    return [(point.step, point.value) for point in points]


def losses(history):
    return [(row["iteration"], row["loss"]) for row in history]


def children(mlflow, run):
    query = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
    return mlflow.search_runs(filter_string=query, order_by=["start_time"], output_format="list")


def report_of(run):
    return Path(run.info.artifact_uri.removeprefix("file://"), "sparkdl", "report.html")


def test_a_launch_logs_its_settings_and_what_it_reports(mlflow):
    script = write_script("for step in (5, 6): context.report(step=step, loss=step + context.rank)")
    with mlflow.start_run() as run:
        launch(script, ["--fast"])
    params = data_of(mlflow, run).params
    assert (params["sparkdl.args"], params["sparkdl.clusterSize"]) == ("['--fast']", "2")
    assert curve(mlflow, run, "train/loss") == [(5, 5), (6, 6)]
    assert curve(mlflow, run, "train/rank1/loss") == [(5, 6), (6, 7)]


def test_a_fit_logs_its_params_curves_and_report(mlflow):
    with mlflow.start_run() as run:
        mlflow.log_param("epochs", "the user's own")
        history = fit(epochs=2, precision="fp32", inputCols=["x", "y"])
        mlflow.log_param("batchSize", "the user's own")
        assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
    params = data_of(mlflow, run).params
    assert params["sparkdl.estimator"] == "Trainer"
    assert params["sparkdl.task"] == "Regression"
    assert params["sparkdl.inputCols"] == "['x', 'y']"
    assert params["sparkdl.epochs"] == "2.0"
    assert params["sparkdl.optimizer"] == "adamw"
    assert params["sparkdl.precision"] == "fp32"
    for name in ("loss", "rate", "imagesPerSecond", "epoch"):
        expected = [(row["iteration"], row[name]) for row in history]
        assert curve(mlflow, run, f"train/{name}") == expected
    scores = [
        (row["iteration"], *row["validation"]["loss"]) for row in history if row["validation"]
    ]
    assert curve(mlflow, run, "validation/loss") == scores
    assert len(scores) == 2
    assert "<h2>Curves</h2>" in report_of(run).read_text()
    assert not children(mlflow, run)


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_metrics_arrive_while_the_fit_trains(mlflow):
    arrived = []

    def look(row):
        deadline = time.monotonic() + 10
        while not curve(mlflow, run, "validation/loss") and time.monotonic() < deadline:
            time.sleep(0.01)
        arrived.extend(step for step, _ in curve(mlflow, run, "validation/loss"))
        return True

    with mlflow.start_run() as run:
        fit(epochs=2, callbacks=[look], reportPath="report.html")
    assert arrived == [3]
    assert report_of(run).read_text() == Path("report.html").read_text()


class OddlyNamed(Regression):
    def loss(self, model, batch):
        logged = {"hit@5": 1, "hit#5": 2, "rate": 3, "../a//b": 4, "x" * 300: 5, "nan": math.nan}
        tensors = {name: torch.tensor(float(value)) for name, value in logged.items()}
        return {"loss": super().loss(model, batch), **tensors}


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_every_logged_value_gets_a_curve_of_its_own(mlflow):
    with mlflow.start_run() as run:
        history = fit(OddlyNamed())
    metrics = data_of(mlflow, run).metrics
    assert {metrics["train/hit_5"], metrics["train/hit_5_2"]} == {1, 2}
    assert metrics["train/rate"] == history[-1]["rate"]
    assert metrics["train/rate_2"] == 3
    assert metrics["validation/_/a/_/b"] == 4
    assert metrics["train/" + "x" * 234] == 5
    assert math.isnan(metrics["train/nan"])


def test_any_value_has_a_text_that_is_short_enough_and_always_the_same():
    class Unprintable:
        def __repr__(self):
            raise ValueError

    values = {
        "module": torch.nn.Linear(2, 1),
        "callbacks": [fit, partial(fit, 1), Regression(), Unprintable()],
        "long": list(range(5000)),
        "unset": None,
    }
    texts = param_texts(values)
    assert len(texts.pop("sparkdl.long")) == 6000
    assert texts == {
        "sparkdl.module": "Linear(in_features=2, out_features=1, bias=True)",
        "sparkdl.callbacks": "[fit, functools.partial(<function fit>, 1), Regression, Unprintable]",
    }


class Worsening(Regression):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return -loss if model.training else loss


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_the_kept_epochs_scores_are_told_from_the_last(mlflow):
    with mlflow.start_run() as run:
        history = fit(Worsening(), epochs=2, monitor="loss")
    assert curve(mlflow, run, "best/loss") == [(3, *history.best["validation"]["loss"])]
    assert curve(mlflow, run, "validation/loss")[-1][0] == 6


@pytest.mark.usefixtures("plain_report")
@pytest.mark.parametrize("in_a_new_process", [False, True])
@pytest.mark.slow
def test_a_second_fit_gets_a_child_run(mlflow, in_a_new_process):
    with mlflow.start_run() as run:
        first = fit(seed=1)
        if in_a_new_process:
            mlflow_run._taken_runs.clear()
        second = fit(seed=2)
    [child] = children(mlflow, run)
    assert data_of(mlflow, run).params["sparkdl.seed"] == "1"
    assert child.data.params["sparkdl.seed"] == "2"
    assert curve(mlflow, run, "train/loss") == losses(first)
    assert curve(mlflow, child, "train/loss") == losses(second)
    assert child.info.status == "FINISHED"
    assert report_of(child).exists()


@pytest.mark.usefixtures("plain_report")
@pytest.mark.parametrize(
    ("error", "raised", "status"),
    [(ValueError, SparkdlError, "FAILED"), (KeyboardInterrupt, KeyboardInterrupt, "KILLED")],
)
@pytest.mark.slow
def test_a_broken_fit_keeps_its_curves_apart_from_another_librarys(mlflow, error, raised, status):
    def fail(row):
        raise error

    with mlflow.start_run() as run:
        mlflow.log_metric("train/loss", 7)
        with pytest.raises(raised):
            fit(callbacks=[fail])
    [child] = children(mlflow, run)
    assert child.info.status == status
    assert len(curve(mlflow, child, "train/loss")) == 3
    assert curve(mlflow, run, "train/loss") == [(0, 7)]


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_a_fit_in_a_thread_gets_a_child_and_leaves_the_run_free(mlflow):
    with mlflow.start_run() as run, ThreadPoolExecutor(1) as pool:
        pool.submit(fit, seed=1).result()
        fit(seed=2)
    assert [each.data.params["sparkdl.seed"] for each in children(mlflow, run)] == ["1"]
    assert data_of(mlflow, run).params["sparkdl.seed"] == "2"


@pytest.mark.slow
def test_another_threads_run_is_not_guessed(mlflow, capsys):
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as pool:
        other.submit(mlflow.start_run).result()
        fit()
        assert "MLflow" not in capsys.readouterr().err
        with mlflow.start_run():
            pool.submit(fit).result()
        other.submit(mlflow.end_run).result()
    assert "several other threads have one" in capsys.readouterr().err
    assert [run.data.params for run in mlflow.search_runs(output_format="list")] == [{}, {}]


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_a_fit_that_goes_on_from_a_checkpoint_has_whole_curves(mlflow, capsys):
    def fail(row):
        assert row["epoch"] < 2

    with pytest.raises(SparkdlError):
        fit(epochs=3, checkpointDir="saved", callbacks=[fail])
    with mlflow.start_run() as run:
        history = fit(epochs=3, checkpointDir="saved", callbacks=[lambda row: None])
    assert "Resuming" in capsys.readouterr().err
    assert curve(mlflow, run, "train/loss") == losses(history)
    assert [step for step, _ in curve(mlflow, run, "validation/loss")] == [3, 6, 9]


@pytest.mark.slow
def test_without_matplotlib_only_the_report_is_missing(mlflow, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with mlflow.start_run() as run:
        history = fit()
    assert re.search('gets no report.*the extra "plots"', capsys.readouterr().err)
    assert curve(mlflow, run, "train/loss") == losses(history)
    assert not report_of(run).exists()


@pytest.fixture
def bad_server():
    """It refuses every request, and does so only while its event `answers` is set."""

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            server.answers.wait(60)
            self.send_error(403)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.answers = threading.Event()
        server.uri = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answers.set()
        server.shutdown()


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_a_server_that_hangs_and_then_fails_costs_only_warnings(
    mlflow, bad_server, monkeypatch, capsys, loader_threads
):
    monkeypatch.setattr(mlflow_run, "_WAIT_S", 0.05)
    trainer = Trainer(Regression(), epochs=3)
    expected = trainer.fit(make_table())
    store = mlflow.get_tracking_uri()
    with mlflow.start_run():
        mlflow.set_tracking_uri(bad_server.uri)
        model = trainer.fit(make_table())
        mlflow.set_tracking_uri(store)
    assert_same_state(model, expected, 0)
    shown = capsys.readouterr().err
    assert "They are sent in the background" in shown
    assert "did not take" not in shown

    bad_server.answers.set()
    assert not loader_threads()
    refused = re.findall(r"did not take this fit's (\w+) .*403", capsys.readouterr().err)
    assert refused == ["Params", "metrics", "report"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("no ink"), "report.html is not written. ValueError: no ink"),
        (KeyboardInterrupt(), "interrupted while it waited for the report"),
    ],
)
@pytest.mark.slow
def test_a_report_that_fails_does_not_cost_the_model(monkeypatch, capsys, error, expected):
    def fail(**_):
        raise error

    monkeypatch.setattr(outputs, "render_report", fail)
    try:
        assert fit(reportPath="report.html")
    except KeyboardInterrupt:
        pytest.fail("the interrupt ended the fit")
    assert expected in capsys.readouterr().err


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_a_long_wait_is_announced_and_an_interrupt_ends_only_the_wait(
    mlflow, monkeypatch, capsys, loader_threads
):
    returned = threading.Event()

    def hang(*_):
        time.sleep(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        returned.wait(10)

    monkeypatch.setattr(waiting, "_SILENT_S", 0.05)
    monkeypatch.setattr(mlflow_run.MlflowRun, "_end_child", hang)
    try:
        with mlflow.start_run():
            assert fit()
    except KeyboardInterrupt:
        pytest.fail("the interrupt ended the fit")
    finally:
        returned.set()
    shown = capsys.readouterr().err
    assert "Waiting for MLflow's tracking server. Interrupt to skip it." in shown
    assert "They are sent in the background" in shown
    assert not loader_threads()


@pytest.mark.slow
def test_mlflow_is_never_imported():
    code = (
        "import sys, sparkdl.ml\n"
        "from tests.engine.tasks import Regression, make_table\n"
        "sparkdl.Trainer(Regression()).fit(make_table())\n"
        "assert 'mlflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


class DyingOnce(Regression):
    def __init__(self):
        self.died = Path("died").absolute()
        self.steps = 0

    def loss(self, model, batch):
        self.steps += 1
        if self.steps == 6 and torch.distributed.get_rank() == 1 and not self.died.exists():
            self.died.touch()
            os._exit(1)
        return super().loss(model, batch)


@pytest.mark.slow
def test_a_restart_repeats_no_step(mlflow, capsys):
    with mlflow.start_run() as run:
        history = fit(DyingOnce(), devices=2, epochs=4)
    assert capsys.readouterr().err.count("Iteration 2/8") == 2
    assert curve(mlflow, run, "train/loss") == losses(history)


@pytest.fixture
def df(spark):
    rows = [(a / 4, b / 4, (a - b) / 4) for a in range(4) for b in range(4)]
    return spark.createDataFrame(rows, ["a", "b", "label"])


@pytest.mark.slow
def test_the_docs_example_logs_and_loads_a_pipeline(mlflow, df):
    code = re.search("```python\n(.*?)```", (ROOT / "docs" / "mlflow.md").read_text(), re.DOTALL)[1]
    names = {"df": df}
    exec(code, names)
    assert names["loaded"].transform(df).collect() == names["model"].transform(df).collect()
    run = mlflow.last_active_run()
    assert run.data.params["sparkdl.estimator"] == "TorchEstimator"
    assert run.data.params["sparkdl.loss"] == "mse"
    assert curve(mlflow, run, "train/loss") == losses(names["loaded"].stages[-1].history)
    assert report_of(run).exists()


@pytest.mark.slow
def test_a_validators_trials_are_children_beside_autolog(mlflow, df, capsys):
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.tuning import CrossValidator

    from sparkdl.ml import TorchEstimator

    estimator = TorchEstimator(
        model=torch.nn.Linear(2, 1), loss="mse", inputCols=["a", "b"], clusterSize=1
    )
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=[{estimator.seed: 1}, {estimator.seed: 2}],
        evaluator=RegressionEvaluator(),
        numFolds=2,
        parallelism=2,
    )
    mlflow.pyspark.ml.autolog(log_models=False, log_datasets=False)
    try:
        with mlflow.start_run() as run:
            best = validator.fit(df).bestModel
        # With no run active, autolog starts one, and logs the stage's Params under their names.
        estimator.fit(df)
    finally:
        mlflow.pyspark.ml.autolog(disable=True)
    trials = [each for each in children(mlflow, run) if "train/loss" in each.data.metrics]
    assert sorted(each.data.params["sparkdl.seed"] for each in trials) == ["1", "1", "2", "2"]
    assert curve(mlflow, run, "train/loss") == losses(best.history)
    assert {"loss", "sparkdl.loss"} <= set(mlflow.last_active_run().data.params)
    assert "did not take" not in capsys.readouterr().err


@pytest.mark.usefixtures("plain_report")
@pytest.mark.slow
def test_a_searchs_trials_are_children_named_as_in_its_table(mlflow, spark, df):
    from sparkdl.ml import TorchEstimator

    estimator = TorchEstimator(
        model=torch.nn.Linear(2, 1), inputCols=["a", "b"], validationIndicatorCol="held"
    )
    options = {"space": {"learningRate": {"log": [0.01, 0.1]}}, "search": SearchTrialSpec(2, 2)}
    with mlflow.start_run() as run:
        Search(spark, estimator, "out", data=df.withColumn("held", df.a > 0.5), **options).run()
    rows = csv.DictReader(Path("out/trials.csv").read_text().splitlines())
    expected = {f"{row['stage']}-{row['trial']}": float(row["loss"]) for row in rows}
    runs = children(mlflow, run)
    logged = {each.info.run_name: each.data.metrics["validation/loss"] for each in runs}
    assert logged == pytest.approx(expected)
    assert len(runs) == 3


@pytest.mark.slow
def test_a_classifiers_report_has_its_confusion_matrix(mlflow, spark):
    from sparkdl.ml import ImageClassifier

    images, labels = images_and_labels(24)
    values = [(png(images[at]), int(labels[at]), at % 4 == 0) for at in range(24)]
    rows = spark.createDataFrame(values, "content binary, label int, held boolean").coalesce(1)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    params = {"imageSize": 8, "validationIndicatorCol": "held", "clusterSize": 1}
    with mlflow.start_run() as run:
        ImageClassifier(model=module, **params).fit(rows)
    assert "<h2>Confusion matrix</h2>" in report_of(run).read_text()
