"""A fit's Params and scores, in the forms that MLflow accepts."""

import re
from collections.abc import Mapping
from typing import Any

#: MLflow refuses a second value for a key. No key of the user's or of autolog's starts so.
PARAM_PREFIX = "sparkdl."
METRIC_PREFIXES = ("train/", "validation/", "best/")
_LONGEST_VALUE = 6000
#: MLflow allows 250, and a number may be added to a name.
_LONGEST_NAME = 240


def param_texts(params: Mapping[str, object]) -> dict[str, str]:
    """Returns MLflow's key and text for each Param that has a value."""
    texts = {}
    for name, value in params.items():
        if value is None:
            continue
        text = value if isinstance(value, str) else _describe(value)
        if len(text) > _LONGEST_VALUE:
            text = text[: _LONGEST_VALUE - 3] + "..."
        texts[PARAM_PREFIX + name] = text
    return texts


def _describe(value: object) -> str:
    """Returns a text with no memory addresses, which would make equal fits look different."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__
    try:
        return re.sub(r" at 0x[0-9a-f]+>", ">", repr(value))
    except Exception:
        return type(value).__name__


def row_metrics(row: Mapping[str, Any]) -> dict[tuple[str, str], float]:
    """Returns the single numbers in a row of the history, by their group and their name."""
    metrics = {}
    for name in ("loss", "rate", "imagesPerSecond", "epoch"):
        if row.get(name) is not None:
            metrics["train", name] = row[name]
    for name, value in row.get("logged", {}).items():
        metrics["logged", name] = value
    return metrics | score_metrics(row, "validation")


def score_metrics(row: Mapping[str, Any], group: str) -> dict[tuple[str, str], float]:
    """Returns those of the row's validation scores that are one number."""
    scores = row["validation"] or {}
    return {(group, name): values[0] for name, values in scores.items() if len(values) == 1}


class MetricKeys:
    """Gives each metric a key that MLflow accepts, and that no other metric has."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], str] = {}

    def key_of(self, group: str, name: str) -> str:
        if (group, name) not in self._keys:
            # The values that a loss logs are beside the loss, as they are in TensorBoard.
            prefix = "train" if group == "logged" else group
            self._keys[group, name] = self._unused(_acceptable(f"{prefix}/{name}"))
        return self._keys[group, name]

    def _unused(self, wanted: str) -> str:
        key = wanted
        number = 1
        while key in self._keys.values():
            number += 1
            key = f"{wanted}_{number}"
        return key


def _acceptable(key: str) -> str:
    """MLflow takes a key for a relative path, which must be in its normal form."""
    parts = re.sub(r"[^\w./ -]", "_", key[:_LONGEST_NAME]).split("/")
    return "/".join("_" if part in ("", ".", "..") else part for part in parts)
