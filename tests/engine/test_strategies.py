"""Tasks on three trainers, under every strategy."""

import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torchmetrics
from torch import nn

from sparkdl import Config, Task
from sparkdl.config.training import OPTIONS, TrainingOptions
from sparkdl.data.batching import BatchPlan
from sparkdl.data.shards import Shard
from sparkdl.engine.bundle import TaskBundle, build_for_loading
from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.engine.planning import rehearse
from sparkdl.engine.program import TaskRun
from sparkdl.engine.row_facts import RowFacts
from sparkdl.engine.trainer_shards import TrainerShards
from tests.engine.tasks import Recording, Regression, assert_same_state, make_table, plain_loop
from tests.engine.test_trainer import Noisy, Scheduled, with_nulls
from tests.ranks import SIZE
from tests.support import refusal

TABLE = make_table()


def _train(world, emit, job, training, validation, checkpoint, start):
    own_training, own_validation = (Shard.of(each[world.rank]) for each in (training, validation))
    shards = TrainerShards({world.rank: own_training}, {world.rank: own_validation})
    if start is None:
        model = TaskBundle(job.task).build()
    else:
        _, model = build_for_loading(lambda: job.task, seed=0, loads_fixed=True)
    run = TaskRun(job, model, shards, world, emit, checkpoint, bool, start)
    run.train(bool, time.monotonic())
    # The trainers of a sharded model have no weights in common.
    return serialize_weights(model) if start is None else None


def cut(table, sizes):
    starts = np.cumsum([0, *sizes])
    return [table[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def train(ranks, task, table=TABLE, sizes=(23, 17, 0), held=(0, 0, 0), checkpoint=None, **params):
    """The shards have `sizes`. The validation shards, of the sizes `held`, have the same rows."""
    options = TrainingOptions.of({name: params.pop(name) for name in OPTIONS if name in params})
    facts = RowFacts(
        sum(sizes), sum(held), table.schema, lambda count: table.to_batches()[0][:count], str
    )
    rehearsal = rehearse(task, options, Config(devices=SIZE, **params), facts)
    job = rehearsal.job
    job = replace(job, training=replace(job.training, shard_sizes=sizes))
    if any(held):
        job = replace(job, validation=BatchPlan(held, options.batchSize))
    run = ranks.run(_train, job, cut(table, sizes), cut(table, held), checkpoint, rehearsal.start)
    run.module = TaskBundle(task, 0, run.model).build()
    assert run.weights[1:] == run.weights[:-1], "the trainers have ended with different weights"
    return run


class Awkward(Task):
    """Tied, unused, sometimes used, sparse and frozen weights, a hook, a buffer and an RNN."""

    def model(self):
        model = nn.ModuleDict(
            {
                "table": nn.Embedding(7, 3, sparse=True),
                "rnn": nn.GRU(3, 3, batch_first=True),
                "first": nn.Linear(3, 3),
                "second": nn.Linear(3, 3),
                "rare": nn.Linear(3, 1),
                "never": nn.Linear(3, 1),
            }
        )
        model["second"].weight = model["first"].weight
        model["second"].bias.requires_grad_(False)
        model["first"].bias.register_hook(lambda gradient: 3 * gradient)
        model.register_buffer("mask", torch.tensor([0, -torch.inf, 0]))
        return model

    def optimizer(self, model, steps):
        dense = [each for name, each in model.named_parameters() if "table" not in name]
        groups = [{"params": dense, "weight_decay": 0.1}, {"params": model["table"].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)

    def loss(self, model, batch):
        tokens = model["table"](torch.stack([batch["id"] % 7, batch["id"] % 3], 1))
        hidden = model["rnn"](tokens)[0][:, -1] + batch["x"]
        hidden = model["second"](model["first"](hidden).tanh())
        errors = ((hidden + model.mask).softmax(1)[:, 0] - batch["y"]).square()
        is_rare = batch["id"] == 30
        if is_rare.any():
            errors = errors + is_rare * model["rare"](hidden)[:, 0].square()
        return errors.mean()


@pytest.mark.parametrize("settings", [{}, {"updateType": "SBP", "numBackupWorkers": 0}], ids=str)
def test_awkward_modules_on_uneven_shards_equal_a_plain_loop(ranks, settings):
    task = Recording(Awkward())
    run = train(ranks, task, epochs=2, batchSize=4, accumulate=2, **settings)
    steps = task.steps(epochs=2, accumulate=2)
    assert list(map(len, steps)) == [16, 16, 8] * 2
    assert_same_state(run.module, plain_loop(Awkward(), TABLE, steps), 1e-5)


def test_skipped_rows_do_not_upset_the_weights_of_the_others(ranks):
    task = Recording(Scheduled())
    table = with_nulls(0, 1, 2, 25)
    run = train(ranks, task, table, (20, 10, 10), batchSize=10, epochs=2, onBadRecord="skip")
    assert_same_state(run.module, plain_loop(Scheduled(), TABLE, task.steps(epochs=2)), 1e-5)


def test_averaging_models_on_every_batch_equals_bsp_for_sgd(ranks):
    params = {"sizes": (12, 12, 12), "batchSize": 4, "optimizer": "sgd", "epochs": 2}
    averaged = train(ranks, Regression(), modelAvg=True, **params)
    assert_same_state(averaged.module, train(ranks, Regression(), **params).module, 1e-5)


def test_weighting_counts_a_trainer_by_its_rows(ranks):
    params = {"sizes": (30, 10, 0), "batchSize": 30, "optimizer": "sgd"}
    weighted = train(ranks, Regression(), modelAvg=True, weighting=True, **params)
    assert_same_state(weighted.module, train(ranks, Regression(), **params).module)


class Scored(Regression):
    def model(self):
        return nn.Sequential(nn.Linear(3, 40), nn.BatchNorm1d(40), nn.Linear(40, 1))

    def metrics(self):
        return {"spearman": torchmetrics.SpearmanCorrCoef(), "rows": torchmetrics.SumMetric()}

    def evaluate(self, model, batch, metrics):
        metrics["spearman"].update(model(batch["x"])[:, 0], batch["y"])
        metrics["rows"].update(len(batch["y"]))


STRATEGIES = [
    {},
    {"syncFrequency": "NBATCHES", "nbatches": 3, "modelAvg": True},
    {"syncFrequency": "EPOCH", "compression": "powersgd"},
    *({"compression": each} for each in ("fp16", "bf16", "powersgd")),
    *({"updateType": each} for each in ("ASP", "SSP", "SBP")),
    # At the others' rate, stale gradients make SGD swing, so its last score is a matter of luck.
    {"updateType": "ASP", "optimizer": "sgd", "compression": "bf16", "learningRate": 0.005},
    {"updateType": "SSP", "staleness": 0, "syncFrequency": "EPOCH", "modelAvg": True},
]


@pytest.mark.parametrize("settings", STRATEGIES, ids=str)
def test_each_strategy_learns_validates_each_row_once_and_resumes(ranks, settings):
    table = make_table(200)
    params = {"epochs": 6, "batchSize": 16, "learningRate": 0.02, "checkpointDir": "kept"}
    params |= {"table": table, "sizes": (67, 67, 66), "held": (37, 5, 0), **settings}
    run = train(ranks, Scored(), **params)
    assert [each.iteration for each in run.validations] == [5, 10, 15, 20, 25, 30]
    scores = run.validations[-1].scores
    outputs = run.module.eval()(torch.tensor(table["x"][:42].to_pylist()))[:, 0]
    labels = torch.tensor(table["y"][:42].to_pylist())
    assert scores["loss"] == pytest.approx([(outputs - labels).square().mean().item()], rel=1e-4)
    assert scores["spearman"] == pytest.approx(
        [torchmetrics.functional.spearman_corrcoef(outputs, labels).item()]
    )
    assert scores["rows"] == [42]
    assert scores["spearman"] > [0.95]
    resumed = train(ranks, Scored(), checkpoint=run.saved[3], **params)
    assert [each.iteration for each in resumed.validations] == [20, 25, 30]
    assert resumed.validations[-1].scores["spearman"] > [0.95]


def test_three_trainers_resume_bit_for_bit(ranks):
    params = {"sizes": (14, 13, 13), "batchSize": 4, "epochs": 3, "checkpointDir": "kept"}
    run = train(ranks, Noisy(), **params)
    resumed = train(ranks, Noisy(), checkpoint=run.saved[0], **params)
    assert resumed.trainers[0]["batches"] == 8
    assert resumed.model == run.model


class Langevin(Regression):
    def optimizer(self, model, steps):
        def add_noise(*_):
            for each in model.parameters():
                each.data += torch.randn_like(each)

        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_step_post_hook(add_noise)
        return optimizer


def test_an_optimizers_draws_are_the_same_on_every_trainer(ranks):
    run = train(ranks, Langevin(), batchSize=4)
    assert len(set(run.weights)) == 1
    assert "hooks would run on the server" in refusal(train, ranks, Langevin(), updateType="ASP")


def test_compression_sends_fewer_bytes(ranks):
    whole, half = (
        train(ranks, Scored(), sizes=(14, 13, 13), compression=each).trainers[1]["bytesSent"]
        for each in ("none", "fp16")
    )
    assert half / whole == pytest.approx(0.5, abs=0.02)


def test_a_layer_that_begins_to_learn_later_is_refused(ranks):
    table = pa.concat_tables([TABLE] * 2)
    message = refusal(train, ranks, Thawing(), table, (20, 20, 20), batchSize=10)
    assert '"0.weight" has begun to require a gradient' in message


class Thawing(Regression):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model

    def optimizer(self, model, steps):
        return torch.optim.SGD(model.parameters())

    def loss(self, model, batch):
        model.requires_grad_(True)
        return super().loss(model, batch)
