"""The errors of a NetSpec script. Each is also of the type that pycaffe raises for its mistake."""

import reprlib

from sparkdl.errors import SparkdlError


class UnknownNameError(SparkdlError, AttributeError):
    """The schema has no such field, message or constant."""


class UnknownTopError(SparkdlError, KeyError, AttributeError):
    """A NetSpec has no such name. pycaffe raises KeyError, and `hasattr` needs AttributeError."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return str(self.args[0])


class WrongTypeError(SparkdlError, TypeError, AttributeError):
    """A value is of the wrong type. pycaffe raises either error, depending on the value."""


class WrongValueError(SparkdlError, ValueError):
    """A value is of the right type, but is not allowed."""


class MissingTopError(SparkdlError, IndexError):
    """A layer's bottom is a top that its own layer does not have in the prototxt."""


class CropError(SparkdlError, AssertionError):
    """No Crop layer can align one top with the other."""


class NoCommonBlobError(SparkdlError, RuntimeError):
    """Two tops do not come from one blob through layers that keep a spatial layout."""


class UndefinedMapException(SparkdlError):
    """The positions in a layer's top do not correspond to positions in its bottom."""


class AxisMismatchException(SparkdlError):
    """Two layers disagree about the axis at which the spatial axes begin."""


def describe(value: object) -> str:
    """Returns a short form of a value with its type, as in `2.5 (float)`."""
    if value is None:
        return "None"
    return f"{reprlib.repr(value)} ({type(value).__name__})"
