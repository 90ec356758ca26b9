"""Parses prototxt, with errors that give the file and the line."""

import re
from collections import Counter

from google.protobuf import text_format
from google.protobuf.message import Message

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.prototxt_mistakes import find_mistake
from sparkdl.models.caffe.formats.spellings import has_control_characters, respell
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.text import decode_text

MAX_BYTES = 16 << 20
MAX_DEPTH = 32

#: Identifies a block by the field and the index of each block around it, and then by its own.
#: The third layer of an inline net is (("net_param", 0), ("layer", 2)).
BlockPath = tuple[tuple[str, int], ...]

_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
#: Matches a comment, a string, a word, a bracket, a line's end, or a quote that begins no string.
_TOKEN = re.compile(
    rf"""\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|[{{}}<>\n"'{_CURLY_QUOTES}]"""
)


def parse_prototxt(data: bytes, message: Message, name: str) -> dict[BlockPath, int]:
    """Fill `message`, and return the line of each block of the first two levels."""
    refuse_impostor(data, name)
    text = decode_text(data[: MAX_BYTES + 1])
    if has_control_characters(text):
        kind = "solver" if isinstance(message, pb.SolverParameter) else "net"
        raise SparkdlError(
            f"{name} is a binary file, not a prototxt. Give the text file that defines the {kind}."
        )
    if len(data) > MAX_BYTES:
        raise SparkdlError(f"{name} is larger than {MAX_BYTES >> 20} MiB, a prototxt's limit.")
    lines, unclosed_line = _scan(text, name)
    text = respell(text)
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        line, cause = _explain(error, text, message, unclosed_line)
        raise SparkdlError(f"{name}, line {line}: {cause}") from None
    except ValueError as error:
        raise SparkdlError(f"{name}: {error}") from None
    return lines


def _scan(text: str, name: str) -> tuple[dict[BlockPath, int], int | None]:
    """Checks the quotes and the nesting, and finds where the blocks begin.

    Returns the line of each block of the first two levels, and the line of the innermost block that
    is never closed, if there is one.
    """
    lines: dict[BlockPath, int] = {}
    seen: Counter[tuple[BlockPath, str]] = Counter()
    stack: list[tuple[BlockPath, int]] = []
    line = 1
    field = ""  # The last word before a bracket is the name of the block's field.
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token == "\n":
            line += 1
        elif token in ("{", "<"):
            outer = stack[-1][0] if stack else ()
            path = (*outer, (field, seen[outer, field]))
            seen[outer, field] += 1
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
            curly = next((char for char in rest if char in _CURLY_QUOTES), None)
            if curly:
                raise SparkdlError(
                    f"{name}, line {line}: {curly} is a typographic quote, as word processors "
                    'write them. Replace it with a straight one (").'
                )
            raise SparkdlError(f"{name}, line {line}: a quote is never closed. Add a {token}.")
        elif token[0] not in "#\"'":
            field = token
    unclosed_line = stack[-1][1] if stack else None
    return lines, unclosed_line


def _explain(
    error: text_format.ParseError, text: str, message: Message, unclosed_line: int | None
) -> tuple[int, str]:
    """Returns the line and the cause to report for a text that protobuf has refused."""
    text_lines = text.split("\n")
    line = error.GetLine() or len(text_lines)
    mistake = find_mistake(text, message)
    if mistake is not None and mistake.line <= line:
        if unclosed_line is None:
            return mistake.line, mistake.cause
        missing = "a } is missing, perhaps before this line."
        return mistake.line, f"{missing} Where it stands, {mistake.cause}"
    if unclosed_line is not None:
        return unclosed_line, "the block that opens here is never closed. Add a }."

    # Protobuf's own words are quoted, without the position and the whole line that it puts first.
    column = error.GetColumn()
    text_line = text_lines[line - 1]
    cause = str(error).removeprefix(f"{line}:{column} : ").removeprefix(f"'{text_line}': ")
    cause = cause.partition("\n")[0].removesuffix(".")
    if not column:
        return line, f"{cause}."
    found = text_line[column - 1 :][:30].strip()
    return line, f"{cause} at column {column}, before: {found}"
