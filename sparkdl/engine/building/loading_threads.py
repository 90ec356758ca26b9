"""Keeps transformers from loading weights ahead of their use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def loading_one_by_one() -> Iterator[None]:
    """Its threads would convert a whole checkpoint to float32 in memory before any is put away."""
    was_set = _VARIABLE in os.environ
    os.environ.setdefault(_VARIABLE, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_VARIABLE, None)
