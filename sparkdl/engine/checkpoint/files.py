"""The files of a task's checkpoint, which are the same whatever the number of trainers."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparkdl import pickling
from sparkdl.engine.checkpoint.tensor_file import fits_tensor_file
from sparkdl.engine.checkpoint.weights import serialize_tensors
from sparkdl.storage.large_files import Contents

WEIGHTS = "weights.safetensors"
#: The optimizer's tensors. Each is named by its parameter's number and its key, as in "3.exp_avg".
OPTIMIZER = "optimizer.safetensors"
#: The rest of the optimizer, the scheduler, and the best score so far.
STATE = "state.pkl"
#: The weights of the best epoch so far, if a score is watched.
BEST = "best.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    iteration: int
    files: Mapping[str, Contents]


def split_optimization(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """From `Optimization.state`: what goes into STATE, and what goes into OPTIMIZER."""
    tensors = {}
    rest = {}
    for number, values in state["optimizer"].get("state", {}).items():
        if not (isinstance(number, int) and isinstance(values, dict)):
            rest[number] = values
            continue
        rest[number] = {}
        for key, value in values.items():
            if isinstance(key, str) and fits_tensor_file(value):
                tensors[f"{number}.{key}"] = value
            else:
                rest[number][key] = value
    return {**state, "optimizer": {**state["optimizer"], "state": rest}}, tensors


def from_version_2(files: Mapping[str, Contents]) -> dict[str, Contents]:
    """Up to version 2, STATE also held the optimizer's tensors and the best weights."""
    state = pickle.loads(bytes(files[STATE]))
    state["optimization"], tensors = split_optimization(state["optimization"])
    best = state["best"].pop("weights")
    migrated = {
        WEIGHTS: files[WEIGHTS],
        OPTIMIZER: serialize_tensors(tensors),
        STATE: pickling.dumps(state, "the optimizer's state"),
    }
    return migrated | ({BEST: best} if best else {})
