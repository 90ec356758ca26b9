"""What the user's modules and those from a hub have in common."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparkdl import user_code
from sparkdl.engine.freezing import freeze
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_shape, located, suggest_or_list
from sparkdl.models.caffe.net.folding import optimized_copy
from sparkdl.models.modules.submodules import submodule_output
from sparkdl.models.vision.backbone import Backbone, Readout

#: The `layer` that stands for the preprocessed images themselves.
INPUT_LAYER = "data"

#: For each module whose weights are final, a faster copy, or None if it has none.
_optimized_copies: "WeakKeyDictionary[nn.Module, nn.Module | None]" = WeakKeyDictionary()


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
        images = images.contiguous()
        with user_code.running(type(module).__name__):
            if layer:
                return submodule_output(module, layer, images)
            return self.output_of(module(images))

    def run_final(self, module: nn.Module, images: Tensor, layer: str | None) -> Tensor:
        # Folding changes what the submodules give, so it serves only the module's own output.
        optimized = None if layer else self._optimized_copy(module, images)
        if optimized is None:
            return self.run(module, images, layer)
        with user_code.running(type(module).__name__):
            return self.output_of(optimized(images.clone(memory_format=torch.channels_last)))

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

    def _optimized_copy(self, module: nn.Module, images: Tensor) -> nn.Module | None:
        if module not in _optimized_copies:
            # The trial is on noise, since real images might be blank, and differ by partition.
            draws = torch.Generator().manual_seed(0)
            noise = torch.randn(2, *images.shape[1:], generator=draws).to(images.device)
            # Rounding to bfloat16 would make every copy look wrong.
            with torch.autocast(images.device.type, enabled=False):
                _optimized_copies[module] = optimized_copy(
                    module, [noise], lambda result: [self.output_of(result)]
                )
        return _optimized_copies[module]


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
