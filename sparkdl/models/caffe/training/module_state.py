"""Finds out whether a user's module changes in ways that a recorded step would not repeat."""

from typing import Any

import torch
from torch import Tensor

from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.net.net import Net


class ModuleState:
    """The tensors and the numbers that the users' modules in a net hold at one moment.

    A compiled step or a CUDA graph repeats changes to a tensor's values. It does not repeat the
    Python that gives a tensor new memory, or an attribute a new value.
    """

    def __init__(self, net: Net) -> None:
        #: The layer's name, one of the dicts in which a submodule keeps attributes, and its copy.
        self._attributes: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        #: Each tensor with a view of its memory, by its id.
        self._memory: dict[int, tuple[Tensor, Tensor]] = {}
        for node in net.graph.nodes:
            if isinstance(node.layer, ModuleLayer):
                for part in node.layer.module.modules():
                    for attributes in (vars(part), part._parameters, part._buffers):
                        self._remember(node.name, attributes)

    def first_change(self) -> str | None:
        """What has been replaced since, in words, or None."""
        for layer, attributes, before in self._attributes:
            for name, value in attributes.items():
                if self._differs(before.get(name), value):
                    return f'layer "{layer}" replaces its "{name}" as it runs'
        return None

    def restore(self) -> None:
        """Put back what has been replaced. A tensor's values stay as they are."""
        for _, attributes, before in self._attributes:
            attributes.clear()
            attributes.update(before)
        for tensor, memory in self._memory.values():
            tensor.data = memory

    def _remember(self, layer: str, attributes: dict[str, Any]) -> None:
        self._attributes.append((layer, attributes, dict(attributes)))
        for value in attributes.values():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                self._memory[id(value)] = (value, value.detach())

    def _differs(self, old: Any, new: Any) -> bool:
        if old is new and id(new) in self._memory:
            tensor, memory = self._memory[id(new)]
            return tensor.data_ptr() != memory.data_ptr()
        if isinstance(new, Tensor):
            return old is not new
        return type(new) in (int, float) and repr(old) != repr(new)
