"""The Param `metrics`: those that have names, and what every metric is given."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from sparkdl.config.settings import names
from sparkdl.errors import SettingError, suggest_or_list
from sparkdl.models.targets.labels import CLASSIFICATION, REGRESSION, Targets

#: Every classifier logs this beside its loss, so it needs no metric.
ACCURACY = "accuracy"
_OF_CLASSES = (ACCURACY, "f1", "precision", "recall", "auc")
_OF_NUMBERS = ("mse", "rmse", "mae", "r2")

#: For each name, the user's torchmetrics.Metric, or None for the metric of that name.
MetricChoices = Mapping[str, Any]


def metric_choices(value: Any) -> MetricChoices:
    """Takes names, metrics, a list of either, or a dict of metrics."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return dict.fromkeys(names(value))
    # A metric is callable, and has no end if it is iterated.
    is_list = isinstance(value, Iterable) and not callable(value)
    choices: dict[str, Any] = {}
    for each in value if is_list else [value]:
        name = each if isinstance(each, str) else type(each).__name__
        if name in choices:
            raise SettingError(f'has "{name}" twice. Give a dict, with a name for each metric.')
        choices[name] = None if isinstance(each, str) else each
    return choices


def known_names(targets: Targets) -> tuple[str, ...]:
    return _OF_NUMBERS if targets.kind == REGRESSION else _OF_CLASSES


def make_metrics(choices: MetricChoices, targets: Targets, threshold: float) -> dict[str, Any]:
    """New metrics, by name."""
    metrics = {}
    for name, own in choices.items():
        if own is not None:
            metrics[name] = copy.deepcopy(own)
        elif name not in known_names(targets):
            raise SettingError(
                f'metrics has "{name}", which is no metric for the task "{targets.kind}".'
                f"{suggest_or_list(name, known_names(targets))} Give any other as an instance of "
                "torchmetrics.Metric."
            )
        elif targets.kind == REGRESSION:
            metrics[name] = _metric_of_numbers(name)
        elif name != ACCURACY:
            metrics[name] = _metric_of_classes(name, targets, threshold)
    return metrics


def update_metric(metric: Any, targets: Targets, scores: Tensor, labels: Tensor) -> None:
    """A metric gets a classifier's probabilities, or a regression's numbers, and the labels."""
    if targets.kind == REGRESSION:
        metric.update(scores, labels)
    elif targets.kind != CLASSIFICATION:
        metric.update(scores.sigmoid(), (labels > 0.5).long())
    elif targets.count == 2 and type(metric).__name__.startswith("Binary"):
        # torchmetrics' binary metrics have no base class in common.
        metric.update(scores.softmax(1)[:, 1], labels)
    else:
        metric.update(scores.softmax(1), labels)


def _metric_of_numbers(name: str) -> Any:
    # Imported here, since it takes seconds and most fits have no metrics.
    import torchmetrics

    if name == "mae":
        return torchmetrics.MeanAbsoluteError()
    if name == "r2":
        return torchmetrics.R2Score()
    return torchmetrics.MeanSquaredError(squared=name == "mse")


def _metric_of_classes(name: str, targets: Targets, threshold: float) -> Any:
    import torchmetrics

    options: dict[str, Any]
    if targets.kind == CLASSIFICATION:
        options = {"task": "multiclass", "num_classes": targets.count}
    else:
        options = {"task": "multilabel", "num_labels": targets.count}
    if name == "auc":
        # In a plain mean, a class with no validation rows would count as an AUC of 0.
        return torchmetrics.AUROC(average="weighted", **options)
    kinds: dict[str, Any] = {
        "f1": torchmetrics.F1Score,
        "precision": torchmetrics.Precision,
        "recall": torchmetrics.Recall,
    }
    return kinds[name](average="macro", threshold=threshold, **options)
