"""The module that the scripts beside it share."""

import numpy as np

SLOPE = 3.0


def points():
    """The halves have other slopes, so a rank that learns alone does not find SLOPE."""
    x = np.tile(np.linspace(-1, 1, 32, dtype=np.float32), 2).reshape(64, 1)
    slopes = np.repeat(np.float32([SLOPE - 1, SLOPE + 1]), 32).reshape(64, 1)
    return x, x * slopes


def half(rank):
    return [each[32 * rank : 32 * (rank + 1)] for each in points()]
