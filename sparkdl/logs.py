"""The `sparkdl` logger. It prints to stderr, above any progress bar."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _printed_by_root(record):
            return
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        sys.stderr.flush()


def _printed_by_root(record: logging.LogRecord) -> bool:
    """Returns whether the application's own logging prints the record too."""
    return log.propagate and any(
        getattr(handler, "stream", None) in (sys.stderr, sys.stdout)
        and record.levelno >= handler.level
        for handler in logging.root.handlers
    )


log = logging.getLogger("sparkdl")
log.addHandler(_ConsoleHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@cache
def warn_once(message: str) -> None:
    """Warns only once in a process, since a job repeats its checks and a notebook its jobs."""
    log.warning("%s", message)


_thread = threading.local()
log.addFilter(lambda record: record.levelno > logging.INFO or not is_hushed())


def is_hushed() -> bool:
    return getattr(_thread, "hushed", False)


@contextmanager
def hushed() -> Iterator[None]:
    """Makes this thread show only warnings, and no progress."""
    before = is_hushed()
    _thread.hushed = True
    try:
        yield
    finally:
        _thread.hushed = before
