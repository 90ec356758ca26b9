"""Imports transformers for the models that come from its hub."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sparkdl.extras import require_extra

#: The logging of transformers is the whole process's, so the last thread to leave restores it.
_lock = threading.Lock()
_users = 0
_restore = ExitStack()


def require_transformers() -> Any:
    return require_extra("transformers", "hf", 'A model that begins with "hf:"')


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Gives the package. Inside, it does not warn of a new head, and draws no progress bars."""
    global _users
    transformers = require_transformers()
    with _lock:
        if not _users:
            _silence(transformers.utils.logging)
        _users += 1
    try:
        yield transformers
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _silence(logging: Any) -> None:
    _restore.callback(logging.set_verbosity, logging.get_verbosity())
    if logging.is_progress_bar_enabled():
        _restore.callback(logging.enable_progress_bar)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
