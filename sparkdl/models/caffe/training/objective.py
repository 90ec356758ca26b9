"""A net's loss and gradients for one batch: eager, compiled, or replayed as a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl.engine.accelerator import Accelerator
from sparkdl.errors import first_line
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.net.compiling import compile_function, is_repeatable
from sparkdl.models.caffe.training.module_state import ModuleState
from sparkdl.models.caffe.training.state import TrainingState

Inputs = Mapping[str, Tensor]
Result = tuple[Tensor, Sequence[Tensor | None]]

#: CUDA's libraries choose their kernels, and allocate, in the first steps.
_EAGER_STEPS = 3


class _Graph(NamedTuple):
    replay: Callable[[], object]
    #: The tensors that a replay reads, and those that it writes.
    inputs: dict[str, Tensor]
    result: Result


class Objective:
    """What cannot be compiled or replayed runs eagerly, after a `note` that says why."""

    def __init__(
        self,
        job: TrainingJob,
        state: TrainingState,
        accelerator: Accelerator,
        note: Callable[[str], object],
        has_one_batch: bool,
    ) -> None:
        """With `has_one_batch`, `accumulate` gets the same `is_first` and `share` every time."""
        self._net = state.net
        self._updater = state.updater
        self._has_one_batch = has_one_batch
        self._trained = state.updater.trained
        self._note = note
        self._accelerator = accelerator
        self._weights = dict(state.net.graph.loss_weights)
        self._compiles = job.compiles
        self._cuda_graph = job.cuda_graph
        self._loss: Callable[[Inputs], Tensor] = self._eager_loss
        self._graph: _Graph | None = None
        self._recorded_modules: ModuleState | None = None
        self._calls = 0
        self._first_shapes: list[torch.Size] = []
        for node in (step.node for step in state.route.steps):
            if (self._compiles or self._cuda_graph) and not is_repeatable(node.layer):
                note(f'The step runs eagerly: layer "{node.name}" cannot be compiled or replayed.')
                self._compiles = self._cuda_graph = False
        if self._cuda_graph and not accelerator.has_graphs:
            note("The step runs eagerly: cudaGraph needs a GPU.")
            self._cuda_graph = False

    @property
    def is_eager(self) -> bool:
        """Only then do the gradients arrive one by one."""
        return not (self._compiles or self._cuda_graph or self._loss != self._eager_loss)

    def accumulate(self, inputs: Inputs, is_first: bool, share: float) -> None:
        """Add a batch's loss and gradients, times `share`, to the updater's."""
        if self._graph is None and self._cuda_graph and self._is_usual(inputs):
            self._calls += 1
            if self._calls > _EAGER_STEPS:
                self._capture(inputs, is_first, share)
        graph = self._graph
        if graph is None or not self._is_usual(inputs):
            self._add(self.compute(inputs), is_first, share)
            return
        for name, place in graph.inputs.items():
            place.copy_(inputs[name])
        graph.replay()
        if not self._has_one_batch:
            self._add(graph.result, is_first, share)

    def compute(self, inputs: Inputs) -> Result:
        """The loss, and its gradient for each trained tensor, with no graph."""
        if not self._is_usual(inputs):
            result = self._differentiate(self._eager_loss(inputs))
            self.check_modules()
            return result
        if self._compiles:
            self._compiles = False
            self._compile(inputs)
        return self._differentiate(self._loss(inputs))

    def check_modules(self) -> None:
        """Go back to eager steps if a user's module has changed since the step was recorded."""
        if self._recorded_modules is None or self.is_eager:
            return
        if change := self._recorded_modules.first_change():
            self._note(f"The step runs eagerly: {change}.")
            self._loss = self._eager_loss
            self._graph = None
            self._cuda_graph = False

    def _is_usual(self, inputs: Inputs) -> bool:
        """A compiled or captured step holds the sizes of its inputs, and batches may differ."""
        shapes = [value.shape for value in inputs.values()]
        self._first_shapes = self._first_shapes or shapes
        return shapes == self._first_shapes and not self._net.debug

    def _add(self, result: Result, is_first: bool, share: float) -> None:
        loss, gradients = result
        if share != 1:
            loss = loss * share
            gradients = [None if each is None else each * share for each in gradients]
        self._updater.accumulate(loss, gradients, is_first)

    def _eager_loss(self, inputs: Inputs) -> Tensor:
        with self._accelerator.autocast():
            tops = self._net.run(inputs, tuple(self._weights), with_effects=True)
        sums = [top.sum(dtype=torch.float32) if top.dim() else top.float() for top in tops]
        terms = [
            total if weight == 1 else total * weight
            for total, weight in zip(sums, self._weights.values(), strict=True)
        ]
        return sum(terms[1:], terms[0])

    def _differentiate(self, loss: Tensor) -> Result:
        if not (loss.requires_grad and self._trained):
            return loss.detach(), (None,) * len(self._trained)
        return loss.detach(), torch.autograd.grad(loss, self._trained, allow_unused=True)

    def _compile(self, inputs: Inputs) -> None:
        """Tracing and the first call run the net, so its statistics are put back afterwards."""
        state = [
            each for blobs in self._net.params.values() for each in blobs if not each.requires_grad
        ]
        before = [each.clone() for each in state]
        with self._recording("compiled"), self._accelerator.forked_generators():
            compiled = compile_function(self._eager_loss, dict(inputs))
            self._differentiate(compiled(dict(inputs)))
            self._loss = lambda given: compiled(dict(given))
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)

    def _capture(self, inputs: Inputs, is_first: bool, share: float) -> None:
        self._cuda_graph = False
        places = {name: value.clone() for name, value in inputs.items()}

        def work() -> Result:
            result = self._differentiate(self._loss(places))
            if self._has_one_batch:
                self._add(result, is_first, share)
            return result

        with self._recording("captured"):
            replay, result = self._accelerator.record(work)
            self._graph = _Graph(replay, places, result)
            self._cuda_graph = True

    @contextmanager
    def _recording(self, verb: str) -> Iterator[None]:
        """Wraps the compiling or the capturing of a step. An error in it only gives a note.

        Both run the users' modules without training them, so their attributes are put back.
        """
        modules = self._recorded_modules = ModuleState(self._net)
        try:
            yield
        except Exception as error:
            cause = first_line(error)[:200]
            self._note(f"The step runs eagerly: it could not be {verb} ({cause}).")
        else:
            self.check_modules()
        modules.restore()
