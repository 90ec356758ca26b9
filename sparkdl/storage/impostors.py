"""Recognizes a file of the wrong kind, such as the web page that a failed download saved."""

import codecs

from sparkdl.errors import SparkdlError

#: How each kind of file begins, in lower case, and what the error says of it.
_SIGNATURES = {
    b"version https://git-lfs": (
        "a Git LFS pointer, not the file that it points to. "
        "Run `git lfs pull`, or download the file itself"
    ),
    b"<!doctype html": "an HTML page. Download the raw file, not the page that shows it",
    b"<html": "an HTML page. Download the raw file, not the page that shows it",
    b"<?xml": "an XML page, most likely a server's error message. Download the file again",
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"pk\x03\x04": "a zip archive (a torch checkpoint is one too). Give a file in Caffe's format",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first",
    b"\x93numpy": "a NumPy array. Give a file in Caffe's format",
}


def refuse_impostor(data: bytes, name: str) -> None:
    """Fails if `data` is empty or is plainly another kind of file."""
    if not data:
        raise SparkdlError(f"{name} is empty. Copy or download it again.")
    start = data[:1024].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signature, what in _SIGNATURES.items():
        if start.startswith(signature):
            raise SparkdlError(f"{name} is {what}.")
