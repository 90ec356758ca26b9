"""Metrics, the best epoch, callbacks, and going on from a checkpoint."""

import os
import signal
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import torchmetrics
from torch import nn

from sparkdl import Task, Trainer
from sparkdl.engine.metrics import merge_states, scores_of, state_of
from sparkdl.errors import Stopped
from tests.engine.tasks import assert_same_state, differ
from tests.engine.test_trainer import TABLE, Noisy, fit
from tests.support import refusal

# Training pulls the one weight from 0 towards 5, and the validation rows want it at 1.
PULL = pa.table({"y": [5.0] * 4 + [1.0] * 3, "held": [False] * 4 + [True] * 3})


class Pull(Task):
    """Each epoch is one step, which adds 0.4 to the weight."""

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def optimizer(self, model, steps):
        return torch.optim.SGD(model.parameters(), 0.4)

    def loss(self, model, batch):
        return {"loss": (model.weight[0] - batch["y"]).abs().mean(), "weight": model.weight.sum()}

    def metrics(self):
        return {"above": torchmetrics.MeanAbsoluteError(), "plain": torchmetrics.MeanMetric()}

    def evaluate(self, model, batch, metrics):
        metrics["above"].update(model.weight[0].expand_as(batch["y"]), batch["y"] + 1)
        metrics["plain"].update(model.weight[0])


def pull(task=None, **params):
    trainer = Trainer(task or Pull(), **{"epochs": 8, "validationIndicatorCol": "held"} | params)
    return trainer.fit(PULL).weight.item(), trainer.history


@pytest.mark.parametrize(
    ("params", "best", "last"),
    [
        ({"monitor": "above"}, 5, 8),
        ({"monitor": "above", "patience": 2}, 5, 7),
        ({"monitor": "plain", "monitorMode": "max", "patience": 1}, 8, 8),
        ({"monitor": "weight", "monitorMode": "min", "patience": 3}, 1, 4),
    ],
)
def test_the_best_epoch_is_returned_and_reported(params, best, last):
    weight, history = pull(reportPath="r.html", **params)
    assert weight == pytest.approx(0.4 * best)
    assert (history.best["epoch"], history[-1]["epoch"]) == (best, last)
    assert history.best["validation"]["plain"] == pytest.approx([weight])
    assert f"at iteration {best}, whose model was kept" in Path("r.html").read_text()


def test_a_repeated_early_stop_returns_the_same_epoch_and_history():
    params = {"monitor": "above", "patience": 2, "checkpointDir": "kept"}
    weight, history = pull(**params)
    again, repeated = pull(**params)
    assert repeated.trainers[0]["batches"] == 0
    assert (again, list(repeated), repeated.best) == (weight, list(history), history.best)


def test_callbacks_see_each_epoch_and_can_stop_it():
    seen = []
    callbacks = [seen.append, lambda row: "text", lambda row: torch.tensor(row["epoch"]) >= 3]
    weight, history = pull(callbacks=callbacks)
    assert weight == pytest.approx(1.2)
    assert seen == list(history)
    assert seen[-1]["validation"]["loss"] == pytest.approx([0.2])


def test_evaluate_gets_the_batch_as_the_collate_made_it():
    class Consuming(Pull):
        def loss(self, model, batch):
            return super().loss(model, {"y": batch.pop("y").mul_(2)})

    _, history = pull(Consuming(), epochs=1)
    assert history[0]["validation"]["above"] == pytest.approx([1.6])


def test_a_plateau_scheduler_steps_with_the_validation():
    class Plateau(Pull):
        def optimizer(self, model, steps):
            optimizer = super().optimizer(model, steps)
            return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    _, history = pull(Plateau(), monitor="above")
    assert [row["rate"] for row in history] == pytest.approx([0.4] * 6 + [0.04, 0.004])
    assert 'has the mode "min"' in refusal(pull, Plateau(), monitor="plain", monitorMode="max")
    assert "Set validationIndicatorCol" in refusal(pull, Plateau(), validationIndicatorCol=None)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"monitor": "abov"}, 'Did you mean "above"?'),
        ({"monitor": "plain"}, "does not say whether higher is better"),
        ({"monitor": "wait", "monitorMode": "min"}, 'no such score. Did you mean "weight"?'),
        ({"monitorMode": "min"}, "means nothing without monitor"),
    ],
)
def test_a_score_that_cannot_be_watched_is_refused(params, expected):
    assert expected in refusal(pull, **params)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchmetrics.AUROC("binary"),
        lambda: torchmetrics.ConfusionMatrix("binary"),
        torchmetrics.PearsonCorrCoef,
        lambda: torchmetrics.MetricCollection(
            [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
        ),
    ],
)
def test_merged_metrics_equal_one_over_all_rows_though_a_trainer_has_none(make):
    torch.manual_seed(0)
    scores = torch.rand(30)
    labels = (torch.rand(30) < scores).long()
    if isinstance(make(), torchmetrics.PearsonCorrCoef):
        labels = labels.float()
    whole, *parts = (make() for _ in range(4))
    whole.update(scores, labels)
    for part, rows in ((0, slice(0, 9)), (0, slice(9, 21)), (1, slice(21, 30))):
        parts[part].update(scores[rows], labels[rows])
    merge_states(parts[0], [state_of(each) for each in parts])
    expected = scores_of("m", whole)
    assert scores_of("m", parts[0]) == {name: pytest.approx(expected[name]) for name in expected}


class Interrupted(Noisy):
    """Sends its process an interrupt at a step that the environment names."""

    def loss(self, model, batch):
        if model[1].num_batches_tracked == int(os.environ.get("INTERRUPT_AT", -1)):
            signal.raise_signal(signal.SIGINT)
        return super().loss(model, batch)


RUN = {"batchSize": 8, "epochs": 3, "validationIndicatorCol": "held", "monitor": "loss"}


def test_an_interrupted_fit_goes_on_to_the_unbroken_runs_bits(monkeypatch):
    unbroken = Trainer(Interrupted(), **RUN)
    expected = unbroken.fit(TABLE)
    with monkeypatch.context() as patch:
        patch.setenv("INTERRUPT_AT", "5")
        with pytest.raises(Stopped, match=r"Fit again to go on from .*kept/\w+/iteration-6\."):
            fit(Interrupted(), checkpointDir="kept", **RUN)
    resumed = Trainer(Interrupted(), checkpointDir="kept", **RUN)
    assert_same_state(resumed.fit(TABLE), expected, 0)
    assert resumed.history.trainers[0]["batches"] == 6
    for found, row in zip(resumed.history, unbroken.history, strict=True):
        assert (found["loss"], found["validation"]) == (row["loss"], row["validation"])
    assert {each.name for each in Path("kept").glob("*/*")} == {"iteration-8", "iteration-12"}


def test_a_checkpoint_belongs_to_its_code_weights_params_and_rows(capsys):
    def cell(loss="super().loss(model, batch)", bias=0.0):
        """The task as a notebook's cell defines it, each time under the same name."""
        names = {"Noisy": Noisy, "__name__": "__main__", "start": Noisy().model()}
        for each in names["start"].parameters():
            nn.init.constant_(each, 0.1 + bias)
        text = "class Mine(Noisy):\n def model(self): return start\n"
        exec(f"{text} def loss(self, model, batch): return {loss}", names)
        return names["Mine"]()

    first = fit(cell(), checkpointDir="kept")
    assert differ(fit(cell(loss="-super().loss(model, batch)"), checkpointDir="kept"), first)
    assert "Starting afresh" in capsys.readouterr().err
    assert differ(fit(cell(bias=0.1), checkpointDir="kept"), first)
    assert differ(fit(cell(), checkpointDir="kept", clipGradNorm=0.1), first)
    assert differ(fit(cell(), TABLE[::-1], checkpointDir="kept"), first)
    fit(cell(), checkpointDir="kept", logDir="log", callbacks=print)
    assert len(os.listdir("kept")) == 5
