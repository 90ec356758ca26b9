import math

import pyarrow as pa
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from sparkdl.models.targets.labels import CLASSIFICATION, MULTILABEL, REGRESSION, Targets
from sparkdl.models.targets.metrics import metric_choices
from sparkdl.models.targets.objective import Objective
from tests.support import refusal

NAMED = Targets(CLASSIFICATION, 3, ("a", "b", "c"))
SEVERAL = Targets(MULTILABEL, 3, ("a", "b", "c"))
SCORES = torch.tensor([[2.0, -1, 0], [0.5, 1, -2], [1, 0.5, -1], [-1, -1, 3]])
LABELS = ["a", "b", "b", "c"]
NUMBERS = torch.tensor([0, 1, 1, 2])


def loss_of(objective, scores=SCORES, **columns):
    batch = objective.label_batch(pa.record_batch(columns), training=True)
    return objective.loss(scores, batch)


def scores_of(objective, scores, labels):
    batch = objective.label_batch(pa.record_batch({"label": labels}), training=False)
    objective.loss(scores, batch)
    metrics = objective.metrics()
    objective.evaluate(batch, metrics)
    return {name: metric.compute().item() for name, metric in metrics.items()}


def test_each_form_of_several_labels_gives_the_same_flags():
    expected = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    names = pa.array([["x"], ["c", " a"], [""], ["b", "b", None]])[1:]
    assert SEVERAL.encode(names).tolist() == expected
    unnamed = Targets(MULTILABEL, 3)
    assert unnamed.encode(pa.array([[2, 0], [], [1]])).tolist() == expected
    for kind in (pa.bool_(), pa.float64()):
        assert unnamed.encode(pa.array(expected).cast(pa.list_(kind))).tolist() == expected
    assert "has 2 values, but most have 3" in refusal(unnamed.encode, pa.array([[1.0, 0.0]]))


@pytest.mark.parametrize("label", [None, math.nan, math.inf, 1e300])
def test_a_number_that_cannot_be_learned_makes_a_bad_row(label):
    assert "its label" in refusal(Targets(REGRESSION, 1).encode, pa.array([1.0, label]))


def test_a_regression_of_one_number_does_not_broadcast():
    objective = Objective(targets=Targets(REGRESSION, 1), own_loss=lambda a, b: (a - b).abs())
    assert loss_of(objective, torch.tensor([[1.0], [5.0]]), label=[1, 4]) == {"loss": 0.5}


@pytest.mark.parametrize("own", [None, nn.CrossEntropyLoss(), F.cross_entropy])
def test_weights_give_the_weighted_mean_however_the_rows_are_batched(own):
    weights = [1.0, 0.0, 2.0, 5.0]
    together = torch.tensor(weights) * torch.tensor([3.0, 1, 1, 1])
    objective = Objective(
        targets=NAMED, own_loss=own, class_weights=(3, 1, 1), mean_weights=(2.5, 1)
    )
    objective.check()
    parts = [slice(0, 2), slice(2, 4)]
    halves = [loss_of(objective, SCORES[at], label=LABELS[at], weight=weights[at]) for at in parts]
    each = F.cross_entropy(SCORES, NUMBERS, reduction="none")
    expected = (each * together).sum() / together.sum()
    torch.testing.assert_close(sum(half["loss"] for half in halves) / 2, expected)
    assert "its weight" in refusal(loss_of, objective, label=["a"], weight=[-1.0])


def test_class_weights_of_several_labels_are_torchs_pos_weight():
    labels = [["a"], ["a", "b"], [], ["c"]]
    found = loss_of(Objective(targets=SEVERAL, class_weights=(2, 5, 1)), label=labels)
    flags = SEVERAL.encode(pa.array(labels))
    expected = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0, 5, 1]))(SCORES, flags)
    torch.testing.assert_close(found, {"loss": expected, "accuracy": torch.tensor(0.75)})


def test_a_loss_that_does_not_fit_is_refused_before_the_training():
    def own_mean(scores, labels):
        return scores.mean()

    weighted = Objective(targets=NAMED, own_loss=own_mean, mean_weights=(1, 1))
    assert "one value for each row" in refusal(weighted.check)
    for targets, loss in [(NAMED, nn.NLLLoss()), (SEVERAL, nn.BCELoss()), (NAMED, nn.MSELoss())]:
        assert "does not fit" in refusal(Objective(targets=targets, own_loss=loss).check)
    unknown = Objective(targets=NAMED, metric_choices=metric_choices("rmse"))
    assert '"rmse", which is no metric' in refusal(unknown.check)


def test_the_named_metrics_leave_out_a_class_that_has_no_rows():
    with_unused_class = F.pad(SCORES, (1, 0), value=-50)
    choices = metric_choices(["f1", "precision", "recall", "auc", "accuracy"])
    objective = Objective(targets=Targets(CLASSIFICATION, 4), metric_choices=choices)
    with pytest.warns(UserWarning, match="No positive samples"):
        found = scores_of(objective, with_unused_class, [1, 2, 2, 3])
    assert found == pytest.approx({"f1": 7 / 9, "precision": 5 / 6, "recall": 5 / 6, "auc": 1})


def test_metrics_of_numbers_of_several_labels_and_of_the_user():
    choices = metric_choices("mse,rmse,mae,r2")
    objective = Objective(targets=Targets(REGRESSION, 1), metric_choices=choices)
    found = scores_of(objective, torch.tensor([[0.0], [1.0]]), [0.0, 4.0])
    assert found == pytest.approx({"mse": 4.5, "rmse": 4.5**0.5, "mae": 1.5, "r2": -1 / 8})

    strict = Objective(targets=SEVERAL, metric_choices={"recall": None}, threshold=0.8)
    found = scores_of(strict, SCORES, [["a"], ["a", "b"], [], ["c"]])
    assert found == pytest.approx({"recall": 0.5})

    choices = metric_choices(torchmetrics.AUROC("binary"))
    binary = Objective(targets=Targets(CLASSIFICATION, 2), metric_choices=choices)
    assert scores_of(binary, SCORES[:3, :2], [0, 1, 1]) == {"BinaryAUROC": 1}
