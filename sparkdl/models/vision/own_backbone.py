"""The user's own torch module as an image model."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn

from sparkdl import pickling, user_code
from sparkdl.errors import SparkdlError
from sparkdl.models.modules.factories import make_module
from sparkdl.models.vision.module_backbone import ModuleBackbone, first_tensor, trying_images
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.spec import ModelSpec

_DEFAULT_SIZE = (224, 224)


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnBackbone(ModuleBackbone):
    #: A private copy, on the CPU. Only copies of it are run.
    module: nn.Module = field(repr=False)
    #: The submodules that the user gave in evaluation mode. Those that are frozen train in it.
    evaluating: tuple[str, ...] = ()

    def build(self, batch_size: int) -> nn.Module:
        return pickling.deep_copy(self.module, "the model")

    def build_for_training(self, batch_size: int) -> nn.Module:
        module = self.build(batch_size)
        for name, part in module.named_modules():
            part.training = name not in self.evaluating
        return module

    def with_weights_of(self, module: nn.Module) -> "OwnBackbone":
        return replace(self, module=module.eval())


def load_own_module(spec: ModelSpec, channels: int | None) -> OwnBackbone:
    """`spec.model` is a module or a factory. `channels` is what an imageTransform gives."""
    classes = spec.classes
    # Even a factory may return a module that the user still holds.
    module = pickling.deep_copy(make_module(spec.model, classes), "the model").cpu().float()
    evaluating = tuple(name for name, part in module.named_modules() if not part.training)
    module.eval()
    size = spec.size or _DEFAULT_SIZE
    if channels:
        trial = _try(module, channels, size, has_own_transform=True)
    else:
        trial = _find_channels(module, size, _likely_channels(module, spec.mean))
    if classes and trial.width != classes:
        _replace_head(module, trial, classes)
    preprocessing = Preprocessing(
        channels=trial.channels,
        size=size,
        interpolation="bilinear",
        rgb=trial.channels == 3,
        std=(255.0,),
    )
    head = (trial.head,) if trial.head else ()
    return OwnBackbone(preprocessing=preprocessing, head=head, module=module, evaluating=evaluating)


class _Trial(NamedTuple):
    channels: int
    #: The values that the module gives for an image.
    width: int
    #: The name of the Linear or Conv2d that runs last, if there is one.
    head: str | None


def _likely_channels(module: nn.Module, mean: Sequence[float] | None) -> int:
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            return 1 if part.in_channels == 1 else 3
    return 1 if mean and len(mean) == 1 else 3


def _find_channels(module: nn.Module, size: tuple[int, int], likely: int) -> _Trial:
    try:
        return _try(module, likely, size)
    except SparkdlError:
        # Without a convolution, only a trial tells whether a module takes grey or colour.
        with suppress(SparkdlError):
            return _try(module, 1 if likely == 3 else 3, size)
        raise


def _try(
    module: nn.Module, channels: int, size: tuple[int, int], has_own_transform: bool = False
) -> _Trial:
    names = {part: name for name, part in module.named_modules()}
    called: list[str] = []
    shape = (channels, *size)
    with ExitStack() as hooks:
        for part in names:
            if isinstance(part, nn.Linear | nn.Conv2d):
                hook = part.register_forward_hook(lambda ran, *_: called.append(names[ran]))
                hooks.enter_context(hook)
        with (
            torch.no_grad(),
            trying_images(shape, has_own_transform),
            user_code.running(type(module).__name__),
        ):
            result = module(torch.zeros(2, *shape))
    return _Trial(channels, first_tensor(result)[0].numel(), called[-1] if called else None)


def _replace_head(module: nn.Module, trial: _Trial, classes: int) -> None:
    old = module.get_submodule(trial.head) if trial.head else None
    if not (trial.head and isinstance(old, nn.Linear) and old.out_features == trial.width):
        raise SparkdlError(
            f"the model gives {trial.width:,} values for an image, but the labels have "
            f"{classes:,} classes. End it with a Linear layer, which is then replaced."
        )
    module.set_submodule(trial.head, nn.Linear(old.in_features, classes, bias=old.bias is not None))
