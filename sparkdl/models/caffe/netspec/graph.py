"""The graph of layers that a script builds, and its conversion to a NetParameter."""

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sparkdl.errors import format_count, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.netspec.errors import (
    MissingTopError,
    WrongTypeError,
    WrongValueError,
    describe,
)
from sparkdl.models.caffe.netspec.keywords import set_keywords


class Top:
    """The output number `n` of the layer `fn`. Scripts read these attributes by pycaffe's names."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> pb.NetParameter:
        """Returns the net that computes this top, with automatic names."""
        return to_proto(self)

    def __repr__(self) -> str:
        return f"<top {self.n} of L.{self.fn.type_name}>"


class Function:
    """One layer: its type, the tops that it reads, and its keywords.

    The keywords are read only when the net is written, so a script may change `params` until then.
    `source` says where the script made the layer, as in "lenet.py, line 7".
    """

    def __init__(
        self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any], source: str = ""
    ) -> None:
        self.type_name = type_name
        self.inputs = inputs
        self.params = dict(params)
        self.source = source
        self.ntop = self.params.pop("ntop", 1)
        self.in_place = self.params.pop("in_place", False)
        with located(self.title()):
            _check_bottoms(inputs)
            _check_top_count(self.ntop)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))

    def title(self, name: str | None = None) -> str:
        """Returns the words for this layer in an error. `name` is the one that a net gives it."""
        call = f"L.{self.type_name}"
        if self.source:
            call += f" at {self.source}"
        name = self.params.get("name", name)
        return f'layer "{name}" ({call})' if isinstance(name, str) else call

    def __repr__(self) -> str:
        return f"<layer L.{self.type_name}>"


def _check_bottoms(bottoms: Sequence[object]) -> None:
    for number, bottom in enumerate(bottoms, 1):
        if isinstance(bottom, Top):
            continue
        if isinstance(bottom, str):
            fix = f'To read a blob by its name, write bottom="{bottom}".'
        elif isinstance(bottom, list | tuple):
            fix = "Pass one of its items, or all of them with *."
        elif isinstance(bottom, Function):
            fix = "That layer has ntop=0. Give it a top."
        else:
            fix = "Pass what a layer returns, and give options as keywords."
        raise WrongTypeError(f"bottom {number} is {describe(bottom)}, not a top. {fix}")


def _check_top_count(count: object) -> None:
    if not isinstance(count, numbers.Integral):
        raise WrongTypeError(f"ntop takes a whole number, not {describe(count)}. Wrap it in int().")
    if int(count) < 0:
        raise WrongValueError(f"ntop is the number of tops, so give 0 or more, not {count}.")


def layer_of(value: object, what: str) -> Function:
    """Returns the layer that `L.Type(...)` made when it returned `value`, which `what` names."""
    if isinstance(value, Top):
        return value.fn
    if isinstance(value, Function):
        return value
    if isinstance(value, list | tuple):
        fix = "Give each top separately, as in n.a, n.b = L.Slice(x, ntop=2) or to_proto(*tops)."
    else:
        fix = "Give what L.Type(...) returns. A net's name is set on the result of to_proto()."
    raise WrongTypeError(f"{what} is {describe(value)}, not a top or a layer. {fix}")


def to_proto(*tops: Top | Function) -> pb.NetParameter:
    """Returns the net that computes these tops, with automatic names."""
    layers = [layer_of(top, f"argument {number} of to_proto") for number, top in enumerate(tops, 1)]
    return write_net(layers, names={})


def write_net(wanted: Iterable[Function], names: Mapping[Top | Function, str]) -> pb.NetParameter:
    """Returns a net of the `wanted` layers and all that they read.

    `names` has the names that the script chose, for tops and for layers that have no top.
    """
    net = pb.NetParameter()
    namer = _Namer(names)
    written: dict[Function, pb.LayerParameter] = {}
    for function in _in_order(wanted):
        layer = net.layer.add(type=function.type_name)
        top_names = namer.name_tops(function)
        layer.name = top_names[0] if top_names else namer.name(function, function.type_name)
        with located(function.title(layer.name)):
            layer.bottom.extend(_blob_name(top, written[top.fn]) for top in function.inputs)
            layer.top.extend(layer.bottom if function.in_place else top_names)
            set_keywords(layer, function.type_name, function.params)
        written[function] = layer
    return net


def _in_order(wanted: Iterable[Function]) -> Iterator[Function]:
    """Yields each layer once, after those that it reads, from its first bottom to its last.

    The walk keeps its own stack, since a net may be deeper than Python lets calls nest.
    """
    seen: set[Function] = set()
    # The flag says whether the layer's bottoms have been put on the stack.
    stack = [(function, False) for function in reversed(list(wanted))]
    while stack:
        function, is_expanded = stack.pop()
        if is_expanded:
            yield function
        elif function not in seen:
            seen.add(function)
            stack.append((function, True))
            stack.extend((top.fn, False) for top in reversed(function.inputs))


def _blob_name(top: Top, producer: pb.LayerParameter) -> str:
    if top.n >= len(producer.top):
        raise MissingTopError(
            f'it reads top {top.n + 1} of "{producer.name}", which is in place and so has only '
            f"{format_count(len(producer.top), 'top')}. Remove in_place from that layer."
        )
    return producer.top[top.n]


class _Namer:
    """Gives the names that the script chose, and numbers the rest by their layer's type."""

    def __init__(self, chosen: Mapping[Top | Function, str]) -> None:
        self._chosen = chosen
        self._counts: Counter[str] = Counter()

    def name(self, item: Top | Function, type_name: str) -> str:
        if item in self._chosen:
            return self._chosen[item]
        self._counts[type_name] += 1
        return f"{type_name}{self._counts[type_name]}"

    def name_tops(self, function: Function) -> list[str]:
        # A layer in place needs only the first name, for itself, and so uses up only one number.
        tops = function.tops[:1] if function.in_place else function.tops
        return [self.name(top, function.type_name) for top in tops]
