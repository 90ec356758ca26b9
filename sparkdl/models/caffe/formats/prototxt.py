"""Parses prototxt, with errors that give the file and the line."""

import re
from collections import Counter
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from sparkdl.errors import SparkdlError, suggest, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.spellings import has_control_characters, respell
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.text import decode_text

MAX_BYTES = 16 << 20
MAX_DEPTH = 32

#: A block's place: (field, occurrence) of each block around it, and of itself.
BlockPath = tuple[tuple[str, int], ...]

_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_TOKEN = re.compile(
    rf"""\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|[{{}}<>\n"'{_CURLY_QUOTES}]"""
)


def parse_prototxt(data: bytes, message: Message, name: str) -> dict[BlockPath, int]:
    """Fill `message`, and return the line of each block of the first two levels."""
    refuse_impostor(data, name)
    text = decode_text(data[: MAX_BYTES + 1])
    if has_control_characters(text):
        raise SparkdlError(
            f"{name} is a binary file, not a prototxt. Give the text file that defines the "
            f"{'solver' if isinstance(message, pb.SolverParameter) else 'net'}."
        )
    if len(data) > MAX_BYTES:
        raise SparkdlError(f"{name} is larger than {MAX_BYTES >> 20} MiB, a prototxt's limit.")
    lines, unclosed = _scan(text, name)
    text = respell(text)
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        line = error.GetLine() or text.count("\n") + 1
        cause = _reword(str(error), message.DESCRIPTOR)
        if unclosed and 'Expected "}"' in cause:
            line, cause = unclosed, "the block that opens here is never closed. Add a }."
        elif unclosed:
            cause = f"a }} is missing, perhaps before this line. Where it stands, {cause}"
        elif cause.startswith("Expected") and (column := error.GetColumn()):
            found = text.split("\n")[line - 1][column - 1 :][:30].strip()
            cause = f"{cause[:-1]} at column {column}, before: {found}"
        raise SparkdlError(f"{name}, line {line}: {cause}") from None
    except ValueError as error:
        raise SparkdlError(f"{name}: {error}") from None
    return lines


def _scan(text: str, name: str) -> tuple[dict[BlockPath, int], int | None]:
    """The line of each outer block, and of the innermost block that is left open."""
    lines: dict[BlockPath, int] = {}
    seen: Counter[tuple[BlockPath, str]] = Counter()
    stack: list[tuple[BlockPath, int]] = []
    line, word = 1, ""
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token == "\n":
            line += 1
        elif token in ("{", "<"):
            outer = stack[-1][0] if stack else ()
            path = (*outer, (word, seen[outer, word]))
            seen[outer, word] += 1
            stack.append((path, line))
            if len(path) <= 2:
                lines[path] = line
            if len(path) > MAX_DEPTH:
                raise SparkdlError(
                    f"{name}, line {line}: blocks nest more than {MAX_DEPTH} deep. "
                    "Check that each one is closed."
                )
        elif token in ("}", ">"):
            if not stack:
                raise SparkdlError(f"{name}, line {line}: this {token} closes no block. Remove it.")
            stack.pop()
        elif token in ('"', "'") or token in _CURLY_QUOTES:
            rest = text[match.start() :].partition("\n")[0]
            if curly := next((char for char in rest if char in _CURLY_QUOTES), None):
                raise SparkdlError(
                    f"{name}, line {line}: {curly} is a typographic quote, as word processors "
                    'write them. Replace it with a straight one (").'
                )
            raise SparkdlError(f"{name}, line {line}: a quote is never closed. Add a {token}.")
        elif token[0] not in "#\"'":
            word = token
    return lines, stack[-1][1] if stack else None


def _reword(error: str, root: Any) -> str:
    cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", error, flags=re.DOTALL).partition("\n")[0]
    pool = root.file.pool
    if match := re.search(r'Message type "(.+)" has no field named "(.+)"', cause):
        owner, field = pool.FindMessageTypeByName(match[1]), match[2]
        return f'{owner.name} has no field "{field}".{_field_hint(owner, field)}'
    if match := re.search(r'Enum type "(.+)" has no value named (.+)\.', cause):
        enum, value = pool.FindEnumTypeByName(match[1]), match[2]
        if value.strip("\"'") in enum.values_by_name:
            return f"{value} is a constant of {enum.name}. Write it without quotes."
        return f"{enum.name} has no value {value}.{suggest_or_list(value, enum.values_by_name)}"
    if match := re.search(r'should not have multiple "(.+)" fields', cause):
        return f'"{match[1]}" is given twice. Remove one.'
    if match := re.search(r"Expected string but found: '(.+)'", cause):
        return f'{match[1]} must be in quotes: "{match[1]}".'
    return cause if cause.endswith(".") else f"{cause}."


def _field_hint(owner: Descriptor, field: str) -> str:
    net, solver = pb.NetParameter.DESCRIPTOR, pb.SolverParameter.DESCRIPTOR
    if owner is solver and field in net.fields_by_name:
        return ' This looks like a net. Give a solver file, which names its net in "net".'
    if owner is net and field in solver.fields_by_name:
        return " This looks like a solver. Give the file that defines the layers."
    fork = " If it comes from a fork of Caffe, remove or replace what uses it."
    return suggest(field, owner.fields_by_name) + fork
