"""Defines NetSpec, which gives names to the tops of a net."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from sparkdl.errors import suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.netspec.errors import UnknownTopError, WrongTypeError, describe
from sparkdl.models.caffe.netspec.graph import layer_of, write_net

#: SSD's fork of Caffe added these methods. A script for Caffe 1.0 may use their names for tops.
_FORK_METHODS = ("keys", "vals", "update")


class NetSpec:
    """A net under construction. An attribute or an item names a top, and its layer too.

    n = NetSpec()
    n.data = L.Input(shape=dict(dim=[1, 784]))
    n["ip1"] = L.InnerProduct(n.data, num_output=10)
    prototxt = str(n.to_proto())
    """

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def to_proto(self) -> pb.NetParameter:
        """Returns the net of all the named tops, with the unnamed layers that they need."""
        for name in self.tops:
            if not isinstance(name, str):
                raise WrongTypeError(
                    f"the NetSpec has the name {describe(name)}, not a string. Wrap it in str()."
                )
        layers = [layer_of(top, f'"{name}" in the NetSpec') for name, top in self.tops.items()]
        # A top that has several names gets the last of them.
        names = {top: name for name, top in self.tops.items()}
        return write_net(layers, names)

    def keys(self) -> list[str]:
        return list(self.tops)

    def vals(self) -> list[Any]:
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, object]) -> None:
        """Adds or replaces keywords of the layer that has the top `name`."""
        layer_of(self[name], f'"{name}" in the NetSpec').params.update(params)

    def __getitem__(self, name: str) -> Any:
        self._require(name)
        return self.tops[name]

    def __setitem__(self, name: str, top: object) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        self._require(name)
        del self.tops[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tops

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    def __getattribute__(self, name: str) -> Any:
        if name in _FORK_METHODS and name in self.tops:
            return self.tops[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        # copy and pickle ask for attributes before they have restored `tops`.
        if "tops" not in vars(self):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, top: object) -> None:
        self[name] = top

    def __delattr__(self, name: str) -> None:
        del self[name]

    def _require(self, name: str) -> None:
        if name not in self.tops:
            hint = suggest_or_list(str(name), map(str, self.tops))
            raise UnknownTopError(f'the NetSpec has no top "{name}".{hint}')
