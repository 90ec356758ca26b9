"""Where the trainers' time went, and what to do about it."""

from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import Any

#: "other" is validation and snapshots.
PHASES = ("setup", "data", "gradients", "updates", "communication", "other")
#: Shorter runs are mostly their first steps.
_LEAST_S = 2

Trainers = Sequence[Mapping[str, Any]]


def shares(trainers: Trainers) -> dict[str, float]:
    seconds = {phase: mean(each["seconds"][phase] for each in trainers) for phase in PHASES}
    parts = {
        "data": seconds["data"],
        "compute": seconds["gradients"] + seconds["updates"],
        "communication": seconds["communication"],
    }
    return {name: part / (sum(parts.values()) or 1) for name, part in parts.items()}


def has_steps(trainers: Trainers) -> bool:
    """Trainers that restart from the last iteration take no step."""
    return bool(trainers) and any(shares(trainers).values())


def describe_split(trainers: Trainers) -> str:
    parts = ", ".join(f"{name} {share:.0%}" for name, share in shares(trainers).items())
    return f"Time: {parts}."


def straggler(trainers: Trainers) -> Mapping[str, Any] | None:
    """One whose own work on a batch takes half as long again as the others'."""
    slowest, *others = sorted(trainers, key=_seconds_a_batch, reverse=True)
    if others and _seconds_a_batch(slowest) > 1.5 * median(map(_seconds_a_batch, others)):
        return slowest
    return None


def advice(trainers: Trainers, is_task: bool = False) -> str | None:
    if max(sum(each["seconds"][phase] for phase in PHASES[1:5]) for each in trainers) < _LEAST_S:
        return None
    split = shares(trainers)
    if slow := straggler(trainers):
        return (
            f"Rank {slow['rank']} on {slow['host']} is a straggler: it takes "
            f"{_seconds_a_batch(slow) * 1000:,.0f} ms for a batch. Under updateType SBP or ASP, "
            "the others do not wait for it."
        )
    if split["data"] > 0.3:
        remedy = (
            "prepare the rows beforehand, so that making a batch takes less work"
            if is_task
            else "store smaller images with `sparkdl convert -resize`"
        )
        return f"Reading holds training back. Give the trainers more cores, or {remedy}."
    if split["communication"] > 0.4:
        return (
            "The network holds training back. Exchange less often (syncFrequency NBATCHES, and a "
            "higher nbatches), or fewer bytes (compression)."
        )
    if split["compute"] > 0.9:
        return "Computing is the limit, so more trainers, cores or GPUs would help."
    return None


def _seconds_a_batch(trainer: Mapping[str, Any]) -> float:
    return float(
        (trainer["seconds"]["data"] + trainer["seconds"]["gradients"]) / max(1, trainer["batches"])
    )
