"""A module's weights as one vector, for the strategies that exchange them whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sparkdl.engine.optimization import Optimization
from sparkdl.errors import SettingError


class ModuleBuffers:
    """Copies of the module's values. `step.FlatBuffers` describes the attributes.

    After its values, `gradients` has a flag for each parameter, which is above 0 if that one has
    a gradient. An optimizer leaves a parameter without one alone.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.parameters = [each for each in module.parameters() if each.requires_grad]
        if any(each.is_complex() for each in self.parameters):
            raise SettingError("complex weights need updateType BSP on every batch, the default.")
        self._sparse = set(map(id, sparse_parameters(module)))
        self._running = [
            tensor
            for layer in module.modules()
            if isinstance(layer, _NormBase)
            for tensor in (layer.running_mean, layer.running_var)
            if tensor is not None
        ]
        is_double = any(each.dtype == torch.float64 for each in self.parameters)
        dtype = torch.float64 if is_double else torch.float32
        length = _count(self.parameters) + len(self.parameters)
        self.weights = torch.zeros(length, dtype=dtype, device=device)
        self.exchanged = self.weights.new_zeros(length + 1 + _count(self._running))
        self.gradients = self.exchanged[:length]
        self.loss = self.exchanged[length]
        self.statistics = self.exchanged[length + 1 :]
        self.slots = _views(self.gradients, self.parameters)
        self._flags = self.gradients[_count(self.parameters) :]
        self._module_tensors: list[Tensor] = [*self.parameters, *self._running]
        self._copies = _views(self.weights, self.parameters) + _views(
            self.statistics, self._running
        )

    @torch.no_grad()
    def read_module(self) -> None:
        for copy, tensor in zip(self._copies, self._module_tensors, strict=True):
            copy.copy_(tensor)

    @torch.no_grad()
    def write_module(self) -> None:
        for copy, tensor in zip(self._copies, self._module_tensors, strict=True):
            tensor.copy_(copy)

    def read_gradients(self) -> None:
        self.gradients.zero_()
        for slot, parameter in zip(self.slots, self.parameters, strict=True):
            if parameter.grad is not None:
                slot.add_(parameter.grad)
        self._flags.copy_(torch.tensor([each.grad is not None for each in self.parameters]))

    def write_gradients(self) -> None:
        flags = self._flags.tolist()
        for slot, parameter, flag in zip(self.slots, self.parameters, flags, strict=True):
            gradient = torch.empty_like(parameter).copy_(slot) if flag else None
            if gradient is not None and id(parameter) in self._sparse:
                gradient = gradient.to_sparse(1)
            parameter.grad = gradient


class ModuleServerOptimizer:
    """A task's optimizer, on a parameter server's own copy of the module."""

    def __init__(self, module: nn.Module, optimization: Optimization) -> None:
        self.optimization = optimization
        self._flat = ModuleBuffers(module, torch.device("cpu"))
        self._flat.read_module()
        self.weights = self._flat.weights
        self.gradients = self._flat.gradients
        self._fraction = 0.0

    def advance(self, iteration: int) -> float:
        self.optimization.advance_to(iteration)
        return self.optimization.rate

    def apply(self, fraction: float, updates: int) -> None:
        self._fraction = fraction
        groups = self.optimization.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * fraction
        self._flat.write_gradients()
        self.optimization.apply()
        self._flat.read_module()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def coast(self, weights: Tensor, steps: int) -> None:
        optimizer = self.optimization.optimizer
        if not isinstance(optimizer, torch.optim.SGD):
            return
        parameters = self._flat.parameters
        views = dict(zip(map(id, parameters), _views(weights, parameters), strict=True))
        for group in optimizer.param_groups:
            reach = sum(group["momentum"] ** step for step in range(1, steps + 1))
            for parameter in group["params"]:
                velocity = optimizer.state.get(parameter, {}).get("momentum_buffer")
                if velocity is not None:
                    views[id(parameter)].sub_(velocity, alpha=reach * group["lr"] * self._fraction)

    def state(self) -> Any:
        return self.optimization.copied_state()


def sparse_parameters(module: nn.Module) -> list[Tensor]:
    """The trained weights whose gradients are sparse."""
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    weights = {id(each.weight): each.weight for each in tables if each.sparse}
    return [each for each in weights.values() if each.requires_grad]


def _count(tensors: Sequence[Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive parts of `flat`, in the shapes of `tensors`."""
    parts = flat[: _count(tensors)].split([each.numel() for each in tensors]) if tensors else ()
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
