"""Finds the common mistakes in a prototxt that protobuf has refused, by comparing with the schema.

Protobuf raises one type of error for all of them, and its words suggest no fix.
"""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sparkdl.errors import suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.forks import lacking_hint, suggest_misspelled

#: Matches a string, a name or a number, or any other one character.
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""")
_QUOTES = ('"', "'")


class Mistake(Exception):
    """A field or a value that the schema does not allow."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line
        self.cause = cause


class _BadSyntax(Exception):
    """The text cannot be followed any further."""


def find_mistake(text: str, message: Message) -> Mistake | None:
    """Returns the first unknown field, repeated field, unknown constant or unquoted string.

    `text` has no comments, and should describe a message of the type of `message`. The search
    ends with None at an error of syntax, which protobuf's own words describe well enough.
    """
    try:
        _check_block(_Tokens(text), message)
    except Mistake as mistake:
        return mistake
    except _BadSyntax:
        return None
    return None


class _Tokens:
    """Reads a text token by token."""

    def __init__(self, text: str) -> None:
        self._remaining: Iterator[tuple[int, str]] = (
            (number, token)
            for number, line in enumerate(text.split("\n"), 1)
            for token in _TOKEN.findall(line)
        )
        #: The line of the token that was taken last.
        self.line = 1
        #: The token that `take` returns next, or "" at the end of the text.
        self.upcoming: str
        self._upcoming_line, self.upcoming = next(self._remaining, (1, ""))

    def take(self) -> str:
        token = self.upcoming
        if not token:
            raise _BadSyntax
        self.line = self._upcoming_line
        self._upcoming_line, self.upcoming = next(self._remaining, (self.line, ""))
        return token

    def skip(self, *choices: str) -> bool:
        """Takes the next token if it is one of `choices`, and says whether it was."""
        if self.upcoming not in choices:
            return False
        self.take()
        return True


def _check_block(tokens: _Tokens, message: Message) -> None:
    """Checks the fields up to the end of a block, and takes its closing bracket."""
    owner = message.DESCRIPTOR
    given = set()
    while not tokens.skip("}", ">"):
        name = tokens.take()
        if not name.isidentifier():
            raise _BadSyntax
        if name not in owner.fields_by_name:
            hint = _field_hint(owner, name)
            raise Mistake(tokens.line, f'{owner.name} has no field "{name}".{hint}')
        is_repeated = hasattr(getattr(message, name), "extend")
        if name in given and not is_repeated:
            raise Mistake(tokens.line, f'"{name}" is given twice. Remove one.')
        given.add(name)

        field = owner.fields_by_name[name]
        if not tokens.skip(":") and field.message_type is None:
            raise _BadSyntax
        if is_repeated and tokens.skip("["):
            while not tokens.skip("]"):
                _check_value(tokens, field)
                tokens.skip(",")
        else:
            _check_value(tokens, field)
        tokens.skip(",", ";")


def _check_value(tokens: _Tokens, field: Any) -> None:
    if field.message_type is not None:
        if not tokens.skip("{", "<"):
            raise _BadSyntax
        _check_block(tokens, GetMessageClass(field.message_type)())
        return

    value = tokens.take()
    is_quoted = value.startswith(_QUOTES)
    if not (is_quoted or re.match(r"[\w./+-]", value)):
        raise _BadSyntax
    if field.enum_type is not None:
        _check_constant(value, field.enum_type, tokens.line)
    elif field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        if not is_quoted:
            raise Mistake(tokens.line, f'{value} must be in quotes: "{value}".')
        # Strings that follow each other are one value.
        while tokens.upcoming.startswith(_QUOTES):
            tokens.take()


def _check_constant(value: str, enum: Any, line: int) -> None:
    is_number = value.lstrip("+-")[:1].isdigit()
    if is_number or value in enum.values_by_name:
        return
    if value.strip("\"'") in enum.values_by_name:
        raise Mistake(line, f"{value} is a constant of {enum.name}. Write it without quotes.")
    hint = lacking_hint(f"{enum.name}.{value}") or suggest_or_list(value, enum.values_by_name)
    raise Mistake(line, f"{enum.name} has no value {value}.{hint}")


def _field_hint(owner: Any, field: str) -> str:
    """`owner` is the descriptor of the message that has no such field."""
    net = pb.NetParameter.DESCRIPTOR
    solver = pb.SolverParameter.DESCRIPTOR
    if owner is solver and field in net.fields_by_name:
        return ' This looks like a net. Give a solver file, which names its net in "net".'
    if owner is net and field in solver.fields_by_name:
        return " This looks like a solver. Give the file that defines the layers."
    if hint := lacking_hint(f"{owner.name}.{field}"):
        return hint
    hint = suggest_misspelled(field, owner.fields_by_name)
    return f"{hint} If it comes from a fork of Caffe, remove or replace what uses it."
