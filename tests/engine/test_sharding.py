"""sharding="full" and activationCheckpointing, on three trainers with uneven shards."""

import random

import pytest
import torch
import torchmetrics
from torch import nn

from sparkdl import Task, Trainer
from sparkdl.engine.blocks import find_blocks
from sparkdl.report.events import Note
from tests.engine.tasks import Regression, assert_same_state, differ
from tests.engine.test_strategies import train
from tests.engine.test_trainer import fit
from tests.support import refusal

SHARDED = {"sharding": "full"}
STEPS = {"epochs": 2, "batchSize": 4, "accumulate": 2, "clipGradNorm": 0.5}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.second = nn.Linear(7, 5)
        self.rare = nn.Linear(5, 5)

    def forward(self, hidden, is_rare):
        hidden = hidden + self.second(nn.functional.dropout(self.first(hidden), 0.2, self.training))
        return hidden + is_rare[:, None] * self.rare(hidden) if is_rare.any() else hidden


class Stack(Task):
    """Tied, scalar, frozen, unused and sometimes used weights. Some have fewer rows than ranks."""

    def model(self):
        model = nn.Module()
        model.table = nn.Embedding(7, 5)
        model.inputs = nn.Linear(3, 5)
        model.blocks = nn.ModuleList(Block() for _ in range(3))
        model.tied = nn.Linear(5, 7)
        model.tied.weight = model.table.weight
        model.head = nn.Linear(7, 1)
        model.never = nn.Linear(2, 2)
        model.scale = nn.Parameter(torch.tensor(0.7))
        model.gain = nn.Parameter(model.head.weight.detach().norm())
        model.blocks[0].first.bias.requires_grad_(False)
        model.register_buffer("shift", torch.arange(5.0) / 10, persistent=False)
        return model

    def optimizer(self, model, steps):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1, foreach=True)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)

    def outputs(self, model, batch):
        hidden = model.table(batch["id"] % 7) + model.inputs(batch["x"]) + model.shift
        for block in model.blocks:
            # Row 1 is also among the sample rows of a trainer that has none of its own.
            hidden = block(hidden, (batch["id"] == 30) | (batch["id"] == 1))
        return model.head(model.tied(hidden))[:, 0] * model.scale * model.gain

    def loss(self, model, batch):
        return (self.outputs(model, batch) - batch["y"]).square().mean()

    def metrics(self):
        return {"error": torchmetrics.MeanAbsoluteError()}

    def evaluate(self, model, batch, metrics):
        metrics["error"].update(self.outputs(model, batch), batch["y"])


@pytest.mark.parametrize("recomputes", [False, True])
def test_sharded_training_equals_unsharded_training(ranks, recomputes):
    settings = {**STEPS, "held": (9, 2, 0)}
    expected = train(ranks, Stack(), **settings)
    run = train(ranks, Stack(), **settings, **SHARDED, activationCheckpointing=recomputes)
    assert_same_state(run.module, expected.module, 1e-5)
    assert run.module.tied.weight is run.module.table.weight
    assert len(run.validations) == 2
    for found, wanted in zip(run.validations, expected.validations, strict=True):
        torch.testing.assert_close(found.scores, wanted.scores, rtol=1e-4, atol=0)
    assert not [each for each in run.events if isinstance(each, Note)]
    unclipped = train(ranks, Stack(), **settings | {"clipGradNorm": None}, **SHARDED)
    assert (unclipped.module.head.weight - run.module.head.weight).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("before", "after"), [("full", "full"), ("full", "none"), ("none", "full")]
)
def test_a_checkpoint_serves_sharded_and_unsharded_runs(ranks, before, after):
    settings = {**STEPS, "checkpointDir": "kept"}
    unbroken = train(ranks, Stack(), **settings, sharding=before)
    resumed = train(ranks, Stack(), checkpoint=unbroken.saved[0], **settings, sharding=after)
    assert resumed.trainers[0]["batches"] == unbroken.trainers[0]["batches"] / 2
    assert_same_state(resumed.module, unbroken.module, 0 if before == after else 1e-5)


class Normalized(Regression):
    """A view that is changed in place, statistics, and draws from Python's generator."""

    class Layer(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, values):
            self.mean = (self.mean + values.detach().mean()) / 2
            return super().forward((values[:, None] - self.mean) * (1 + random.random()))[:, 0]

    def model(self):
        first = nn.Sequential(self.Layer(3, 8), nn.BatchNorm1d(8), nn.Dropout())
        return nn.Sequential(first, self.Layer(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 1))


def test_batch_norm_and_changes_in_place_are_as_without_sharding(ranks):
    settings = {"sizes": (9, 23, 8), "batchSize": 4, "optimizer": "sgd", "epochs": 2}
    expected = train(ranks, Normalized(), **settings)
    assert_same_state(
        train(ranks, Normalized(), **settings, **SHARDED).module, expected.module, 1e-5
    )


def test_the_best_epoch_of_a_sharded_model_is_kept(ranks):
    settings = {
        "held": (3, 2, 0),
        "epochs": 3,
        "batchSize": 4,
        "monitor": "loss",
        "monitorMode": "max",
    }
    expected = train(ranks, Stack(), **settings)
    run = train(ranks, Stack(), **settings, **SHARDED)
    assert run.saved[-1].iteration == expected.saved[-1].iteration < 3 * 6
    assert_same_state(run.module, expected.module, 1e-5)


class Skipping(Stack):
    def outputs(self, model, batch):
        hidden = model.inputs(batch["x"])
        for block in model.blocks[int(batch["id"][0] >= 23) :]:
            hidden = block(hidden, batch["id"] < 0)
        return hidden[:, 0]


class Discarding(Stack):
    def outputs(self, model, batch):
        hidden = model.inputs(batch["x"])
        changed = model.blocks[0](hidden, batch["id"] < 0)
        return (changed if batch["id"][0] >= 23 else hidden)[:, 0]


class Penalized(Stack):
    def loss(self, model, batch):
        return super().loss(model, batch) + model.blocks[0].first.weight.square().sum()


class Reaching(Stack):
    def outputs(self, model, batch):
        return model.blocks[0].first(model.inputs(batch["x"]))[:, 0]


class Renormed(Stack):
    def model(self):
        model = super().model()
        model.table.max_norm = 1.0
        return model


class Factored(Stack):
    def optimizer(self, model, steps):
        return torch.optim.Adafactor(model.blocks[1].first.parameters())


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (Skipping(), 'came to the block "blocks.0" while another came to the block "blocks.1"'),
        (Discarding(), 'the loss depends on "blocks.0" only on some trainers'),
        (Penalized(), "only while its forward runs"),
        (Reaching(), "only while its forward runs"),
        (Renormed(), 'the forward pass changes the parameter "table.weight"'),
        (Factored(), 'Adafactor keeps "row_var" in another shape'),
    ],
)
def test_what_sharding_would_get_wrong_is_refused(ranks, task, expected):
    assert expected in refusal(train, ranks, task, batchSize=4, **SHARDED)


class Given(Regression):
    def __init__(self, module, blocks=None):
        self.module = module
        self.chosen = blocks

    def model(self):
        return self.module

    def model_blocks(self, model):
        return self.chosen and self.chosen(model)


def with_hook():
    module = nn.Linear(3, 1)
    module.bias.register_hook(torch.neg)
    return module


@pytest.mark.parametrize(
    ("task", "params", "expected"),
    [
        (Regression(), {"updateType": "ASP"}, "cannot go with ASP"),
        (Regression(), {"compression": "fp16"}, "fp16"),
        (Regression(), {"compile": True}, "cannot go with compile"),
        (Given(nn.Embedding(3, 3, sparse=True)), {}, "sparse=False"),
        (Given(with_hook()), {}, '"bias" has a gradient hook'),
        (Given(nn.Linear(3, 1), lambda _: [nn.Tanh()]), {}, "must give submodules of its model"),
        (Given(Stack().model(), lambda model: [model.blocks]), {}, "Give its members"),
        (Given(nn.Linear(3, 1)), {"activationCheckpointing": True}, "finds no blocks"),
    ],
)
def test_the_driver_refuses_what_cannot_be_sharded(task, params, expected):
    assert expected in refusal(fit, task, devices=2, **SHARDED, **params)


def names_of_blocks(module, chosen=None):
    return list(find_blocks(Given(module, chosen), module))


def test_blocks_are_found():
    import torchvision
    import transformers

    with torch.device("meta"):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        config = transformers.GPT2Config(n_layer=2)
        assert names_of_blocks(nn.Sequential(nn.Embedding(3, 4), encoder, nn.ReLU())) == [
            *("0", "1.layers.0", "1.layers.1")
        ]
        assert names_of_blocks(transformers.GPT2LMHeadModel(config)) == [
            *("transformer.h.0", "transformer.h.1")
        ]
        assert names_of_blocks(torchvision.models.resnet18())[:3] == [
            "layer1.0",
            "layer1.1",
            "layer2.0",
        ]
        assert names_of_blocks(Stack().model(), lambda model: model.blocks[1:]) == [
            "blocks.1",
            "blocks.2",
        ]


class Counting(Normalized):
    """Notes the values that each loss keeps for its backward pass."""

    kept = []  # noqa: RUF012

    def loss(self, model, batch):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            loss = super().loss(model, batch)
        Counting.kept.append(sum(sizes))
        return loss


def test_activation_checkpointing_keeps_less_and_changes_no_bit():
    expected = fit(Counting(), batchSize=20)
    plain = Counting.kept[-1]
    found = fit(Counting(), batchSize=20, activationCheckpointing=True)
    assert_same_state(found, expected, 0)
    assert Counting.kept[-1] < plain * 0.7
    assert differ(found, Counting().model())


class ByKeyword(Regression):
    def model(self):
        return nn.ModuleList([nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))])

    def loss(self, model, batch):
        return (model[0](input=batch["x"])[:, 0] - batch["y"]).square().mean()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_that_is_called_by_keyword_repeats_its_draws(accelerator):
    params = {"batchSize": 8, "accelerator": accelerator}
    found = fit(ByKeyword(), activationCheckpointing=True, **params)
    assert_same_state(found, fit(ByKeyword(), **params))


def test_one_trainer_says_that_it_holds_the_whole_model(capsys):
    from tests.engine.test_trainer import TABLE

    assert_same_state(Trainer(Regression(), **SHARDED).fit(TABLE), fit(Regression()), 1e-7)
    assert "holds the whole model" in capsys.readouterr().err
