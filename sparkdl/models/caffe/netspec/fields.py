"""Puts Python values into the fields of a protobuf message.

The types are checked here, because versions of protobuf differ in the values that they take.
"""

import numbers
import os
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sparkdl.errors import first_line, suggest_or_list
from sparkdl.models.caffe.formats.forks import lacking_hint
from sparkdl.models.caffe.netspec.errors import (
    UnknownNameError,
    WrongTypeError,
    WrongValueError,
    describe,
)

_FLOAT_TYPES = (FieldDescriptor.CPPTYPE_FLOAT, FieldDescriptor.CPPTYPE_DOUBLE)


def assign_proto(proto: Message, name: str, val: object) -> None:
    """Sets a field. A dict fills a message, and a list or one value adds to a repeated field."""
    _assign(proto, name, val, path=name)


def _assign(message: Message, name: str, value: object, path: str) -> None:
    """`path` names the field in errors, as in `param[1].lr_mult`."""
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        lacking = lacking_hint(f"{message.DESCRIPTOR.name}.{name}")
        hint = lacking or suggest_or_list(str(name), fields)
        raise UnknownNameError(f"{path} is not a field of {message.DESCRIPTOR.name}.{hint}")
    field = fields[name]
    current = getattr(message, name)
    is_repeated = hasattr(current, "extend")
    if is_repeated and isinstance(value, list):
        for index, item in enumerate(value):
            _append(current, field, item, f"{path}[{index}]")
    elif is_repeated:
        if _is_sequence(value):
            raise WrongTypeError(
                f"{path} takes a list or one value, not {describe(value)}. Wrap it in list()."
            )
        _append(current, field, value, path)
    elif field.message_type is not None:
        _fill(current, value, path)
    else:
        scalar = _to_scalar(field, value, path)
        try:
            setattr(message, name, scalar)
        except (ValueError, OverflowError) as error:
            raise _refused(field, value, path, error) from None


def _append(repeated: Any, field: Any, value: object, path: str) -> None:
    if field.message_type is None:
        scalar = _to_scalar(field, value, path)
        try:
            repeated.append(scalar)
        except (ValueError, OverflowError) as error:
            raise _refused(field, value, path, error) from None
    elif isinstance(value, Message) and value.DESCRIPTOR.full_name == field.message_type.full_name:
        # The bytes are copied, since the message may come from another build of caffe.proto.
        repeated.add().MergeFromString(value.SerializeToString())
    else:
        _fill(repeated.add(), value, path)


def _fill(message: Message, values: object, path: str) -> None:
    if not isinstance(values, dict):
        schema = message.DESCRIPTOR
        example = f", as in dict({schema.fields[0].name}=...)" if schema.fields else ""
        raise WrongTypeError(
            f"{path} is a {schema.name}, but it was given {describe(values)}. "
            f"Give a dict of its fields{example}."
        )
    for name, value in values.items():
        _assign(message, name, value, f"{path}.{name}")


def _to_scalar(field: Any, given: object, path: str) -> object:
    """Returns `given` as the plain Python value that `field` holds."""
    if _is_sequence(given):
        raise WrongTypeError(f"{path} holds one value, not {describe(given)}. Give only one.")
    value = given.item() if isinstance(given, np.generic | np.ndarray) else given
    if field.enum_type is not None:
        return _to_constant(field.enum_type, value, path)
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        if isinstance(value, str | bytes):
            return value
        expected = "a string"
    elif field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        if isinstance(value, numbers.Real):
            return bool(value)
        expected = "True or False"
    elif field.cpp_type in _FLOAT_TYPES:
        if isinstance(value, numbers.Real):
            return float(value)
        expected = "a number"
    else:
        if isinstance(value, numbers.Integral):
            return int(value)
        expected = "a whole number"
    raise WrongTypeError(f"{path} takes {expected}, not {describe(given)}.{_fix(field, value)}")


def _fix(field: Any, value: object) -> str:
    """Returns the usual remedy for a value that is not of the type of `field`."""
    if value is None:
        return " To keep the default, leave it out."
    if field.name == "bottom":
        return " Pass tops before the keywords, as in L.ReLU(x)."
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        return " Wrap it in str()." if isinstance(value, os.PathLike | dict | int | float) else ""
    if isinstance(value, float):
        return " Divide with //, or wrap it in int()."
    if isinstance(value, str):
        return " Write it without quotes."
    return ""


def _to_constant(enum: Any, value: object, path: str) -> int:
    is_number = isinstance(value, numbers.Integral)
    if isinstance(value, numbers.Integral) and int(value) in enum.values_by_number:
        return int(value)
    choices = ", ".join(f"{_home_of(enum)}.{each.name}" for each in enum.values)
    kind = WrongValueError if is_number else WrongTypeError
    raise kind(f"{path} takes a constant, not {describe(value)}. Write one of: {choices}.")


def _home_of(enum: Any) -> str:
    """Returns what a script writes before a constant of `enum`, such as `P.Pooling`."""
    if enum.containing_type is None:
        return "caffe"
    owner: str = enum.containing_type.full_name.partition(".")[2]
    if owner.endswith("Parameter"):
        return "P." + owner.removesuffix("Parameter")
    return f"caffe_pb2.{owner}"


def _is_sequence(value: object) -> bool:
    """An array of one element counts as a number, as it does in pycaffe."""
    if isinstance(value, np.ndarray):
        return value.size != 1
    return isinstance(value, list | tuple | range)


def _refused(field: Any, value: object, path: str, error: Exception) -> WrongValueError:
    """Words protobuf's refusal of a value that has the right type."""
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        return WrongValueError(f"{path} takes valid Unicode or UTF-8: {first_line(error)}")
    ranges = {
        FieldDescriptor.CPPTYPE_UINT32: "0 to 2**32 - 1",
        FieldDescriptor.CPPTYPE_INT32: "-2**31 to 2**31 - 1",
        FieldDescriptor.CPPTYPE_UINT64: "0 to 2**64 - 1",
        FieldDescriptor.CPPTYPE_INT64: "-2**63 to 2**63 - 1",
    }
    allowed = ranges.get(field.cpp_type, "the range of its type")
    return WrongValueError(f"{path} cannot be {value}. Give a number within {allowed}.")
