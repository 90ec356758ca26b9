"""How a task is trained. The estimators have these as Params, and Trainer as keywords."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sparkdl.config.settings import (
    above_zero,
    boolean,
    choice,
    names,
    number,
    positive,
    text,
    whole,
)
from sparkdl.errors import SettingError

#: Sees each epoch's row of the history, on the driver. If it returns True, the training stops.
Callback = Callable[[dict[str, Any]], object]


def at_least_zero(value: object) -> float:
    if (amount := number(value)) < 0:
        raise SettingError(f"must be 0 or more, not {value!r}.")
    return amount


def _seed(value: object) -> int:
    if (seed := whole(value)) >= 1 << 63:
        raise SettingError(f"must be below 2 ** 63, not {value!r}.")
    return seed


def _functions(value: Any) -> list[Callback]:
    listed = list(value) if isinstance(value, Iterable) and not callable(value) else [value]
    if not all(map(callable, listed)):
        raise SettingError(f"must be a list of functions, not {value!r}.")
    return listed


@dataclass(frozen=True)
class Option:
    name: str
    convert: Callable[[Any], Any]
    default: Any
    help: str


def _option(convert: Callable[[Any], Any], default: Any, help: str) -> Any:
    return field(default_factory=lambda: default, metadata={"option": (convert, default, help)})


@dataclass(frozen=True)
class TrainingOptions:
    """The fields have the names that users type."""

    batchSize: int = _option(positive, 32, "Records in a batch, on each trainer or task.")
    accumulate: int = _option(positive, 1, "Batches whose gradients make one update.")
    epochs: float = _option(above_zero, 1.0, "Passes over the training rows. It may be a fraction.")
    optimizer: str = _option(choice("adamw", "adam", "sgd"), "adamw", "adamw, adam or sgd.")
    learningRate: float | None = _option(
        at_least_zero, None, "The peak rate: 0.001 for Adam and AdamW, 0.01 for SGD."
    )
    weightDecay: float = _option(at_least_zero, 0.0, "Weight decay.")
    schedule: str = _option(
        choice("cosine", "constant"), "cosine", "cosine, after a short warm-up, or constant."
    )
    clipGradNorm: float | None = _option(
        above_zero, None, "The largest norm of an update's gradients."
    )
    frozenLayers: Sequence[str] = _option(
        names, [], "Layers or submodules that do not learn. * is a wildcard."
    )
    sharding: str = _option(
        choice("none", "full"),
        "none",
        "full splits the weights, the gradients and the optimizer's state over the trainers.",
    )
    activationCheckpointing: bool = _option(
        boolean,
        False,
        "Compute each block's activations again in the backward pass, to save memory.",
    )
    validationIndicatorCol: str | None = _option(
        text, None, "True for the rows that validate each epoch."
    )
    monitor: str | None = _option(
        text, None, 'Keep the epoch that is best by this metric, or by "loss".'
    )
    monitorMode: str | None = _option(
        choice("min", "max"), None, "min or max, for a metric that does not say which is better."
    )
    patience: int | None = _option(
        positive, None, "Stop after this many epochs with no better score, and keep the best."
    )
    callbacks: Sequence[Callback] = _option(
        _functions, [], "Functions that see each epoch's scores. True stops the training."
    )
    seed: int = _option(_seed, 0, "Fixes fresh weights, the order and every draw.")
    checkpointDir: str | None = _option(
        text,
        None,
        "Keeps checkpoints, from which the same fit goes on later.",
    )
    #: The names of those that the user has set.
    given: frozenset[str] = frozenset()

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "TrainingOptions":
        """Checks each value. None stands for the default."""
        checked = {}
        for name, value in values.items():
            try:
                if value is not None:
                    checked[name] = OPTIONS[name].convert(value)
            except SettingError as error:
                raise SettingError(f"{name} {error}") from None
        options = cls(**checked, given=frozenset(checked))
        options._check_together()
        return options

    @property
    def watched_score(self) -> str | None:
        """The validation score by which the best epoch is kept, if one is."""
        return self.monitor or ("loss" if self.patience else None)

    def _check_together(self) -> None:
        if self.monitorMode and not self.monitor:
            raise SettingError("monitorMode means nothing without monitor. Set that, or remove it.")

    def require_validation(self, has_validation: bool) -> None:
        if self.watched_score and not has_validation:
            name = "monitor" if self.monitor else "patience"
            raise SettingError(
                f"{name} watches the validation {self.watched_score}, so it needs a "
                "validationIndicatorCol, or Shards with validation."
            )


OPTIONS: dict[str, Option] = {
    each.name: Option(each.name, *each.metadata["option"])
    for each in fields(TrainingOptions)
    if each.metadata
}
