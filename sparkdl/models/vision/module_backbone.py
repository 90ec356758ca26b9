"""What the user's modules and those from a hub have in common."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparkdl import user_code
from sparkdl.engine.freezing import freeze
from sparkdl.engine.inference.fast_pass import FastPass, may_gain
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_shape, located, suggest_or_list
from sparkdl.models.modules.submodules import submodule_output
from sparkdl.models.vision.backbone import Backbone, Readout

#: The `layer` that stands for the preprocessed images themselves.
INPUT_LAYER = "data"

#: For each module whose weights are final, the pass that gives each layer, or None if it has none.
_fast_passes: "WeakKeyDictionary[nn.Module, dict[str | None, FastPass] | None]" = (
    WeakKeyDictionary()
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleBackbone(Backbone):
    """A torch module that takes a batch of images as its one argument."""

    #: The names of the submodules that give the classes' scores.
    head: tuple[str, ...] = ()

    def output_of(self, result: Any) -> Tensor:
        """The part of what the module returns that is its output."""
        return first_tensor(result)

    def run(self, module: nn.Module, images: Tensor, layer: str | None) -> Tensor:
        if layer == INPUT_LAYER:
            return images
        # The user's code may `view` its input, which needs the plain layout.
        return self._forward(module, layer, images.contiguous())

    def run_final(self, module: nn.Module, images: Tensor, layer: str | None) -> Tensor:
        if module not in _fast_passes:
            _fast_passes[module] = defaultdict(FastPass) if may_gain(module) else None
        by_layer = _fast_passes[module]
        if by_layer is None or layer == INPUT_LAYER:
            return self.run(module, images, layer)
        forward = partial(self._forward, module, layer)
        output: Tensor = by_layer[layer].run(forward, images.contiguous())
        return output

    def readout(self, layer: str | None, batch_size: int) -> Readout:
        shape = self.preprocessing.shape
        has_own_transform = bool(self.transform and self.transform.is_users)
        with own_torch_generator():
            module = self.build(batch_size).eval()
            if layer and layer != INPUT_LAYER:
                _require_submodule(module, layer)
            with torch.no_grad(), trying_images(shape, has_own_transform):
                shapes = {
                    count: tuple(self.run(module, torch.zeros(count, *shape), layer).shape)
                    for count in (2, 3)
                }
        return Readout.compare(layer, batch_size, shapes)

    def freeze(self, module: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
        return freeze(module, patterns, self.head)

    def _forward(self, module: nn.Module, layer: str | None, images: Tensor) -> Tensor:
        with user_code.running(type(module).__name__):
            if layer:
                return submodule_output(module, layer, images)
            return self.output_of(module(images))


def first_tensor(result: Any) -> Tensor:
    """Any further values, such as hidden states or an auxiliary head's scores, are dropped."""
    values = list(result.values()) if isinstance(result, Mapping) else result
    first = values[0] if isinstance(values, list | tuple) and values else values
    if not isinstance(first, Tensor):
        raise SparkdlError(f"the model returns a {type(first).__name__}, but must return a tensor.")
    return first


@contextmanager
def trying_images(shape: Sequence[int], has_own_transform: bool) -> Iterator[None]:
    """An error of the model's inside says which images it was given."""
    source = "imageTransform, which gets RGB" if has_own_transform else "imageSize"
    with located(f"given images of {format_shape(shape)} (see {source})"):
        yield


@contextmanager
def stored_statistics(module: nn.Module) -> Iterator[None]:
    """Inside, its batch norms use their running statistics, and do not update them."""
    norms = [
        each
        for each in module.modules()
        if isinstance(each, _BatchNorm) and each.training and each.track_running_stats
    ]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()


def _require_submodule(module: nn.Module, layer: str) -> None:
    names = [name for name, _ in module.named_modules() if name]
    if layer not in names:
        raise SparkdlError(f'the model has no submodule "{layer}".{suggest_or_list(layer, names)}')
