"""The losses that have names, and what torch's own losses expect of outputs and labels."""

import enum
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional

from sparkdl.errors import SettingError, suggest_or_list

NAMED_LOSSES = {
    "mse": nn.MSELoss,
    "l1": nn.L1Loss,
    "huber": nn.HuberLoss,
    "cross_entropy": nn.CrossEntropyLoss,
    "binary_cross_entropy": nn.BCEWithLogitsLoss,
}
_DEFAULT_IGNORED_LABEL = -100


class Family(enum.Enum):
    """What a loss takes the outputs for."""

    CLASS_LOGITS = enum.auto()
    CLASS_LOG_PROBABILITIES = enum.auto()
    BINARY_LOGITS = enum.auto()
    BINARY_PROBABILITIES = enum.auto()
    AMOUNTS = enum.auto()
    #: Any other loss. Only trying it tells what it takes.
    UNKNOWN = enum.auto()

    @property
    def is_of_classes(self) -> bool:
        return self in (Family.CLASS_LOGITS, Family.CLASS_LOG_PROBABILITIES)

    @property
    def is_binary(self) -> bool:
        return self in (Family.BINARY_LOGITS, Family.BINARY_PROBABILITIES)


_FAMILIES: list[tuple[type, object, Family]] = [
    (nn.CrossEntropyLoss, functional.cross_entropy, Family.CLASS_LOGITS),
    (nn.NLLLoss, functional.nll_loss, Family.CLASS_LOG_PROBABILITIES),
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, Family.BINARY_LOGITS),
    (nn.BCELoss, functional.binary_cross_entropy, Family.BINARY_PROBABILITIES),
    (nn.MSELoss, functional.mse_loss, Family.AMOUNTS),
    (nn.L1Loss, functional.l1_loss, Family.AMOUNTS),
    (nn.HuberLoss, functional.huber_loss, Family.AMOUNTS),
    (nn.SmoothL1Loss, functional.smooth_l1_loss, Family.AMOUNTS),
    (nn.PoissonNLLLoss, functional.poisson_nll_loss, Family.AMOUNTS),
]


def make_loss(loss: Any) -> Any:
    """The function for a value of the Param `loss`."""
    if isinstance(loss, str):
        if loss not in NAMED_LOSSES:
            raise SettingError(f"loss cannot be {loss!r}.{suggest_or_list(loss, NAMED_LOSSES)}")
        loss = NAMED_LOSSES[loss]
    if not callable(loss):
        raise SettingError(f"loss must be a function or a name, not {loss!r}.")
    return loss() if isinstance(loss, type) else loss


def family_of(loss: object) -> Family:
    if isinstance(loss, partial):
        return family_of(loss.func)
    for loss_class, function, family in _FAMILIES:
        if isinstance(loss, loss_class) or loss is function:
            return family
    return Family.UNKNOWN


def is_torchs_own(loss: object) -> bool:
    """Such a loss takes one tensor. A subclass of it may take more."""
    if isinstance(loss, partial):
        return is_torchs_own(loss.func)
    return any(
        type(loss) is loss_class or loss is function for loss_class, function, _ in _FAMILIES
    )


def ignored_label(loss: object) -> int | None:
    """The label that a loss of classes leaves out. None for other losses."""
    if not (family_of(loss).is_of_classes and is_torchs_own(loss)):
        return None
    if isinstance(loss, partial):
        return int(loss.keywords.get("ignore_index", _DEFAULT_IGNORED_LABEL))
    return int(getattr(loss, "ignore_index", _DEFAULT_IGNORED_LABEL))
