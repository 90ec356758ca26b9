"""Layers that are a user's torch module, and `register_layer`."""

import ast
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sparkdl import user_code
from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError, format_names, format_shape
from sparkdl.models.caffe.formats.models import Blobs
from sparkdl.models.caffe.layers.base import LAYER_TYPES, MANY, RENAME, Layer, require
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.user_code import running

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


@overload
def register_layer(name: str) -> Callable[[Factory], Factory]: ...
@overload
def register_layer(name: str, factory: Factory) -> Factory: ...
def register_layer(name: str, factory: Any = None) -> Any:
    """Make `name` a layer type, whose layers are the modules that `factory` returns.

        register_layer("GELU", torch.nn.GELU)

        @register_layer("Gate")
        class Gate(torch.nn.Module): ...

    `python_param { param_str: '{"size": 3}' }` gives `factory` its keywords. The module takes one
    tensor for each bottom, and returns one for each top.
    """
    if not (isinstance(name, str) and name):
        raise SparkdlError('give the type\'s name first, as in register_layer("GELU", nn.GELU).')
    if name in LAYER_TYPES:
        raise SparkdlError(f'"{name}" is a built-in layer type. Register another name.')
    if factory is None:
        return lambda decorated: register_layer(name, decorated)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise SparkdlError(
            f'register_layer("{name}", ...) takes a class or a function that makes a module, since '
            f"each layer needs its own. It was given a {type(factory).__name__}."
        )
    user_code.register(name, factory)
    return factory


class ModuleLayer(Layer):
    """Its tensors are its module's `state_dict`, and are stored with their names."""

    bottom_count = top_count = (1, MANY)
    precision = Precision.AUTOCAST
    module: nn.Module

    def create(self, factory: Callable[..., Any], arguments: str) -> None:
        self.label = getattr(factory, "__name__", self.proto.type)
        keywords = _parse_keywords(arguments)
        #: Submodules that do not learn, and stay in evaluation mode.
        self.frozen: list[str] = []
        with running(self.label):
            module = factory(**keywords)
        require(
            isinstance(module, nn.Module),
            f"{self.label} returned a {type(module).__name__}, not a torch.nn.Module.",
        )
        self.module = module.float().train(self.in_training)
        self.blob_count = len(self.named_tensors())
        self.needs_shapes = any(map(nn.parameter.is_lazy, self.named_tensors().values()))
        self._shapes: dict[Sequence[Shape], list[Shape]] = {}

    def named_tensors(self) -> dict[str, Tensor]:
        state = self.module.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    @property
    def stored_blobs(self) -> list[Tensor]:
        return list(self.named_tensors().values())

    @property
    def blobs(self) -> list[Tensor]:
        return self.stored_blobs

    def keyed_blobs(self) -> dict[int | str, Tensor]:
        return dict(self.named_tensors().items())

    def share(self, owner: "ModuleLayer") -> None:
        theirs, ours = (
            {name: tensor.shape for name, tensor in each.named_tensors().items()}
            for each in (owner, self)
        )
        require(
            theirs == ours,
            f'it uses the module of layer "{owner.proto.name}", whose tensors are not like its '
            "own. Give both the same type and arguments.",
        )
        self.module = owner.module

    def load(self, blobs: Blobs, source: str) -> None:
        tensors = self.named_tensors()
        if odd := [
            str(name) for name in (*tensors, *blobs) if (name in blobs) != (name in tensors)
        ]:
            raise SparkdlError(
                f"its module and its weights in {source} do not have the same tensors: "
                f"{format_names(odd, 5)} are in only one. {RENAME}"
            )
        for name, tensor in tensors.items():
            require(
                blobs[name].shape == tensor.shape,
                f'"{name}" in {source} is {format_shape(blobs[name].shape)}, but this layer needs '
                f"{format_shape(tensor.shape)}. {RENAME}",
            )
            tensor.detach().copy_(torch.from_numpy(blobs[name]))

    def statistics(self) -> list[Tensor]:
        norms = [each for each in self.module.modules() if isinstance(each, _NormBase)]
        found = [(each.running_mean, each.running_var) for each in norms if each.training]
        return [tensor for pair in found for tensor in pair if tensor is not None]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms not in self._shapes:
            self._shapes[bottoms] = self.rehearse(
                lambda *inputs: self.tops(self.module(*inputs)), bottoms
            )
        return self._shapes[bottoms]

    def train(self, mode: bool = True) -> "ModuleLayer":
        self.training = mode
        self.set_mode()
        return self

    def set_mode(self) -> None:
        self.module.train(self.in_training)
        for name in self.frozen:
            self.module.get_submodule(name).training = False
        self.module.training = self.in_training

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        # A test net uses the training net's module.
        if self.module.training != self.in_training:
            self.set_mode()
        with running(self.label):
            return self.tops(self.module(*self.prepared(bottoms)))

    def prepared(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Users' code may overwrite its input, or `view` it, which needs the plain layout."""
        return [x.clone(memory_format=torch.contiguous_format) for x in bottoms]

    def tops(self, result: Any) -> list[Tensor]:
        tops = list(result) if isinstance(result, list | tuple) else [result]
        require(
            len(tops) == len(self.proto.top) and all(isinstance(top, Tensor) for top in tops),
            f"{self.label} returned {', '.join(type(top).__name__ for top in tops)}, but must "
            f"return a tensor for each of the layer's tops: {', '.join(self.proto.top)}.",
        )
        return [top if top.is_floating_point() else top.float() for top in tops]

    def rehearse(
        self, run: Callable[..., Sequence[Tensor]], bottoms: Sequence[Shape]
    ) -> list[Shape]:
        """Runs it on zeros. A large batch is inferred from two small ones, if they show how."""
        device = next((each.device for each in self.stored_blobs), torch.device("cpu"))

        def shapes(inputs: Sequence[Shape]) -> list[Shape]:
            return [
                tuple(top.shape)
                for top in run(*(torch.zeros(each, device=device) for each in inputs))
            ]

        self.module.eval()
        try:
            with torch.no_grad(), running(self.label):
                if len({each[:1] for each in bottoms}) == 1 and bottoms[0][:1] > (3,):
                    with suppress(Exception):
                        one, two = (
                            shapes([(count, *each[1:]) for each in bottoms]) for count in (1, 2)
                        )
                        if all(
                            a[:1] == (1,) and b == (2, *a[1:])
                            for a, b in zip(one, two, strict=True)
                        ):
                            return [(bottoms[0][0], *each[1:]) for each in one]
                return shapes(bottoms)
        finally:
            self.set_mode()


class Registered(ModuleLayer):
    def setup(self) -> None:
        self.create(user_code.REGISTERED[self.proto.type], self.proto.python_param.param_str)


def _parse_keywords(text: str) -> dict[str, Any]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(keywords := parse(text.strip() or "{}"), dict):
                return keywords
    raise SparkdlError(f"""{text!r} is not a dict of keywords, such as '{{"size": 3}}'.""")
