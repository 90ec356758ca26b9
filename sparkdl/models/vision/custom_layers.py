"""Carries the code of a net's custom layers inside a pickled task."""

from typing import Any

from sparkdl import user_code
from sparkdl.models.caffe.formats.definitions import NetDefinition
from sparkdl.models.caffe.shipping import code_names, install_code
from sparkdl.user_code import UserCode


class CustomLayers:
    """Pickling it gathers the user's code, and unpickling it makes that code importable.

    The net must have been built before it is pickled, so that its layers have been imported.
    """

    def __init__(self, definition: NetDefinition) -> None:
        self._definition = definition

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self._definition, UserCode.gather(self._types(), self._names()))

    def _fingerprint_parts(self) -> object:
        """The layers' classes. A pickle of them would differ from one process to the next."""
        registered = [user_code.REGISTERED.get(name) for name in self._types()]
        folder = self._definition.files.folder
        return registered, [user_code.find(name, folder) for name in self._names()]

    def _types(self) -> list[str]:
        return sorted({layer.type for layer in self._definition.proto.layer})

    def _names(self) -> list[str]:
        return code_names(self._definition.proto.layer)


def _install(definition: NetDefinition, code: UserCode) -> CustomLayers:
    install_code(code)
    return CustomLayers(definition)
