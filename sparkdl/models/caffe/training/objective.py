"""A net's loss and gradients for one batch: eager, compiled, or replayed as a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.cuda_graphs import capture_graph
from sparkdl.errors import first_line
from sparkdl.models.caffe.jobs import TrainingJob
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.net.compiling import compile_function, is_repeatable
from sparkdl.models.caffe.training.state import TrainingState

Inputs = Mapping[str, Tensor]
Result = tuple[Tensor, Sequence[Tensor | None]]

#: CUDA's libraries choose their kernels, and allocate, in the first steps.
_EAGER_STEPS = 3


class Objective:
    """What cannot be compiled or replayed runs eagerly, after a `note` that says why."""

    def __init__(
        self,
        job: TrainingJob,
        state: TrainingState,
        accelerator: Accelerator,
        note: Callable[[str], object],
    ) -> None:
        self._net = state.net
        self._trained = state.updater.trained
        self._note = note
        self._accelerator = accelerator
        self._weights = dict(state.net.graph.loss_weights)
        self._compiles = job.compiles
        self._cuda_graph = job.cuda_graph
        self._loss: Callable[[Inputs], Tensor] = self._eager_loss
        self._graph: tuple[torch.cuda.CUDAGraph, dict[str, Tensor], Result] | None = None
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

    def __call__(self, inputs: Inputs) -> Result:
        """The loss, and its gradient for each trained tensor. The next call may overwrite them."""
        shapes = [value.shape for value in inputs.values()]
        self._first_shapes = self._first_shapes or shapes
        # A compiled or captured step holds the sizes of its inputs, and batches of one may differ.
        if self._net.debug or shapes != self._first_shapes:
            return self._differentiate(self._eager_loss(inputs))
        if self._compiles:
            self._compiles = False
            self._compile(inputs)
        self._calls += 1
        if self._cuda_graph and self._calls == _EAGER_STEPS:
            return self._rehearse_capture(inputs)
        if self._cuda_graph and self._graph is None and self._calls > _EAGER_STEPS:
            self._capture(inputs)
        if self._graph is None:
            return self._differentiate(self._loss(inputs))
        graph, places, result = self._graph
        for name, place in places.items():
            place.copy_(inputs[name])
        graph.replay()
        return result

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
        try:
            with self._accelerator.forked_generators():
                compiled = compile_function(self._eager_loss, dict(inputs))
                self._differentiate(compiled(dict(inputs)))
            self._loss = lambda given: compiled(dict(given))
        except Exception as error:
            cause = first_line(error)[:200]
            self._note(f"The step runs eagerly: it could not be compiled ({cause}).")
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)

    def _rehearse_capture(self, inputs: Inputs) -> Result:
        """An eager step, which finds out whether a module gives its tensors new memory as it runs.

        A graph would go on reading the old memory.
        """
        before = self._named_tensors()
        result = self._differentiate(self._loss(inputs))
        for (layer, name), tensor in self._named_tensors().items():
            old = before.get((layer, name))
            if old is None or tensor.data_ptr() != old.data_ptr():
                self._note(
                    f'The step runs eagerly: layer "{layer}" replaces its tensor "{name}" as it '
                    "runs, so it cannot be replayed."
                )
                self._cuda_graph = False
                break
        return result

    def _named_tensors(self) -> dict[tuple[str, str], Tensor]:
        """The parameters and buffers of users' modules, by the layer's name and their own."""
        tensors = {}
        for node in self._net.graph.nodes:
            if isinstance(node.layer, ModuleLayer):
                module = node.layer.module
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    if tensor.layout == torch.strided:
                        tensors[node.name, name] = tensor.detach()
        return tensors

    def _capture(self, inputs: Inputs) -> None:
        places = {name: value.clone() for name, value in inputs.items()}
        try:
            graph, result = capture_graph(lambda: self._differentiate(self._loss(places)))
            self._graph = graph, places, result
        except Exception as error:
            cause = first_line(error)[:200]
            self._note(f"The step runs eagerly: it could not be captured ({cause}).")
            self._cuda_graph = False
