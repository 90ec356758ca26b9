"""The one evaluator: runs a model without learning, for validation, test and prediction."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from sparkdl.engine.accelerator import Accelerator

T = TypeVar("T")


class Evaluator:
    """The caller brings the batches and keeps the results. This decides how each is computed."""

    def __init__(
        self, accelerator: Accelerator, on_batch: Callable[[], object] = lambda: None
    ) -> None:
        """`on_batch` hears of each finished batch, as a sign of life."""
        self._accelerator = accelerator
        self._on_batch = on_batch

    def run(self, seed: Sequence[int], forward: Callable[[], T]) -> T:
        """Call `forward` for one batch: in the job's precision, seeded, and with no gradients."""
        accelerator = self._accelerator
        with accelerator.settings(), accelerator.autocast(), torch.no_grad():
            accelerator.seed(*seed)
            result = forward()
            accelerator.end_step()
        self._on_batch()
        return result
