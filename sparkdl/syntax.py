"""Parses Python source safely while other threads run, as they do under `CrossValidator`."""

import ast
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparkdl.garbage import collector_paused

_lock = threading.Lock()


def parse_statements(source: str) -> list[ast.stmt]:
    with _uninterrupted():
        return ast.parse(source).body


def parse_literal(source: str) -> Any:
    with _uninterrupted():
        return ast.literal_eval(source)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Pauses the garbage collector, whose finalizers would let another thread run.

    In some releases of Python 3.11, all threads share the parser's count of its depth. A parse
    raises SystemError if another one runs in the middle of it (CPython's gh-106905).
    """
    with _lock, collector_paused():
        yield
