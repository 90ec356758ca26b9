"""Imports transformers for the models that come from its hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparkdl.extras import require_extra


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Gives the package. Inside, it does not warn of a new head, and draws no progress bars."""
    transformers = require_extra("transformers", "hf", 'A model that begins with "hf:"')
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
