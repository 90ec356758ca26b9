"""Puts off each convolution until its output is read, so that the steps after it can join it.

A module has no graph that tells who reads a convolution's output. So conv2d returns a placeholder.
A batch norm, an addition or a ReLU of that gives a further placeholder, and anything else gets the
true values. That holds for any `forward`, whichever branch it takes, and the module is not changed.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from sparkdl.engine.inference.convolution import Convolution, Convolver, Geometry, Norm
from sparkdl.engine.inference.hazards import Hazards

#: A placeholder answers these without its values.
_QUESTIONS: set[object] = {
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_RELUS = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_ADDITIONS = {torch.add, Tensor.add, Tensor.add_}
_IN_PLACE = {torch.relu_, Tensor.relu_, Tensor.add_}


class Deferred(Tensor):
    """The placeholder. It acts as its values do, even where a module keeps it for later."""

    deferral: "Deferral"
    #: The place of its call among the pass's convolutions.
    number: int
    #: It is replaced by the values once they are computed.
    content: Convolution | Tensor
    #: The tensors that the values depend on, each with the version that it must still have.
    versions: list[tuple[Tensor, int]]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*computed(args), **computed(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """TorchScript and C++ come this way."""
        return func(*computed(args), **computed(kwargs or {}))


def computed(nest: Any) -> Any:
    """The same nest of values, with a real tensor for each placeholder."""
    # Searching a nest takes longer than a small operation, so the usual cases come first.
    if isinstance(nest, Deferred):
        return nest.deferral.values_of(nest)
    if type(nest) is tuple:
        return tuple(map(computed, nest))
    if type(nest) is dict:
        return {key: computed(value) for key, value in nest.items()}
    if nest is None or isinstance(nest, Tensor | int | float):
        return nest
    return tree_map_only(Deferred, lambda each: each.deferral.values_of(each), nest)


class Deferral(TorchFunctionMode):
    """One forward pass runs inside it. Its result counts only if `hazards` has found nothing."""

    def __init__(self, convolver: Convolver, immediate: Collection[int]) -> None:
        """`immediate` has the numbers of the convolutions that are not to be put off."""
        super().__init__()
        self.hazards = Hazards()
        self.convolution_count = 0
        #: The numbers of those that were computed twice, or after their inputs had changed.
        self.ill_suited: set[int] = set()
        self._convolver = convolver
        self._immediate = immediate
        self._computed: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and _is_waiting(args[0]):
            answer = self._without_values(func, args, kwargs)
            if answer is not None:
                return answer
        if Deferred in types:
            args, kwargs = computed((args, kwargs))
        if func is torch.conv2d and (convolution := _as_convolution(*args, **kwargs)):
            return self._begin(convolution)
        return self.hazards.call(func, args, kwargs)

    def values_of(self, deferred: Deferred) -> Tensor:
        if isinstance(deferred.content, Tensor):
            return deferred.content
        with torch._C.DisableTorchFunction():
            is_stale = any(tensor._version != version for tensor, version in deferred.versions)
            deferred.content = self._convolver.compute(deferred.content)
        if is_stale:
            self.hazards.note()
        if is_stale or deferred.number in self._computed:
            self.ill_suited.add(deferred.number)
        self._computed.add(deferred.number)
        deferred.versions = []
        return deferred.content

    def _begin(self, convolution: Convolution) -> Tensor:
        number = self.convolution_count
        self.convolution_count += 1
        if number in self._immediate:
            return self._convolver.compute(convolution)
        deferred = self._placeholder(convolution, number)
        deferred.versions = _versions([convolution.images, *convolution.weights])
        return deferred

    def _placeholder(self, convolution: Convolution, number: int) -> Deferred:
        deferred: Deferred = Tensor._make_wrapper_subclass(
            Deferred, convolution.shape, dtype=convolution.dtype, device=convolution.images.device
        )
        # C++ that reads the memory itself, as an extension or a fused kernel does, would otherwise
        # get a null pointer and end the process.
        torch._C._set_throw_on_mutable_data_ptr(deferred)
        deferred.deferral = self
        deferred.number = number
        deferred.content = convolution
        return deferred

    def _without_values(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The result of a call whose first argument is a placeholder, or None if it needs more."""
        first = args[0]
        if func in _QUESTIONS:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if torch.is_grad_enabled():
            return None
        if func in _RELUS and "out" not in kwargs:
            in_place = func in _IN_PLACE or bool(kwargs.get("inplace"))
            return self._extended(first, in_place, [], rectifies=True)
        if first.content.rectifies or first.content.residual is not None:
            return None
        if func is F.batch_norm and not first.content.norm:
            if norm := _as_norm(*args, **kwargs):
                tensors = [each for each in norm if isinstance(each, Tensor)]
                return self._extended(first, False, tensors, norm=norm)
        elif func in _ADDITIONS and len(args) == 2 and not kwargs and args[1] is not first:
            residual = computed(args[1])
            if _is_like_output(residual, first.content):
                return self._extended(first, func in _IN_PLACE, [residual], residual=residual)
        return None

    def _extended(
        self, deferred: Deferred, in_place: bool, reads: list[Tensor], **step: Any
    ) -> Deferred:
        """A placeholder with one step more, which `reads` these further tensors."""
        assert isinstance(deferred.content, Convolution)
        convolution = replace(deferred.content, **step)
        extended = deferred if in_place else self._placeholder(convolution, deferred.number)
        extended.content = convolution
        extended.versions = deferred.versions + _versions(reads)
        return extended


def _is_waiting(value: object) -> bool:
    return isinstance(value, Deferred) and isinstance(value.content, Convolution)


def _versions(tensors: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    """torch raises a tensor's version whenever it, or a view of it, is changed in place."""
    return [(each, each._version) for each in tensors]


def _is_ordinary(value: Any, device: torch.device) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return bool(value.layout == torch.strided and value.device == device and not value.is_nested)


def _is_like_output(value: Any, convolution: Convolution) -> bool:
    if not _is_ordinary(value, convolution.images.device):
        return False
    return bool(value.shape == convolution.shape and value.dtype == convolution.dtype)


def _as_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Convolution | None:
    """It takes conv2d's arguments, and gives None for a call that is left to torch."""
    device = input.device
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if torch.is_grad_enabled() or not all(_is_ordinary(each, device) for each in tensors):
        return None
    dtype = torch.float32
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if any(each.dtype not in (torch.float32, dtype) for each in tensors):
        return None
    if isinstance(padding, str) or input.dim() != 4 or weight.dim() != 4:
        return None
    geometry = Geometry(_pair(padding), _pair(stride), _pair(dilation), groups)
    shape = geometry.output_shape(input.shape, weight.shape)
    if input.shape[1] != weight.shape[1] * groups or min(shape) < 1:
        return None
    return Convolution(
        images=input, weight=weight, bias=bias, geometry=geometry, shape=shape, dtype=dtype
    )


def _pair(value: int | Sequence[int]) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return (values[0], values[-1])


def _as_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Norm | None:
    """It takes batch_norm's arguments, and gives None for a call that cannot be folded."""
    if training:
        return None
    convolution = input.content
    optional = [each for each in (weight, bias) if each is not None]
    for each in (running_mean, running_var, *optional):
        if not _is_ordinary(each, convolution.images.device):
            return None
        if each.dtype != torch.float32 or each.shape != convolution.weight.shape[:1]:
            return None
    return Norm(running_mean, running_var, weight, bias, eps)
