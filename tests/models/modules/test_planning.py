import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sparkdl.pickling import deep_copy, dumps
from tests.models.modules.fits import Planned
from tests.support import refusal

X = [[-1.0], [2.0], [0.5]]
IDS = [10**12 + 1, 10**12 + 2, 10**12 + 3]
CLASS_COLUMNS = ["rawPrediction", "probability", "prediction"]


def linear(*weights):
    layer = nn.Linear(1, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights)[:, None]
    return layer


def warnings(caplog):
    return " ".join(each.getMessage() for each in caplog.records if each.levelname == "WARNING")


class Calling(nn.Module):
    """Applies a function to itself and to the output of a linear layer."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.layer = linear(*weights)

    def forward(self, x):
        return self.function(self, self.layer(x))


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(7.0)[:, None], freeze=False)

    def forward(self, uid):
        return self.table(uid.long() % 7).reshape(-1, 1)


def test_each_column_gets_the_type_that_the_module_needs():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 1)
            self.layer = nn.Linear(1, 1)

        def forward(self, count, key, hidden=None):
            return (self.table(key) + self.layer(count)).masked_fill(hidden[:, None], 7)

    plan = Planned(Mixed, hidden=[True, False], key=[1, 3], count=[5, 6], label=[0.0, 1.0])
    assert [each.dtype for each in plan.batch()["inputs"]] == [torch.bool, torch.int64, torch.float]
    assert plan.predict()["prediction"][0] == 7


def test_a_guess_that_fails_gives_way_and_the_one_that_is_used_is_announced(caplog):
    model = nn.Sequential(nn.LazyLinear(1))
    assert Planned(model, a=X, b=X, label=X).task.module[0].in_features == 2
    assert model[0].has_uninitialized_params()
    assert not warnings(caplog)

    class Flagged(nn.Sequential):
        def forward(self, x, flag=False):
            hidden = super().forward(x)
            return -hidden if flag else hidden

    assert Planned(Flagged(nn.LazyLinear(1)), x=X, y=X, label=X).task.module[0].in_features == 2
    assert '"x", "y" joined into one vector as x' in warnings(caplog)


def test_a_module_that_cannot_run_on_zeros_is_tried_on_rows():
    class Packing(nn.Linear):
        def forward(self, x, length):
            assert length.min() > 0
            return super().forward(x)

    assert len(Planned(Packing(1, 1), x=X, length=[1, 2, 1], label=X).predict()["prediction"]) == 3


def test_trials_leave_statistics_alone():
    plan = Planned(nn.BatchNorm1d(1), x=X, label=X)
    assert plan.task.module.num_batches_tracked == 0


def test_large_whole_numbers_are_exact_or_refused():
    assert Planned(Hashed, uid=IDS, label=X).predict()["prediction"] == [each % 7 for each in IDS]
    assert 'the column "uid" has whole' in refusal(Planned, nn.Linear(1, 1), uid=IDS, label=X)
    assert "joined with columns of" in refusal(Planned, nn.Linear(2, 1), uid=IDS, x=X, label=X)
    assert 'the column "label" has whole' in refusal(Planned, nn.Linear(1, 1), x=X, label=IDS)
    plan = Planned(linear(0.0), lambda out, ids: out + ids % 7, x=X, label=IDS)
    assert plan.loss().item() == pytest.approx(np.mean([each % 7 for each in IDS]))


@pytest.mark.parametrize("void", [255, -100])
def test_void_labels_are_left_out(void):
    images = np.random.default_rng(0).random((2, 1, 2, 2)).tolist()
    masks = [[[0, 1], [2, void]], [[void] * 2] * 2]
    model = nn.Conv2d(1, 3, 1)
    scores = model(torch.tensor(images))
    expected = F.cross_entropy(scores, torch.tensor(masks), ignore_index=void).item()
    wrapped = partial(F.cross_entropy, ignore_index=void)
    for loss in (lambda out, y: wrapped(out, y), wrapped, nn.CrossEntropyLoss(ignore_index=void)):
        plan = Planned(model, loss, x=images, label=masks)
        assert plan.loss().item() == pytest.approx(expected)
        assert "the label 3," in refusal(
            Planned, model, loss, x=images, label=[[[3, void]] * 2] * 2
        )
    assert plan.loss(plan.rows.slice(1)) == 0
    assert list(plan.predict()) == ["prediction"]
    found = Planned(model, wrapped, "classification", x=images, label=masks).predict()
    assert found["prediction"] == scores.argmax(1).flatten(1).tolist()
    np.testing.assert_allclose(found["probability"], scores.softmax(1).flatten(1).detach(), 1e-5)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_labels_that_the_loss_cannot_use():
    three = linear(1.0, 2.0, 3.0)
    for model, loss, labels, expected in (
        (three, "cross_entropy", [0, 1, 3], "the label 3, but the model scores the classes 0 to 2"),
        (three, "cross_entropy", [0, 1, 1.5], "the label 1.5"),
        (linear(1.0), "cross_entropy", [0, 0, 0], "a score for each class"),
        (linear(1.0), "binary_cross_entropy", [-1, 1, 1], "the label -1"),
        (three, "mse", [0, 1, 2], "given outputs of 2 x 3 and labels of 2, the loss raised"),
    ):
        assert expected in refusal(Planned, model, loss, x=X, label=labels)


def quantile_loss(out, y):
    return (y[:, None] - out).abs()


def focal_loss(out, y):
    return F.cross_entropy(out, y.long(), reduction="none") ** 2


def beta_loss(out, y):
    return -torch.distributions.Beta(out[:, 0].exp(), out[:, 1].exp()).log_prob(y)


def one_hot_loss(out, y):
    return -(out.log_softmax(1) * (y[:, None] == torch.arange(3)))


@pytest.mark.parametrize(
    ("loss", "labels", "task", "is_classifier"),
    [
        (quantile_loss, [0, 1, 2], "auto", False),
        (quantile_loss, [0.0, 1.0, 2.0], "auto", False),
        (quantile_loss, [0, 1, 70], "auto", False),
        (beta_loss, [0.1, 0.5, 0.9], "auto", False),
        (focal_loss, [0.0, 1.0, 2.0], "auto", True),
        (nn.MultiMarginLoss(), [0.0, 1.0, 2.0], "auto", True),
        (one_hot_loss, [0, 1, 2], "auto", True),
        (one_hot_loss, [0.0, 1.0, 2.0], "auto", False),
        (one_hot_loss, [0.0, 1.0, 2.0], "classification", True),
        ("cross_entropy", [0, 1, 2], "regression", False),
    ],
)
def test_the_loss_and_the_types_decide_on_classes(loss, labels, task, is_classifier, caplog):
    plan = Planned(linear(1.0, 2.0, 3.0), loss, task, x=X, label=labels)
    assert list(plan.predict()) == (CLASS_COLUMNS if is_classifier else ["prediction"])
    assert plan.loss().isfinite()
    other = "regression" if is_classifier else "classification"
    assert (f'task="{other}"' in caplog.text) == (task == "auto")


@pytest.mark.parametrize(
    ("ending", "loss", "task", "warns"),
    [
        (lambda _, y: y, "binary_cross_entropy", "auto", False),
        (lambda _, y: y.sigmoid().squeeze(), "binary_cross_entropy", "auto", False),
        (lambda own, y: y if own.training else y.sigmoid(), "binary_cross_entropy", "auto", False),
        (lambda _, y: y.sigmoid(), nn.BCEWithLogitsLoss(), "auto", True),
        (lambda _, y: 1 / (1 + (-y).exp()), nn.BCELoss(), "classification", False),
    ],
)
def test_a_binary_model_gives_its_own_probabilities(ending, loss, task, warns, caplog):
    plan = Planned(Calling(ending, 1.0), loss, task, x=X, label=[0, 1, 1])
    chances = torch.tensor(X).sigmoid()
    found = plan.predict()
    assert found["prediction"] == [0, 1, 1]
    np.testing.assert_allclose(found["probability"], torch.cat([1 - chances, chances], 1), 1e-5)
    assert plan.predict(plan.rows.slice(0, 1))["prediction"] == [0]
    assert ("Sigmoid" in warnings(caplog)) == warns
    if not warns:
        assert plan.loss(plan.rows.slice(1, 1)).item() == pytest.approx(-chances[1].log().item())


@pytest.mark.parametrize(
    ("ending", "loss", "warning"),
    [
        (nn.Identity(), "cross_entropy", ""),
        (nn.LogSoftmax(1), "cross_entropy", ""),
        (nn.LogSoftmax(1), nn.NLLLoss(), ""),
        (nn.Softmax(1), lambda out, y: F.nll_loss(out.log(), y), ""),
        (nn.Softmax(1), "cross_entropy", "The model ends in a Softmax"),
        (nn.Softmax(1), F.nll_loss, "NLLLoss takes log-probabilities"),
    ],
)
def test_softmax_is_applied_once(ending, loss, warning, caplog):
    layer = linear(1.0, -1.0, 0.5)
    found = Planned(nn.Sequential(layer, ending), loss, x=X, label=[0, 1, 2]).predict()
    expected = layer(torch.tensor(X)).softmax(1).detach()
    np.testing.assert_allclose(found["probability"], expected, 1e-5)
    assert warnings(caplog).startswith(warning)
    assert bool(warnings(caplog)) == bool(warning)


def test_labels_like_the_output_give_classes_only_when_asked():
    model = linear(1.0, -1.0, 0.5)
    labels = [[0.0, 1.0, 0.0]] * 3
    scores = model(torch.tensor(X)).tolist()
    for loss, classes in (
        ("binary_cross_entropy", [[0, 1, 0], [1, 0, 1], [1, 0, 1]]),
        ("cross_entropy", [1, 0, 0]),
    ):
        assert Planned(model, loss, x=X, label=labels).predict() == {"prediction": scores}
        found = Planned(model, loss, "classification", x=X, label=labels).predict()
        assert (found["rawPrediction"], found["prediction"]) == (scores, classes)


def test_a_second_output_reaches_a_loss_that_takes_it(caplog):
    def loss(out, y):
        return (out[0] - y).mean() + out[1].mean()

    plan = Planned(Calling(lambda _, y: (y, 10 * y), 1.0), loss, x=X, label=X)
    assert plan.loss() == 5
    assert plan.predict()["output_1"] == [-10, 20, 5]

    def either(out, y):
        return loss(out, y) if isinstance(out, tuple) else out - y

    auxiliary = Calling(lambda own, y: (y, 10 * y) if own.training else y, 1.0)
    assert Planned(auxiliary, either, x=X, label=X).loss() == 5
    keyed = Calling(lambda _, y: {"mean": y, "id": y.long() + IDS[0], "penalty": y.sum()}, 1.0)
    plan = Planned(keyed, lambda out, y: out["penalty"], x=X, label=X)
    assert plan.loss() == 1.5
    assert plan.predict()["output_id"] == [IDS[0] - 1, IDS[0] + 2, IDS[0]]
    assert 'leaves out the model\'s outputs "penalty"' in caplog.text
    assert not warnings(caplog)


@pytest.mark.parametrize("loss", ["mse", lambda out, y: (out - y) ** 2])
def test_hidden_states_are_left_out_and_announced(loss, caplog):
    steps = [[[1.0], [2.0]]] * 3
    plan = Planned(nn.LSTM(1, 1, num_layers=2, batch_first=True), loss, x=steps, label=steps)
    assert list(plan.predict()) == ["prediction"]
    assert plan.loss().isfinite()
    assert 'only the model\'s first output and not "1_0", "1_1"' in warnings(caplog)


def test_a_first_output_without_rows_is_refused():
    model = Calling(lambda _, y: y.mean(0), 1.0, 2.0)
    assert "an entry of one shape for each row" in refusal(Planned, model, x=X, label=X)


def test_hooks_and_a_loss_that_uses_the_module_follow_the_copy():
    model = linear(3.0)
    model.weight.register_hook(lambda gradient: gradient * 10)
    plan = Planned(model, lambda out, y: 0 * out + model.weight**2, x=X, label=X)
    plan.task = pickle.loads(dumps(deep_copy(plan.task, "the task"), "the task"))
    plan.loss().backward()
    assert plan.task.module.weight.grad.item() == pytest.approx(60)
    assert model.weight.grad is None


def test_the_parameters_and_buffers_of_a_loss_are_part_of_what_trains():
    class Scaled(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__(weight=torch.tensor([1.0, 2.0], dtype=torch.float64))
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, out, y):
            return super().forward(out * self.scale, y)

    plan = Planned(nn.Sequential(linear(1.0, 2.0)), Scaled(), x=X, label=[0, 1, 1])
    trained = plan.task.model()
    assert list(trained.state_dict()) == ["module.0.weight", "loss.scale", "loss.weight"]
    plan.loss().backward()
    assert trained.loss.scale.grad != 0
    assert "nothing to train" in refusal(plan.task.freeze, trained, ["0"])


class Closing(nn.Module):
    """It reaches its layers through a lambda, a default argument and a hook."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.first = linear(2.0)
        self.second = linear(3.0)
        self.stem = lambda x: self.first(self.norm(x))
        self.steps = [lambda x, layer=self.second: layer(x)]
        self.second.register_forward_hook(lambda _, __, output: setattr(self, "seen", output))

    def forward(self, x):
        self.steps[0](self.stem(x))
        return self.seen


def test_the_lambdas_and_hooks_of_a_module_use_its_copy():
    original = Closing()
    planned = Planned(original, x=X, label=[1.0, 2.0, 3.0])
    module = planned.task.module
    assert module.norm.num_batches_tracked == 0
    planned.loss().backward()
    assert all(each.grad is not None for each in module.parameters())
    assert all(each.grad is None for each in original.parameters())
    assert not hasattr(original, "seen")


def test_a_frozen_part_in_evaluation_mode_stays_so():
    module = nn.Sequential(nn.BatchNorm1d(1).requires_grad_(False).eval(), linear(1.0))
    planned = Planned(module, x=X, label=X)
    assert [part.training for part in planned.task.module] == [False, True]


@pytest.mark.parametrize(("shape", "warns"), [((3, 2), True), ((1, 2, 3), False), ((6,), False)])
def test_labels_with_their_axes_in_another_order(shape, warns, caplog):
    module = nn.Sequential(nn.Linear(1, 6), nn.Unflatten(1, shape))
    Planned(module, x=X, label=np.ones((3, 2, 3)).tolist())
    assert ("not transposed" in warnings(caplog)) == warns


@pytest.mark.parametrize(("classes", "warns"), [(2, True), (3, False)])
def test_a_class_axis_that_the_shapes_do_not_settle_is_announced(classes, warns, caplog):
    def loss(scores, labels):
        return F.cross_entropy(scores.transpose(1, 2), labels)

    module = nn.Sequential(nn.Linear(1, 2 * classes), nn.Unflatten(1, (2, classes)))
    planned = Planned(module, loss, task="classification", x=X, label=[[0, 1]] * 3)
    assert planned.task.outputs.class_axis == (1 if warns else 2)
    assert ("first axis or its last" in warnings(caplog)) == warns


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["b", "a"], "a b"), (["B", "row.a"], "row.a B"), (["b", "c"], "c b"), (["d", "c"], "d c")],
)
def test_other_columns_go_by_name_if_those_of_the_fit_did(names, expected):
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    inputs = Planned(Difference(), a=X, b=X, label=X).task.inputs
    assert [each.name for each in inputs.renamed(names).columns] == expected.split()
