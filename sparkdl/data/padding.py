"""The length that a batch's rows are padded to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LEAST_ROUNDED = 8
#: A collate has no argument for it, and the user's own may call the default one.
_is_rounding: ContextVar[bool] = ContextVar("is_rounding", default=False)


@contextmanager
def rounded_lengths(is_rounding: bool) -> Iterator[None]:
    """Inside, this thread's batches have few different lengths, for a device that compiles each."""
    token = _is_rounding.set(is_rounding)
    try:
        yield
    finally:
        _is_rounding.reset(token)


def padded_length(longest: int, limit: int | None = None) -> int:
    """That of the longest row or, under `rounded_lengths`, the next power of two up to `limit`."""
    if not _is_rounding.get():
        return longest
    rounded = max(_LEAST_ROUNDED, 1 << (longest - 1).bit_length())
    return rounded if limit is None else max(longest, min(rounded, limit))
