"""Finds and sets the field of a solver or a layer that a dotted key names."""

from collections.abc import Sequence
from typing import Any, Final

from google.protobuf.descriptor import FieldDescriptor

from sparkdl.errors import SettingError, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import OPTIONS_READ

#: The fields of a solver that name or hold its nets.
NET_FIELDS: Final = (
    "net",
    "train_net",
    "test_net",
    "net_param",
    "train_net_param",
    "test_net_param",
)
#: How many empty blocks an index may add, as `param.1` does to a layer that lists no `param`.
_MAX_ADDED_BLOCKS = 8


def find_field(message: Any, path: Sequence[str], key: str) -> tuple[Any, Any]:
    """Follows `path` from `message`, and returns the innermost message and its field's descriptor.

    Blocks that an index names are added if they are missing. Errors quote the user's whole `key`.
    """
    name, *rest = path
    field = _field_named(message, name, key)
    is_block = field.type == FieldDescriptor.TYPE_MESSAGE
    if is_block != bool(rest):
        raise SettingError(f'"{key}" must end at a field that holds a value.')
    if not is_block:
        return message, field
    block = getattr(message, name)
    is_repeated = hasattr(block, "add")
    if is_repeated:
        index, *rest = rest
        if not (index.isdecimal() and int(index) < len(block) + _MAX_ADDED_BLOCKS and rest):
            raise SettingError(f'"{key}": {name} is repeated, so give its index, as in {name}.0.')
        while len(block) <= int(index):
            block.add()
        block = block[int(index)]
    return find_field(block, rest, key)


def set_field(message: Any, field: Any, value: Any) -> None:
    """Sets a field. A repeated one takes a list or a single value."""
    current = getattr(message, field.name)
    is_repeated = hasattr(current, "extend")
    if is_repeated:
        values = value if isinstance(value, list | tuple) else [value]
        current[:] = [_converted(field, each) for each in values]
    else:
        setattr(message, field.name, _converted(field, value))


def is_integer_field(field: Any) -> bool:
    types = (field.CPPTYPE_INT32, field.CPPTYPE_INT64, field.CPPTYPE_UINT32, field.CPPTYPE_UINT64)
    return field.cpp_type in types


def _field_named(message: Any, name: str, key: str) -> Any:
    """Returns a field's descriptor, if the field exists and setting it would have an effect."""
    if name in NET_FIELDS:
        raise SettingError(f'"{key}" cannot be set. Name a layer, or give Search a build function.')
    known = message.DESCRIPTOR.fields_by_name
    is_layer = isinstance(message, pb.LayerParameter)
    if name not in known:
        hint = suggest_or_list(name, known)
        if is_layer:
            for block in OPTIONS_READ.get(message.type, ()):
                if name in known[block].message_type.fields_by_name:
                    hint = f' Did you mean "{message.name}.{block}.{name}"?'
        raise SettingError(f'"{key}": {message.DESCRIPTOR.name} has no field "{name}".{hint}')
    if is_layer and name.endswith("_param"):
        blocks_read = OPTIONS_READ.get(message.type, [name])
        if name not in blocks_read:
            hint = suggest_or_list(name, blocks_read)
            raise SettingError(f'"{key}": a {message.type} layer does not read {name}.{hint}')
    return known[name]


def _converted(field: Any, value: Any) -> Any:
    """Turns an enum's name into its number, and a float such as 8.0 into an int if need be."""
    if field.enum_type and isinstance(value, str):
        by_name = field.enum_type.values_by_name
        if value not in by_name:
            raise ValueError(suggest_or_list(value, by_name).strip())
        return by_name[value].number
    if isinstance(value, float) and value.is_integer() and is_integer_field(field):
        return int(value)
    return value
