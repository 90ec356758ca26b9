"""The score of an estimator's trial: which way it is better, and its value after a fit."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from sparkdl import pickling
from sparkdl.engine.metrics import create_metrics
from sparkdl.errors import SettingError, SparkdlError, suggest_or_list
from sparkdl.ml.params import Training
from sparkdl.ml.targets import LearnsTargets
from sparkdl.ml.task_model import HasTask
from sparkdl.ml.text_generator import TextGenerator
from sparkdl.models.targets.labels import Targets
from sparkdl.models.targets.metrics import known_names, make_metrics
from sparkdl.report.history import History
from sparkdl.search.scheduling import EndsSearch

_GOALS = {"min": "minimize", "max": "maximize"}
#: The Params that change what the validation's loss means.
_LOSS_PARAMS = ("loss", "labelSmoothing", "classWeight", "weightCol", "labelCol", "task")
#: A generator's loss is a mean over tokens, and these decide which tokens there are.
_TOKEN_PARAMS = ("model", "maxLength")


class NoSuchScore(EndsSearch):
    """The validation does not give the metric as one number."""


def ask_for_metric(estimator: Training, metric: str) -> None:
    """Makes a ready-made classifier or regressor compute the metric, as its monitor would."""
    if not isinstance(estimator, LearnsTargets) or metric == "loss":
        return
    choices = estimator._get("metrics")
    if metric.partition("/")[0] in choices:
        return
    names = known_names(_example_targets(estimator))
    if metric not in names:
        hint = suggest_or_list(metric, ["loss", *names, *choices])
        raise SettingError(f'the metric "{metric}" is not a score of this estimator.{hint}')
    estimator.setParams(metrics={**choices, metric: None})


def require_comparable(estimator: Training, metric: str, keys: Iterable[str], where: str) -> None:
    """Refuses to rank by the loss if one of `keys`, the Params that vary, changes its meaning."""
    if metric != "loss":
        return
    changing = set(_LOSS_PARAMS)
    if isinstance(estimator, TextGenerator):
        changing.update(_TOKEN_PARAMS)
    if isinstance(estimator, HasTask):
        # A Task holds the model too, which may vary.
        changing.remove("task")
    if found := changing.intersection(keys):
        raise SettingError(
            f'trials with another "{min(found)}" have losses that cannot be compared. Give '
            f"another metric, or take it out of {where} and set it on the estimator."
        )


def require_prunable(estimators: Iterable[Training]) -> None:
    if all(estimator._get("epochs") <= 1 for estimator in estimators):
        raise SettingError(
            "a pruner ends a trial between its epochs, but these have only one. Raise their "
            "epochs, or remove the pruner."
        )


def choose_goal(metric: str, given: str | None, estimators: Iterable[Training]) -> str:
    """Returns the goal that the user gave or that the trials' estimators imply, if they agree."""
    known: dict[str, str | None] = {}
    goals = set()
    for estimator in estimators:
        modes = _known_modes(estimator, metric)
        known |= modes
        if mode := modes.get(metric):
            goals.add(_GOALS[mode])
    if len(goals) > 1:
        raise SettingError(
            f'some trials keep the epoch with the lowest "{metric}", and others that with the '
            "highest. Give them one monitorMode."
        )
    if goals:
        goal = goals.pop()
        if given not in (None, goal):
            end = "lowest" if goal == "minimize" else "highest"
            raise SettingError(
                f'goal is "{given}", but the metric "{metric}" is best at its {end}. Remove goal.'
            )
        return goal
    if given:
        return given
    remedy = 'set goal to "minimize" or "maximize".'
    if metric in known:
        raise SettingError(
            f'the metric "{metric}" does not say whether higher is better, so {remedy}'
        )
    raise SettingError(
        f'the metric "{metric}" is not known to be a validation score of this estimator.'
        f"{suggest_or_list(metric, known)} For a value that the loss logs, or one entry of a "
        f"metric, also {remedy}"
    )


def _known_modes(estimator: Training, metric: str) -> dict[str, str | None]:
    """Returns the scores that are known before a fit, each with "min", "max" or else None."""
    modes: dict[str, str | None] = {"loss": "min"}
    for name, each in _metrics_of(estimator).items():
        higher_is_better = getattr(each, "higher_is_better", None)
        modes[name] = {True: "max", False: "min", None: None}[higher_is_better]
    watching = estimator.copy()
    if estimator._get("monitor") != metric:
        watching.setParams(monitor=metric, monitorMode=None)
    # A ready-made stage fills in monitorMode for the scores that it logs itself.
    if mode := watching._training_options().monitorMode:
        modes[metric] = mode
    return modes


def _metrics_of(estimator: Training) -> Mapping[str, Any]:
    if isinstance(estimator, LearnsTargets):
        targets = _example_targets(estimator)
        return make_metrics(estimator._get("metrics"), targets, estimator._get("threshold"))
    if isinstance(estimator, HasTask) and estimator._get("task") is not None:
        return create_metrics(pickling.deep_copy(estimator._task(), "the task"))
    return {}


def _example_targets(estimator: LearnsTargets) -> Targets:
    """Neither the names of the metrics nor their directions depend on the number of classes."""
    return Targets(estimator._get("task"), count=2)


def epoch_score(row: Mapping[str, Any], metric: str) -> float:
    """`row` is the row of the history for the end of an epoch."""
    scores = row["validation"]
    if metric not in scores:
        raise NoSuchScore(
            f'the metric is "{metric}", but the validation has no such score.'
            f"{suggest_or_list(metric, scores)}"
        )
    if len(scores[metric]) != 1:
        raise NoSuchScore(
            f'a search needs one number, but the metric "{metric}" has {len(scores[metric])}. '
            "Average it, or give another metric."
        )
    return float(scores[metric][0])


def final_score(history: History, metric: str) -> float:
    """Returns the score of the epoch whose weights the fitted model has."""
    validated = [row for row in history if row["validation"]]
    value = epoch_score(history.best or validated[-1], metric)
    if not math.isfinite(value):
        raise SparkdlError(f"its {metric} is {value}.")
    return value
