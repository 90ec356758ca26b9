"""Tasks on XLA's CPU device."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from sparkdl import Task, Trainer
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.prediction import TaskPredictor
from sparkdl.ml import TaskEstimator
from tests.engine.tasks import Regression, assert_same_state, make_table
from tests.models.text import test_classification, test_generation, tiny
from tests.xla.compilations import compilations, needs_xla

pytestmark = needs_xla


class Histories(Task):
    """It has ragged rows, tied weights, running statistics and a layer that it never uses."""

    def model(self):
        parts = {
            "table": nn.Embedding(20, 4),
            "norm": nn.BatchNorm1d(4),
            "scores": nn.Linear(4, 20),
        }
        parts["scores"].weight = parts["table"].weight
        return nn.ModuleDict({**parts, "unused": nn.Linear(2, 2)})

    def predict(self, model, batch):
        mask = batch["items_mask"][:, :, None]
        mean = (model["table"](batch["items"]) * mask).sum(1) / mask.sum(1)
        return {"scores": model["scores"](model["norm"](mean))}

    def loss(self, model, batch):
        loss = nn.functional.cross_entropy(self.predict(model, batch)["scores"], batch["next"])
        return {"loss": loss, "doubled": 2 * loss}


def histories(count):
    random = np.random.default_rng(0)
    items = [random.integers(20, size=random.integers(12, 31)).tolist() for _ in range(count)]
    held = np.arange(count) % 5 == 0
    return pa.table({"items": items, "next": [row[0] for row in items], "held": held})


@pytest.mark.parametrize(
    "settings",
    [{"accumulate": 2, "clipGradNorm": 0.5}, {"syncFrequency": "NBATCHES", "nbatches": 2}],
    ids=str,
)
def test_a_task_on_two_trainers_has_the_cpus_weights(settings):
    """One trainer has a row more, and so a batch more, than the other."""
    params = {"devices": 2, "epochs": 2, "batchSize": 6, "validationIndicatorCol": "held"}
    modules = {}
    losses = {}
    for accelerator in ("cpu", "xla"):
        trainer = Trainer(Histories(), accelerator=accelerator, **params, **settings)
        modules[accelerator] = trainer.fit(histories(64))
        losses[accelerator] = [row["loss"] for row in trainer.history]
    assert_same_state(modules["xla"], modules["cpu"], 1e-5)
    assert losses["xla"] == pytest.approx(losses["cpu"], rel=1e-4)


def test_an_estimator_fits_and_transforms_as_on_the_cpu(spark):
    frame = spark.createDataFrame(histories(37).to_pylist())
    scores = {}
    for accelerator in ("cpu", "xla"):
        estimator = TaskEstimator(
            task=Histories(), inputCols=["items", "next"], batchSize=8, accelerator=accelerator
        )
        rows = estimator.fit(frame).transform(frame).collect()
        scores[accelerator] = np.array([row.scores for row in rows])
    np.testing.assert_allclose(scores["xla"], scores["cpu"], atol=1e-4)


def compilations_by_epoch(task, table, **params):
    """Returns them with the module. The rate changes at every step."""
    counts = [compilations()]
    callbacks = [lambda _: counts.append(compilations())]
    trainer = Trainer(task, accelerator="xla", callbacks=callbacks, schedule="cosine", **params)
    module = trainer.fit(table)
    return np.diff(counts).tolist(), module


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_nothing_is_compiled_after_the_first_epoch(optimizer):
    """The last batch of each epoch is short, and the batches' longest rows differ."""
    params = {"epochs": 6, "batchSize": 16, "validationIndicatorCol": "held"}
    counts, _ = compilations_by_epoch(Histories(), histories(133), optimizer=optimizer, **params)
    assert counts[0] > 0
    assert counts[1:] == [0] * 5


@pytest.mark.parametrize("kind", ["classes", "completions"])
def test_texts_of_many_lengths_are_compiled_in_the_first_epoch_only(kind, tmp_path):
    random = np.random.default_rng(0)
    texts = ["good " * random.integers(7, 12) for _ in range(44)]
    if kind == "classes":
        task = test_classification.training_task(tiny.write_bert(tmp_path))
    else:
        task = test_generation.training_task(tiny.write_gpt(tmp_path))
    table = pa.table({"text": texts, "label": ["good", "bad"] * 22})
    params = {"epochs": 4, "batchSize": 3, "optimizer": "sgd"}
    counts, module = compilations_by_epoch(task, table, **params)
    assert counts[1:] == [0] * 3
    assert_same_state(module, Trainer(task, accelerator="cpu", **params).fit(table), 1e-4)


def test_short_batches_are_predicted_by_the_same_program():
    rows = histories(40).to_batches()[0]
    predictors = [
        TaskPredictor(TaskBundle(Histories()), Accelerator.of(each)) for each in ("cpu", "xla")
    ]
    schema = predictors[0].sample_types(rows, 16).schema

    def scores(predictor, count):
        found = predictor.predict([rows.slice(0, count)], schema, batch_size=16)
        return [row for each in found for row in each.outputs["scores"].to_pylist()]

    scores(predictors[1], 16)
    compiled = compilations()
    for count in (5, 11, 23, 40):
        on_cpu, on_xla = (scores(predictor, count) for predictor in predictors)
        assert len(on_xla) == count
        np.testing.assert_allclose(on_xla, on_cpu, atol=1e-5)
    assert compilations() == compiled


@pytest.mark.parametrize("first", ["cpu", "xla"])
def test_a_checkpoint_from_either_device_goes_on(first, capsys):
    def interrupt(row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    params = {"epochs": 4, "batchSize": 7, "learningRate": 0.02}
    expected = Trainer(Regression(), accelerator="cpu", **params).fit(make_table())
    params["checkpointDir"] = "checkpoints"
    with pytest.raises(KeyboardInterrupt):
        Trainer(Regression(), accelerator=first, callbacks=[interrupt], **params).fit(make_table())
    resumed = Trainer(Regression(), accelerator="xla", **params).fit(make_table())
    assert "Resuming" in capsys.readouterr().err
    assert_same_state(resumed, expected, 1e-5)


def test_draws_follow_the_seed():
    xla = Accelerator.of("xla")

    def draw(seed):
        xla.seed(seed)
        return torch.rand(4, device=xla.device).tolist()

    assert draw(1) == draw(1) != draw(2)
