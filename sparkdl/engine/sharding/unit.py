"""A unit is what FSDP gathers at once: a block, or all that is outside the blocks."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sparkdl.errors import SettingError


class Unit:
    """While its module runs, FSDP puts whole parameters in the place of the sharded ones."""

    def __init__(self, name: str, module: nn.Module, taken: Collection[int]) -> None:
        """Make it before FSDP gets the module. `taken` has the ids of inner units' parameters."""
        self.name = name
        self.module = module
        #: The names of its parameters within the module.
        self.names = [path for path, each in module.named_parameters() if id(each) not in taken]
        #: The whole parameters, once it has run. They have values only while it runs.
        self.gathered: list[Tensor] = []
        self._versions: list[int] = []
        module.register_forward_pre_hook(self._before_forward)
        module.register_forward_hook(self._after_forward)

    def parameters(self) -> list[Tensor]:
        return [self.module.get_parameter(name) for name in self.names]

    def _before_forward(self, module: nn.Module, arguments: Any) -> None:
        self.gathered = self.parameters()
        self._versions = [each._version for each in self.gathered]

    def _after_forward(self, module: nn.Module, arguments: Any, result: Any) -> Any:
        for name, parameter, version in zip(self.names, self.gathered, self._versions, strict=True):
            if parameter.ndim and parameter._version != version:
                full_name = f"{self.name}.{name}" if self.name else name.removeprefix("model.")
                raise SettingError(
                    f'the forward pass changes the parameter "{full_name}", as an Embedding with '
                    'max_norm does, and sharding would lose that. Avoid it, or set sharding="none".'
                )
        if not any(map(_is_view, tree_leaves(result))):
            return result
        # If a view were changed in place, FSDP would not gather the weights for the backward pass.
        return tree_map_only(Tensor, lambda each: each.clone() if _is_view(each) else each, result)


def _is_view(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None
