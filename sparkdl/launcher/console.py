"""Prints the output of a script's processes on the driver, with a name before each line."""

import codecs
import re
import sys
from collections import defaultdict
from functools import partial
from typing import TextIO

from sparkdl.gang.script_events import Output

#: A progress bar returns to the start of its line, and would overwrite the name there.
_RETURN = re.compile(r"\r(?=[^\r\n])")


class Console:
    def __init__(self) -> None:
        # A piece of a long line may end in the middle of a character.
        new_decoder = partial(codecs.getincrementaldecoder("utf-8"), errors="backslashreplace")
        self._decoders: dict[tuple[str, str], codecs.IncrementalDecoder] = defaultdict(new_decoder)
        #: The name and the stream of the line that has been printed only in part.
        self._unfinished: tuple[str, str] | None = None
        self._is_at_line_start = True

    def show(self, output: Output) -> None:
        self._print(output.name, "stdout", output.stdout)
        self._print(output.name, "stderr", output.stderr)

    def finish_line(self) -> None:
        """Call it before anything else is printed."""
        if self._unfinished:
            _write(getattr(sys, self._unfinished[1]), "\n")
        self._unfinished = None

    def _print(self, name: str, stream: str, data: bytes) -> None:
        text = self._decoders[name, stream].decode(data)
        if not text:
            return
        mark = f"[{name}] "
        start = ""
        if self._unfinished != (name, stream):
            self.finish_line()
            start = "" if _RETURN.match(text) else mark
        elif self._is_at_line_start and not text.startswith(("\r", "\n")):
            start = mark
        is_finished = text.endswith("\n")
        lines = text.removesuffix("\n").replace("\n", f"\n{mark}")
        ending = "\n" if is_finished else ""
        _write(getattr(sys, stream), start + _RETURN.sub(f"\r{mark}", lines) + ending)
        self._unfinished = None if is_finished else (name, stream)
        self._is_at_line_start = text.endswith("\r")


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
