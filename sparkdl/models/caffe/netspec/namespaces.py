"""`layers` and `params`, which scripts import as `L` and `P`."""

import os
import sys
from collections.abc import Callable
from typing import Any

from sparkdl.errors import suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.forks import lacking_hint, suggest_misspelled
from sparkdl.models.caffe.netspec.errors import UnknownNameError
from sparkdl.models.caffe.netspec.graph import Function, Top


class Layers:
    """`L.Type(*bottoms, **keywords)` makes a layer of any type, since users can register their own.

    It returns the top, or a tuple if `ntop` is above 1, or the layer itself if `ntop` is 0.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        _refuse_private(type_name)

        def make_layer(*bottoms: Top, **keywords: object) -> Any:
            layer = Function(type_name, bottoms, keywords, source=_calling_line())
            if len(layer.tops) == 1:
                return layer.tops[0]
            return layer.tops or layer

        return make_layer


class Parameters:
    """`P.Pooling.MAX` is the constant `MAX` of the message `PoolingParameter`."""

    def __getattr__(self, name: str) -> "_Constants":
        _refuse_private(name)
        return _Constants(name)


class _Constants:
    """The constants and enums of one message. As in pycaffe, only their use checks its name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, constant: str) -> Any:
        _refuse_private(constant)
        message = getattr(pb, f"{self._name}Parameter", None)
        if message is None:
            messages = pb.DESCRIPTOR.message_types_by_name
            known = [each.removesuffix("Parameter") for each in messages if "Parameter" in each]
            raise UnknownNameError(
                f"P.{self._name}.{constant}: Caffe's schema has no {self._name}Parameter."
                + (lacking_hint(f"{self._name}Parameter") or suggest_misspelled(self._name, known))
            )
        if not hasattr(message, constant):
            hint = suggest_or_list(constant, message.DESCRIPTOR.enum_values_by_name)
            raise UnknownNameError(f"P.{self._name} has no constant {constant}.{hint}")
        return getattr(message, constant)


def _refuse_private(name: str) -> None:
    """Python and notebooks probe objects for hooks, such as `__deepcopy__` and `_repr_html_`."""
    if name.startswith("_"):
        raise AttributeError(name)


def _calling_line() -> str:
    """Returns the place in the script that has called `L.Type(...)`."""
    frame = sys._getframe(2)
    return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"


layers = Layers()
params = Parameters()
