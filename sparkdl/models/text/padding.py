"""Runs a model over a batch in several passes, each of rows with about the same length.

A model computes as much for padding as for text, and most of a batch of mixed texts is padding.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl.arrays import Array
from sparkdl.data.padding import rounded_lengths
from sparkdl.engine.sharding.parts import is_sharded
from sparkdl.models.text.pretrained import Pretrained

#: The keywords of a model's forward, each of N x the longest row.
Inputs = Mapping[str, Tensor]

#: What one more pass costs, in tokens. It is about 30 for MiniLM on one core, and more on several.
_PASS_COST = 48
#: A larger pass is no faster for each token, and needs more memory.
_MOST_TOKENS = 2048
#: The results of these types of model depend on a row's padding, or they fail on very short rows.
_NEED_PADDING = {
    "big_bird",
    "bigbird_pegasus",
    "canine",
    "convbert",
    "fnet",
    "funnel",
    "mobilebert",
    "mra",
    "nystromformer",
    "reformer",
    "yoso",
}


def ignores_padding(pretrained: Pretrained) -> bool:
    """Whether rows may be grouped by length, with no change in the model's results."""
    return pretrained.config["model_type"] not in _NEED_PADDING


def allowed_padding(pretrained: Pretrained) -> AbstractContextManager[object]:
    """Inside, a model that reads its padding gets no more of it on XLA than on a CPU."""
    return nullcontext() if ignores_padding(pretrained) else rounded_lengths(False)


def outputs_by_length(
    pretrained: Pretrained, model: nn.Module, inputs: Inputs, forward: Callable[[Inputs], Tensor]
) -> Tensor:
    """The same as `forward(inputs)`, which calls `model` and gives one entry for each row."""
    if not takes_several_passes(pretrained, model, inputs):
        return forward(inputs)
    groups = length_groups(inputs)
    outputs = torch.cat([forward(without_padding(inputs, rows)) for rows in groups])
    return outputs[torch.cat(groups).argsort()]


def takes_several_passes(pretrained: Pretrained, model: nn.Module, inputs: Inputs) -> bool:
    """An accelerator and compiled code gain from few and even passes.

    Under sharding, all trainers must run the model equally often.
    """
    if torch.compiler.is_compiling() or not inputs["attention_mask"].is_cpu:
        return False
    # A mixture of experts may add a loss over the whole batch, which balances the experts.
    if pretrained.config.get("output_router_logits") or not ignores_padding(pretrained):
        return False
    return not any(map(is_sharded, model.parameters()))


def length_groups(inputs: Inputs) -> list[Tensor]:
    """The rows of each pass."""
    lengths, order = inputs["attention_mask"].sum(1).sort(stable=True)
    return list(order.tensor_split(_cheapest_cuts(lengths.numpy())))


def without_padding(inputs: Inputs, rows: Tensor) -> dict[str, Tensor]:
    """Those rows, padded only to the longest of them."""
    is_used = inputs["attention_mask"][rows].bool().any(0)
    return {name: values[rows][:, is_used] for name, values in inputs.items()}


def _cheapest_cuts(lengths: Array) -> list[int]:
    """Where to cut the ascending `lengths`, so that the passes cost the least in all."""
    # For each number of rows: their least cost, and the row at which their last pass then starts.
    costs = np.zeros(len(lengths) + 1, np.int64)
    starts = [0]
    for end, longest in enumerate(lengths.tolist(), 1):
        most_rows = max(1, _MOST_TOKENS // longest)
        candidates = np.arange(max(0, end - most_rows), end)
        totals = costs[candidates] + (end - candidates) * longest + _PASS_COST
        costs[end] = totals.min()
        starts.append(int(candidates[totals.argmin()]))
    cuts = []
    start = starts[-1]
    while start:
        cuts.append(start)
        start = starts[start]
    return cuts[::-1]
