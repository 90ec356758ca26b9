"""A task on one trainer, in this process."""

import copy
import os
import pickle
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from sparkdl import Task, Trainer
from sparkdl.gang.failures import RetryableError
from tests.engine.tasks import (
    Recording,
    Regression,
    assert_same_state,
    differ,
    make_table,
    plain_loop,
)
from tests.support import refusal

TABLE = make_table()


def fit(task, data=TABLE, **params):
    return Trainer(task, **params).fit(data)


class Scheduled(Regression):
    def optimizer(self, model, steps):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)


def test_accumulation_clipping_and_a_scheduler_equal_a_plain_loop():
    task = Recording(Scheduled())
    model = fit(task, epochs=2, batchSize=7, accumulate=4, clipGradNorm=0.5)
    steps = task.steps(epochs=2, accumulate=4)
    assert list(map(len, steps)) == [28, 12, 28, 12]
    assert_same_state(model, plain_loop(Scheduled(), TABLE, steps, max_norm=0.5), 1e-5)
    assert differ(model, plain_loop(Scheduled(), TABLE, steps))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adamw", lambda weights: torch.optim.AdamW(weights, 0.001, weight_decay=0.1)),
        ("adam", lambda weights: torch.optim.Adam(weights, 0.001, weight_decay=0.1)),
        ("sgd", lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1)),
    ],
)
def test_the_params_choose_torchs_optimizers(name, make):
    class Own(Regression):
        def optimizer(self, model, steps):
            return make(model.parameters())

    chosen = fit(Regression(), epochs=3, optimizer=name, weightDecay=0.1, schedule="constant")
    assert_same_state(chosen, fit(Own(), epochs=3))


def test_the_default_schedule_warms_up_and_then_falls():
    trainer = Trainer(Regression(), batchSize=1, learningRate=0.3)
    trainer.fit(TABLE)
    rates = [row["rate"] for row in trainer.history]
    assert rates[:3] == pytest.approx([0.1, 0.2, 0.3])
    assert rates[21] == pytest.approx(0.15)
    assert 0 < rates[-1] < 0.001


def test_each_epoch_has_each_row_once_in_an_order_of_its_own():
    task = Recording(Regression())
    fit(task, epochs=2.5, batchSize=8, validationIndicatorCol="held")
    (batches,) = task.batches()
    assert list(map(len, batches)) == [8, 8, 8, 6] * 2 + [8, 8]
    first, second = (np.concatenate(batches[start : start + 4]).tolist() for start in (0, 4))
    assert sorted(first) == sorted(second) == [each for each in range(40) if each % 4]
    assert first != second
    (validated,) = task.batches("validation")
    assert np.concatenate(validated).tolist() == list(range(0, 40, 4)) * 3


class Noisy(Regression):
    """Draws from every global generator, in its collate and in its loss."""

    def model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def collate(self, rows, training):
        batch = super().collate(rows, training)
        batch["x"] += 0.1 * (torch.randn(len(rows), 3) + random.random() + np.random.rand())
        return batch

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + random.random() + np.random.rand())


def test_the_seed_fixes_every_draw_and_the_callers_generators_are_left_alone():
    before = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    first = fit(Noisy(), batchSize=8, epochs=2, seed=3)
    after = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    assert before == after
    again = fit(Noisy(), batchSize=8, epochs=2, seed=3, transform_thread_per_device=1)
    assert_same_state(again, first, 0)
    assert differ(fit(Noisy(), batchSize=8, epochs=2, seed=4), first)


def test_a_collate_runs_off_the_training_thread_and_draws_anew_for_each_batch(loader_threads):
    seen = []

    class Spy(Regression):
        def collate(self, rows, training):
            return super().collate(rows, training) | {"spy": (os.getpid(), torch.rand(1).item())}

        def loss(self, model, batch):
            seen.append(batch["spy"])
            return super().loss(model, batch)

    fit(Spy(), batchSize=10, epochs=2)
    assert os.getpid() not in {process for process, _ in seen}
    assert len({draw for _, draw in seen}) == 8
    assert not any(Path(f"/proc/{process}").exists() for process, _ in seen)
    assert loader_threads() == 0


def test_a_fit_with_a_collate_ends_well_after_the_user_has_run_a_data_loader():
    class Collating(Regression):
        def collate(self, rows, training):
            return super().collate(rows, training)

    # From now on, torch raises an error whenever a loader's process ends with a failure.
    assert len(list(torch.utils.data.DataLoader([1], num_workers=1))) == 1
    assert_same_state(fit(Collating()), fit(Regression()), 0)


def test_a_batch_may_be_of_a_class_that_cannot_be_imported():
    @dataclass
    class Pair:
        x: torch.Tensor
        y: torch.Tensor

    class Paired(Regression):
        def collate(self, rows, training):
            batch = super().collate(rows, training)
            return Pair(batch["x"], batch["y"])

        def loss(self, model, batch):
            assert isinstance(batch, Pair)
            return super().loss(model, vars(batch))

    as_on_a_trainer = pickle.loads(cloudpickle.dumps(Paired()))
    assert_same_state(fit(as_on_a_trainer), fit(Regression()), 0)


def test_a_last_batch_of_one_row_joins_the_one_before_under_batchnorm():
    task = Recording(Noisy())
    fit(task, batchSize=13)
    assert list(map(len, task.batches()[0])) == [13, 13, 14]


def test_frozen_layers_keep_their_weights_and_statistics_and_get_no_optimizer_state():
    trained = fit(Noisy(), frozenLayers=["0", "1"], checkpointDir="kept")
    torch.manual_seed(0)
    fresh = Noisy().model()
    assert_same_state(trained[:2], fresh[:2], 0)
    assert differ(trained[3], fresh[3])
    (state,) = Path("kept").rglob("state.pkl")
    assert len(np.load(state, allow_pickle=True)["optimization"]["optimizer"]["state"]) == 2


@pytest.mark.parametrize("held_by", ["the task", "a variable"])
def test_the_users_own_module_is_left_as_it_is(held_by):
    net = Regression().model()
    before = copy.deepcopy(net)

    class Tuning(Regression):
        def model(self):
            return nn.Sequential(*getattr(self, "net", net))

    task = Tuning()
    if held_by == "the task":
        task.net = net
    first, second = (fit(task, frozenLayers="0") for _ in range(2))
    assert_same_state(first, second, 0)
    assert differ(first, before)
    assert_same_state(net, before, 0)
    assert all(each.requires_grad for each in net.parameters())


def test_a_part_that_arrives_frozen_and_in_evaluation_mode_stays_so():
    class Backbone(Noisy):
        def model(self):
            model = super().model()
            model[:2].requires_grad_(False)
            return model.eval()

    assert fit(Backbone())[1].running_var.tolist() == [1] * 8


class Stateful(nn.Linear):
    """Has a version, a buffer that its forward pass makes, and a number outside its state_dict."""

    _version = 2

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("first", None)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.first is None:
            self.first = x[0].clone()
        return super().forward(x)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_state_comes_back_whole_or_is_warned_of(capsys):
    model = fit(with_method("model", lambda _: Stateful()))
    assert model.first.tolist() in TABLE["x"].to_pylist()
    assert "has changed model.calls, which" in capsys.readouterr().err
    fit(Noisy())
    assert "has changed" not in capsys.readouterr().err


def test_a_dead_collate_process_may_be_retried():
    task = with_method("collate", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RetryableError, match="collate has died"):
        fit(task)


def test_a_row_that_skipping_leaves_alone_does_not_reach_batchnorm():
    task = Recording(Noisy())
    fit(task, with_nulls(3), batchSize=2, onBadRecord="skip")
    assert list(map(len, task.batches()[0])) == [2] * 19


def test_a_lazy_module_learns_its_shapes():
    class Lazy(Regression):
        def model(self):
            return nn.Sequential(nn.LazyLinear(32), nn.LazyLinear(1))

    model = fit(Lazy(), epochs=50, learningRate=0.1, frozenLayers="0")
    slopes = model[1].weight @ model[0].weight
    assert slopes[0].tolist() == pytest.approx([1, -2, 0.5], abs=0.2)


def test_the_params_optimizer_trains_a_sparse_table_as_a_dense_one():
    class Table(Task):
        def __init__(self, sparse):
            self.sparse = sparse

        def model(self):
            return nn.Embedding(40, 1, sparse=self.sparse)

        def loss(self, model, batch):
            return (model(batch["id"] // 2)[:, 0] - batch["y"]).square().mean()

    params = {"batchSize": 8, "weightDecay": 0.1, "clipGradNorm": 0.1}
    assert_same_state(fit(Table(True), **params), fit(Table(False), **params))


def test_a_parquet_path_trains_as_its_table_does():
    Path("rows").mkdir()
    pq.write_table(TABLE[:25], "rows/0.parquet")
    pq.write_table(TABLE[25:], "rows/1.parquet")
    params = {"inputCols": ["x", "y"], "validationIndicatorCol": "held", "batchSize": 8}
    assert_same_state(fit(Regression(), Path("rows"), **params), fit(Regression(), **params), 0)


def with_nulls(*places):
    values = [None if at in places else value for at, value in enumerate(TABLE["y"].to_pylist())]
    return TABLE.set_column(2, "y", pa.array(values, pa.float32()))


def test_a_bad_row_is_shown_with_its_column():
    message = refusal(fit, Regression(), with_nulls(17))
    assert "the row (id=17, " in message
    assert '"y"' in message
    assert 'onBadRecord="skip"' in message


def test_skipped_rows_are_counted_and_the_rest_are_weighted_as_a_plain_loop_does(capsys):
    task = Recording(Scheduled())
    model = fit(task, with_nulls(3, 17, 18), onBadRecord="skip", batchSize=10, accumulate=2)
    steps = task.steps(epochs=1, accumulate=2)
    assert sorted(np.concatenate(steps)) == sorted(set(range(40)) - {3, 17, 18})
    assert_same_state(model, plain_loop(Scheduled(), TABLE, steps), 1e-5)
    assert "skipped 3 bad records" in capsys.readouterr().err


def test_a_collate_that_fails_on_every_row_is_not_skipped_in_silence():
    class Broken(Regression):
        def collate(self, rows, training):
            return rows["pixels"]

    message = refusal(fit, Broken(), onBadRecord="skip")
    assert "every training row is bad" in message
    assert "Broken.collate raised KeyError" in message
    message = refusal(fit, Broken(), make_table(5000), onBadRecord="skip", batchSize=500)
    assert "first 1,000 rows are all bad" in message


def test_weights_outside_the_model_are_warned_of(capsys):
    task = with_method("loss", lambda self, model, batch: self.head(model(batch["x"])).mean())
    task.head = nn.Linear(1, 1)
    fit(task, accelerator="cpu")
    assert "uses 2 parameters outside the model" in capsys.readouterr().err
    task.head.requires_grad_(False)
    fit(task, accelerator="cpu")
    assert "outside the model" not in capsys.readouterr().err


def test_an_error_in_code_that_was_sent_shows_its_function_and_line():
    def loss(self, model, batch):
        return 1 / 0

    task = with_method("loss", pickle.loads(cloudpickle.dumps(loss)))
    assert f"line {loss.__code__.co_firstlineno + 1}, in loss" in refusal(fit, task)


def test_progress_tensorboard_and_the_report_have_what_the_loss_logs(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Logging(Regression):
        def loss(self, model, batch):
            return {"loss": super().loss(model, batch), "<b>rows": len(batch["y"])}

    trainer = Trainer(
        Logging(), validationIndicatorCol="held", batchSize=20, logDir="log", reportPath="r.html"
    )
    trainer.fit(TABLE)
    assert [row["logged"] for row in trainer.history] == [{"<b>rows": 20}, {"<b>rows": 10}]
    assert [row["epoch"] for row in trainer.history] == [0.5, 1]
    shown = capsys.readouterr().err
    assert "2 iterations, 1 epoch of 30 rows" in shown
    assert "<b>rows 20, " in shown
    tags = EventAccumulator("log").Reload().Tags()["tensors"]
    assert {"train/<b>rows", "validation/loss"} <= set(tags)
    assert "&lt;b&gt;rows 10" in Path("r.html").read_text()


@pytest.mark.slow
def test_a_compiled_loss_trains_as_an_eager_one(capsys):
    class Pooling(Regression):
        def model(self):
            pool = nn.AvgPool2d(3, 2, ceil_mode=True)
            layers = [nn.Linear(3, 36), nn.Unflatten(1, (1, 6, 6)), pool, nn.Flatten()]
            return nn.Sequential(*layers, nn.Linear(9, 1))

    params = {"batchSize": 10, "optimizer": "sgd"}
    assert_same_state(fit(Pooling(), compile=True, **params), fit(Pooling(), **params), 1e-5)
    assert "eagerly" not in capsys.readouterr().err


def with_method(name, method):
    return type("Mine", (Regression,), {name: method})()


OUTSIDE = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("task", "params", "expected"),
    [
        (Regression, {}, "Give Regression()"),
        (Task(), {}, "Task needs a method loss(self, model, batch)"),
        (with_method("model", lambda self: None), {}, "Mine.model returned a NoneType"),
        (with_method("loss", lambda _, model, b: model(b["x"])), {}, "a tensor of shape 32 x 1"),
        (with_method("loss", lambda *_: {"total": 1}), {}, 'without the key "loss". It has total'),
        (with_method("loss", lambda *_: torch.ones(())), {}, "has no gradient"),
        (with_method("loss", lambda *_: OUTSIDE.sum()), {}, "no gradient for the model"),
        (with_method("loss", lambda _, m, b: b["z"]), {}, "The batch has id, x, y, held."),
        (with_method("loss", lambda _, m, b: m(b["x"]).sum().item()), {}, "Leave out item()"),
        (with_method("collate", lambda self, rows: 1), {}, "arguments (self, rows, training)"),
        (with_method("model", nn.Linear(1, 1)), {}, "hides the task's method"),
        (with_method("loss", lambda _, m, b: m(b["x"]).sum() / 0), {}, "Lower learningRate"),
        (with_method("optimizer", lambda *_: "adam"), {}, "returned a str, but must"),
        (with_method("optimizer", lambda *_: torch.optim.SGD([OUTSIDE])), {}, "not the model's"),
        (Scheduled(), {"learningRate": 0.1}, "learningRate would have no effect"),
        (Regression(), {"epoch": 2}, 'Did you mean "epochs"?'),
        (Regression(), {"clusterSize": 2}, "use sparkdl.ml.TaskEstimator"),
        (Regression(), {"maxRestarts": 2}, "means nothing with one trainer"),
        (Regression(), {"accumulate": 0}, "accumulate must be a whole number"),
        (Regression(), {"inputCols": ["x", "Y"]}, 'no column "Y". Did you mean "y"?'),
        (Regression(), {"validationIndicatorCol": "id"}, "must be boolean"),
        (Regression(), {"patience": 2}, "needs a validationIndicatorCol"),
        (Regression(), {"frozenLayers": "*"}, "leaves nothing to train"),
    ],
)
def test_mistakes_are_named(task, params, expected):
    assert expected in refusal(fit, task, **params)
