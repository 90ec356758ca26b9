"""A solver's update, for a device that repeats what it has recorded."""

from collections.abc import Callable
from functools import partial

import torch

from sparkdl.engine.accelerator import Accelerator
from sparkdl.errors import first_line
from sparkdl.models.caffe.training.rules import Numbers
from sparkdl.models.caffe.training.updater import Updater

Update = Callable[[Numbers], None]


def create_update(
    updater: Updater, accelerator: Accelerator, cuda_graph: bool, note: Callable[[str], object]
) -> Update:
    if cuda_graph and accelerator.has_graphs:
        return ReplayedUpdate(updater, accelerator, note)
    if accelerator.compiles_each_shape:
        return partial(_compiled_update, updater, accelerator)
    return updater.apply


def _compiled_update(updater: Updater, accelerator: Accelerator, numbers: Numbers) -> None:
    """The numbers are an input of the step's program, so a new rate needs no new program."""
    scalars = accelerator.upload_tensor(torch.tensor(numbers, dtype=torch.float32))
    updater.read_weights()
    updater.apply(Numbers(*scalars))
    updater.write_weights()


class ReplayedUpdate:
    """The update is a graph of its own, so that an exchange or further batches may precede it."""

    def __init__(
        self, updater: Updater, accelerator: Accelerator, note: Callable[[str], object]
    ) -> None:
        self._updater = updater
        self._accelerator = accelerator
        self._note = note
        self._scalars = [torch.zeros((), device=accelerator.device) for _ in Numbers._fields]
        #: The values that the scalars have.
        self._values = Numbers(rate=0.0, correction=0.0, epsilon=0.0)
        self._calls = 0
        self._replay: Callable[[], object] | None = None

    def __call__(self, numbers: Numbers) -> None:
        for scalar, old, new in zip(self._scalars, self._values, numbers, strict=True):
            if new != old:
                # The value travels with the kernel, so the host may run ahead of the device.
                scalar.fill_(new)
        self._values = numbers
        self._calls += 1
        # The first update is eager, since CUDA loads its kernels then.
        if self._calls == 2:
            self._record()
        if self._replay:
            self._replay()
        else:
            self._apply()

    def _apply(self) -> None:
        self._updater.apply(Numbers(*self._scalars))

    def _record(self) -> None:
        try:
            self._replay, _ = self._accelerator.record(self._apply)
        except RuntimeError as error:
            cause = first_line(error)[:200]
            self._note(f"The update runs eagerly: it could not be captured ({cause}).")
