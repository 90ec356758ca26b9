"""Rewrites the spellings that protobuf's C++ parser, and so Caffe, takes but Python's does not."""

import re

_COMMENT = r"\#.*"
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_SPELLING = re.compile(
    rf"{_COMMENT}|(?P<string>{_STRING})"
    # A minus sign that stands apart from its number.
    rf"|(?<![\w.])-(?P<gap>(?:\s|{_COMMENT}\n)+)(?=[\w.])"
    # A boolean or a constant, as an octal or a hexadecimal number.
    r"|(?<![\w.+-])(?:0[xX]0*|0+)(?P<digit>[0-7])(?![\w.])"
)
_BYTE_ESCAPES = re.compile(r"(?P<bytes>(?:\\[0-7]{1,3}|\\x[0-9a-fA-F]{1,2})+)|\\.")
_SURROGATE_PAIR = re.compile(r"(?P<pair>\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2}))|\\.")


def respell(text: str) -> str:
    """Returns the same prototxt as Python's parser takes it, without its comments.

    Every field stays on its line, so that errors give the right one.
    """
    return _SPELLING.sub(_respell, text)


def has_control_characters(text: str) -> bool:
    """Whether the text has control characters where Caffe allows none, as a binary file has."""
    if "\0" in text:
        return True
    # Comments and strings may hold control characters, so they are removed first. The last
    # alternative consumes a quote that is never closed, so that no line is searched twice.
    bare = re.sub(f"{_COMMENT}|{_STRING}|[\"'](?P<rest>.*)", r"\g<rest>", text)
    return re.search(r"[\x01-\x08]", bare) is not None


def decode_string(data: bytes) -> str:
    """Decodes a string of Caffe's, which may be any bytes: as UTF-8, or else as Windows-1252."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _respell(match: re.Match[str]) -> str:
    if match["string"]:
        string = _SURROGATE_PAIR.sub(_join_surrogates, match["string"])
        return _BYTE_ESCAPES.sub(_as_utf8, string)
    if match["gap"]:
        return "\n" * match["gap"].count("\n") + "-"
    return match["digit"] or ""


def _join_surrogates(match: re.Match[str]) -> str:
    """Turns the two escapes of a UTF-16 surrogate pair into their one character."""
    if not match["pair"]:
        return match[0]
    return bytes.fromhex(match["pair"].replace("\\u", "")).decode("utf-16-be")


def _as_utf8(match: re.Match[str]) -> str:
    """Rewrites a run of octal or hexadecimal byte escapes so that its bytes are valid UTF-8."""
    if not match["bytes"]:
        return match[0]
    escapes = match["bytes"].split("\\")[1:]
    data = bytes(int(each[1:], 16) if each[0] == "x" else int(each, 8) % 256 for each in escapes)
    return "".join(f"\\{byte:03o}" for byte in decode_string(data).encode())
