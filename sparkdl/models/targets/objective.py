"""The loss and the metrics of a model's scores."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparkdl import user_code
from sparkdl.errors import BadRecord, SettingError, SparkdlError, format_shape
from sparkdl.models.modules.losses import Family, family_of
from sparkdl.models.targets.labels import (
    CLASSIFICATION,
    LABEL,
    MULTILABEL,
    REGRESSION,
    WEIGHT,
    Targets,
)
from sparkdl.models.targets.metrics import ACCURACY, MetricChoices, make_metrics, update_metric

#: The key under which `loss` leaves the scores in the batch, for `evaluate`.
_SCORES = "scores"
#: For each task, the family of torch's losses that fits it, and what such a loss is given.
_EXPECTED = {
    CLASSIFICATION: (Family.CLASS_LOGITS, "logits and class numbers, as CrossEntropyLoss does"),
    MULTILABEL: (Family.BINARY_LOGITS, "logits and 0 or 1 for each, as BCEWithLogitsLoss does"),
    REGRESSION: (Family.AMOUNTS, "predicted and true numbers, as MSELoss does"),
}


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A task's `make_batch`, `loss`, `metrics` and `evaluate` hand their labels over to this."""

    targets: Targets
    #: The user's loss of scores and labels. None is the usual one for the targets.
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    label_smoothing: float = 0.0
    #: The weight of each class's rows or, for several labels in a row, of each class's positives.
    class_weights: tuple[float, ...] = ()
    #: The mean weight of the training rows and of the validation rows, if rows have weights.
    #: Dividing by it gives a weighted mean that does not depend on how the rows are batched.
    mean_weights: tuple[float, float] | None = None
    metric_choices: MetricChoices = field(default_factory=dict)
    #: Among several labels, the probability above which a class is predicted.
    threshold: float = 0.5

    def label_batch(self, rows: pa.RecordBatch, training: bool) -> dict[str, Tensor]:
        """The batch's entries LABEL and, if rows have weights, WEIGHT."""
        labels = self.targets.encode(rows.column(LABEL))
        if self.mean_weights is None:
            return {LABEL: labels}
        weights = _row_weights(rows)
        if self.class_weights and self.targets.kind == CLASSIFICATION:
            weights *= torch.tensor(self.class_weights, dtype=weights.dtype)[labels]
        of_training, of_validation = self.mean_weights
        weights /= of_training if training else of_validation
        return {LABEL: labels, WEIGHT: weights.float()}

    def loss(self, scores: Tensor, batch: MutableMapping[str, Any]) -> dict[str, Tensor]:
        """What a task's `loss` returns. `scores` is N x the targets' count."""
        labels = batch[LABEL]
        scores = scores.float()
        if self.targets.kind == REGRESSION:
            scores = scores.reshape(labels.shape)
        batch[_SCORES] = scores.detach()
        result = {"loss": self._mean_loss(scores, labels, batch.get(WEIGHT))}
        if self.targets.kind != REGRESSION and self.metric_choices.get(ACCURACY) is None:
            result[ACCURACY] = self._are_right(scores, labels).float().mean()
        return result

    def metrics(self) -> dict[str, Any]:
        return make_metrics(self.metric_choices, self.targets, self.threshold)

    def evaluate(self, batch: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """`loss` has seen the batch, so the model need not run again."""
        for name, metric in metrics.items():
            with user_code.running(f'the metric "{name}"'):
                update_metric(metric, self.targets, batch[_SCORES], batch[LABEL])

    def check(self) -> None:
        """Try the loss and the metrics on made-up scores, so that a mistake shows at once."""
        family, expected = _EXPECTED[self.targets.kind]
        if self.own_loss is not None and family_of(self.own_loss) not in (family, Family.UNKNOWN):
            raise SettingError(
                f'this loss does not fit task="{self.targets.kind}", where a loss takes {expected}.'
            )
        # With as many rows as scores, a result for each class would pass for one for each row.
        rows = 4 if self.targets.count == 3 else 3
        scores = torch.linspace(-1, 1, rows * self.targets.count).reshape(rows, -1)
        batch = {LABEL: self._made_up_labels(rows)}
        if self.mean_weights:
            batch[WEIGHT] = torch.ones(rows)
        self.loss(scores, batch)
        self.evaluate(batch, self.metrics())

    def _made_up_labels(self, rows: int) -> Tensor:
        labels = torch.arange(rows) % 2
        if self.targets.kind == CLASSIFICATION:
            return labels
        if self.targets.kind == REGRESSION and not self.targets.is_vector:
            return labels.float()
        return labels.float()[:, None].repeat(1, self.targets.count)

    def _mean_loss(self, scores: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        weighs_positives = bool(self.class_weights) and self.targets.kind == MULTILABEL
        if weights is None and not weighs_positives:
            return self._call(self._function(scores.device), scores, labels).mean()
        losses = self._call(_unreduced(self._function(scores.device)), scores, labels)
        if weighs_positives:
            _require_shape(losses, scores.shape, "one value for each row and class")
            losses = losses * (1 + labels * (scores.new_tensor(self.class_weights) - 1))
        if weights is not None:
            _require_shape(losses, scores.shape[:1], "one value for each row")
            losses = losses.reshape(len(weights), -1).mean(1) * weights
        return losses.mean()

    def _function(self, device: torch.device) -> Callable[..., Tensor]:
        if isinstance(self.own_loss, nn.Module):
            # It may have weights for the classes.
            return self.own_loss.to(device)
        if self.own_loss is not None:
            return self.own_loss
        if self.targets.kind == CLASSIFICATION:
            return partial(F.cross_entropy, label_smoothing=self.label_smoothing)
        return F.mse_loss if self.targets.kind == REGRESSION else F.binary_cross_entropy_with_logits

    def _call(self, function: Callable[..., Tensor], scores: Tensor, labels: Tensor) -> Tensor:
        with user_code.running("the Param loss"):
            result: object = function(scores, labels)
        if not isinstance(result, Tensor):
            raise SparkdlError(f"loss returned a {type(result).__name__}, not a tensor.")
        return result

    def _are_right(self, scores: Tensor, labels: Tensor) -> Tensor:
        """A row with several labels is right only if all of them are."""
        if self.targets.kind == CLASSIFICATION:
            return scores.argmax(1) == labels
        return ((scores.sigmoid() > self.threshold) == (labels > 0.5)).all(1)


def guesses(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """For the report: each row's class, the classifier's guess, and how sure that is."""
    return {"actual": labels, "guess": scores.argmax(1), "confidence": scores.softmax(1).amax(1)}


def _row_weights(rows: pa.RecordBatch) -> Tensor:
    if WEIGHT not in rows.schema.names:
        return torch.ones(len(rows), dtype=torch.float64)
    weights = rows.column(WEIGHT).to_numpy(zero_copy_only=False)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise BadRecord("its weight must be a number, 0 or more.")
    return torch.tensor(weights, dtype=torch.float64)


def _unreduced(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The same loss with no mean taken, where it has torch's option for that."""
    if hasattr(loss, "reduction"):
        copied: Any = copy.copy(loss)
        copied.reduction = "none"
        unreduced: Callable[..., Tensor] = copied
        return unreduced
    if "reduction" in inspect.signature(loss).parameters:
        return partial(loss, reduction="none")
    return loss


def _require_shape(losses: Tensor, shape: torch.Size, meaning: str) -> None:
    if losses.shape[: len(shape)] != shape:
        raise SettingError(
            f"under weightCol or classWeight, loss must return {meaning}. It returned "
            f"{format_shape(losses.shape)}, and not {format_shape(shape)}. Leave out its mean."
        )
