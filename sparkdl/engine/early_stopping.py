"""Keeps the epoch with the best validation score, and says when patience has run out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl.config.training import TrainingOptions
from sparkdl.errors import SettingError, suggest_or_list


def score_mode(options: TrainingOptions, metrics: Mapping[str, Any]) -> str:
    """Whether the watched score, or else the loss, is better at its "min" or at its "max"."""
    name = options.watched_score or "loss"
    if options.monitorMode:
        return options.monitorMode
    if name == "loss":
        return "min"
    if name not in metrics:
        raise SettingError(
            f'monitor is "{name}", which is not one of the task\'s metrics.'
            f"{suggest_or_list(name, ['loss', *metrics])} For a value that the loss logs, or one "
            'entry of a metric, also set monitorMode to "min" or "max".'
        )
    higher_is_better = getattr(metrics[name], "higher_is_better", None)
    if higher_is_better is None:
        raise SettingError(
            f'the metric "{name}" does not say whether higher is better. Set monitorMode to "min" '
            'or "max".'
        )
    return "max" if higher_is_better else "min"


def single_score(name: str, scores: Mapping[str, Sequence[float]]) -> float:
    if name not in scores:
        raise SettingError(
            f'monitor is "{name}", but the validation has no such score.'
            f"{suggest_or_list(name, scores)}"
        )
    if len(scores[name]) != 1:
        raise SettingError(
            f'monitor needs one number, but "{name}" has {len(scores[name])}. Average it, or '
            "watch another score."
        )
    return scores[name][0]


class EarlyStopping:
    def __init__(self, mode: str, patience: int | None) -> None:
        self._sign = 1 if mode == "min" else -1
        self._patience = patience
        self.best_iteration: int | None = None
        self._best_score = math.nan
        self._epochs_since_best = 0

    def note(self, iteration: int, score: float) -> bool:
        """Returns True if the training should end. A score of NaN is never the best."""
        is_first = self.best_iteration is None and not math.isnan(score)
        if is_first or self._sign * score < self._sign * self._best_score:
            self.best_iteration = iteration
            self._best_score = score
            self._epochs_since_best = 0
        else:
            self._epochs_since_best += 1
        return self._patience is not None and self._epochs_since_best >= self._patience

    def state(self) -> dict[str, Any]:
        return {
            "iteration": self.best_iteration,
            "score": self._best_score,
            "epochs_since": self._epochs_since_best,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.best_iteration = state["iteration"]
        self._best_score = state["score"]
        self._epochs_since_best = state["epochs_since"]
