"""Layers that are a user's torch module, and `register_layer`."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sparkdl import user_code
from sparkdl.arrays import Shape
from sparkdl.engine.freezing import recurrent_layers, training_without_dropout
from sparkdl.errors import SparkdlError, format_names, format_shape
from sparkdl.models.caffe.formats.models import Blobs
from sparkdl.models.caffe.layers.base import FORK_TYPES, LAYER_TYPES, MANY, RENAME, Layer
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.syntax import parse_literal
from sparkdl.user_code import running

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
#: Takes one tensor for each bottom, and returns one for each top.
_Forward = Callable[..., Sequence[Tensor]]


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
    if name in LAYER_TYPES and name not in FORK_TYPES:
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
    """A layer that runs a torch module. Its tensors are the module's `state_dict`, by name."""

    bottom_count = (1, MANY)
    top_count = (1, MANY)
    precision = Precision.AUTOCAST
    module: nn.Module
    _frozen_recurrent: Sequence[nn.RNNBase] = ()

    def create(self, factory: Callable[..., Any], arguments: str) -> None:
        """Makes the module. `arguments` is a dict of keywords, as JSON or as a Python literal."""
        #: What errors call the module.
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
        """Uses the module of `owner` in place of its own."""
        require(
            self._tensor_shapes() == owner._tensor_shapes(),
            f'it uses the module of layer "{owner.proto.name}", whose tensors are not like its '
            "own. Give both the same type and arguments.",
        )
        self.module = owner.module
        self._frozen_recurrent = recurrent_layers(map(self.module.get_submodule, self.frozen))

    def _tensor_shapes(self) -> dict[str, Shape]:
        return {name: tuple(tensor.shape) for name, tensor in self.named_tensors().items()}

    def load(self, blobs: Blobs, source: str) -> None:
        """Copies in the weights of a model, which errors call `source`."""
        tensors = self.named_tensors()
        unmatched = [name for name in tensors if name not in blobs]
        unmatched += [str(key) for key in blobs if key not in tensors]
        if unmatched:
            raise SparkdlError(
                f"its module and its weights in {source} do not have the same tensors: "
                f"{format_names(unmatched, 5)} are in only one. {RENAME}"
            )
        for name, tensor in tensors.items():
            require(
                blobs[name].shape == tensor.shape,
                f'"{name}" in {source} is {format_shape(blobs[name].shape)}, but this layer needs '
                f"{format_shape(tensor.shape)}. {RENAME}",
            )
            tensor.detach().copy_(torch.from_numpy(blobs[name]))

    def statistics(self) -> list[Tensor]:
        tensors = []
        for part in self.module.modules():
            if isinstance(part, _NormBase) and part.training:
                tensors += [part.running_mean, part.running_var]
        return [tensor for tensor in tensors if tensor is not None]

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms not in self._shapes:
            self._shapes[bottoms] = self.measure_top_shapes(self._run_module, bottoms)
        return self._shapes[bottoms]

    def _run_module(self, *inputs: Tensor) -> list[Tensor]:
        return self.tops(self.module(*inputs))

    def train(self, mode: bool = True) -> "ModuleLayer":
        self.training = mode
        self.set_mode()
        return self

    def set_mode(self) -> None:
        """Puts the module in the layer's mode, but keeps frozen submodules in evaluation mode."""
        self.module.train(self.in_training)
        for name in self.frozen:
            self.module.get_submodule(name).training = False
        self._frozen_recurrent = recurrent_layers(map(self.module.get_submodule, self.frozen))
        # The module itself may be among the frozen ones, and `forward` reads its flag.
        self.module.training = self.in_training

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        # A test net shares the training net's module, so the other net may have changed its mode.
        if self.module.training != self.in_training:
            self.set_mode()
        frozen = self._frozen_recurrent if self.in_training else ()
        with running(self.label), training_without_dropout(frozen):
            return self._run_module(*self.copy_bottoms(bottoms))

    def copy_bottoms(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Makes contiguous copies, since the user's code may overwrite or `view` its inputs."""
        return [x.clone(memory_format=torch.contiguous_format) for x in bottoms]

    def tops(self, result: Any) -> list[Tensor]:
        """Turns what the module returned into one floating-point tensor for each top."""
        tops = list(result) if isinstance(result, list | tuple) else [result]
        require(
            len(tops) == len(self.proto.top) and all(isinstance(top, Tensor) for top in tops),
            f"{self.label} returned {', '.join(type(top).__name__ for top in tops)}, but must "
            f"return a tensor for each of the layer's tops: {', '.join(self.proto.top)}.",
        )
        return [top if top.is_floating_point() else top.float() for top in tops]

    def measure_top_shapes(self, run: _Forward, bottoms: Sequence[Shape]) -> list[Shape]:
        """Calls `run` on zeros, in evaluation mode, and returns the shapes of its results."""
        device = next((blob.device for blob in self.stored_blobs), torch.device("cpu"))
        self.module.eval()
        try:
            with torch.no_grad(), running(self.label):
                shapes = _shapes_from_small_batches(run, bottoms, device)
                if shapes is None:
                    shapes = _result_shapes(run, bottoms, device)
                return shapes
        finally:
            self.set_mode()


class Registered(ModuleLayer):
    """A layer of a type that `register_layer` has added."""

    def setup(self) -> None:
        self.create(user_code.REGISTERED[self.proto.type], self.proto.python_param.param_str)


def _result_shapes(run: _Forward, bottoms: Sequence[Shape], device: torch.device) -> list[Shape]:
    zeros = [torch.zeros(shape, device=device) for shape in bottoms]
    return [tuple(top.shape) for top in run(*zeros)]


def _shapes_from_small_batches(
    run: _Forward, bottoms: Sequence[Shape], device: torch.device
) -> list[Shape] | None:
    """Infers the shapes for a large batch from batches of 1 and 2, which cost much less.

    Returns None unless the first axis of every bottom and every top is plainly the batch.
    """
    first_axes = {shape[:1] for shape in bottoms}
    if len(first_axes) != 1 or not bottoms[0]:
        return None
    batch_size = bottoms[0][0]
    if batch_size <= 3:
        return None
    try:
        for_one = _result_shapes(run, [(1, *shape[1:]) for shape in bottoms], device)
        for_two = _result_shapes(run, [(2, *shape[1:]) for shape in bottoms], device)
    except Exception:
        # The module may take only its own batch size.
        return None
    for one, two in zip(for_one, for_two, strict=True):
        if one[:1] != (1,) or two != (2, *one[1:]):
            return None
    return [(batch_size, *shape[1:]) for shape in for_one]


def _parse_keywords(text: str) -> dict[str, Any]:
    for parse in (json.loads, parse_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            keywords = parse(text.strip() or "{}")
            if isinstance(keywords, dict):
                return keywords
    raise SparkdlError(f"""{text!r} is not a dict of keywords, such as '{{"size": 3}}'.""")
