"""The order in which training reads records: computed, so that a few integers resume it."""

from dataclasses import dataclass

import numpy as np

from sparkdl.arrays import Array

_BLOCK_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 30


@dataclass(frozen=True)
class Blocks:
    """A dataset cut into runs of consecutive records, each of which is read in one sweep.

    The shuffle puts the blocks at random into windows, and then shuffles each window's records.
    So the disk sees sequential reads, and only one window has to stay in the page cache.
    """

    count: int
    records_per_block: int
    blocks_per_window: int

    @classmethod
    def sized_for(cls, count: int, record_bytes: float) -> "Blocks":
        # Rounded, so that a copy of the data with slightly different overhead has the same order.
        size = 1 << round(np.log2(max(1, record_bytes)))
        records = min(128, max(16, _BLOCK_BYTES // size))
        return cls(count, records, min(1024, max(64, _WINDOW_BYTES // (records * size))))

    @property
    def block_count(self) -> int:
        return -(-self.count // self.records_per_block)


class Order:
    """Maps positions in an endless stream of epochs to records. With no seed: stored order."""

    def __init__(self, blocks: Blocks, seed: int | None) -> None:
        self._blocks = blocks
        self._seed = seed
        self._epoch = -1
        self._windows: list[Array] = []
        self._ends: Array = np.zeros(0)
        # The records of the window last used, and the position of its first.
        self._records: Array = np.zeros(0)
        self._start = 0

    def indices(self, position: int, count: int) -> Array:
        if self._seed is None:
            return np.arange(position, position + count) % self._blocks.count
        parts = []
        while count:
            if not 0 <= position - self._start < len(self._records):
                self._shuffle_window(self._seed, position)
            parts.append(self._records[position - self._start :][:count])
            position += len(parts[-1])
            count -= len(parts[-1])
        return np.concatenate(parts)

    def _shuffle_window(self, seed: int, position: int) -> None:
        blocks = self._blocks
        size = blocks.records_per_block
        epoch, offset = divmod(position, blocks.count)
        if epoch != self._epoch:
            starts = permutation(blocks.block_count, seed, epoch, 0) * size
            self._windows = np.array_split(starts, -(-len(starts) // blocks.blocks_per_window))
            sizes = [np.minimum(size, blocks.count - each).sum() for each in self._windows]
            self._epoch = epoch
            self._ends = np.cumsum(sizes)
        window = int(np.searchsorted(self._ends, offset, side="right"))
        records = (self._windows[window][:, None] + np.arange(size)).ravel()
        records = records[records < blocks.count]
        self._records = records[permutation(len(records), seed, epoch, window + 1)]
        self._start = epoch * blocks.count + int(self._ends[window]) - len(records)


def partitions(records: int, count: int, multiple: int = 1) -> list[range]:
    """`count` ranges of positions, which begin at multiples of `multiple`."""
    units = -(-records // multiple)
    edges = [min(records, units * part // count * multiple) for part in range(count + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(count)]


def random_bits(count: int, *seed: int) -> Array:
    """uint64 draws. NumPy keeps a bit generator's stream across versions, but not a Generator's."""
    bits: Array = np.random.PCG64(seed).random_raw(count)
    return bits


def permutation(count: int, *seed: int) -> Array:
    return np.argsort(random_bits(count, 0, *seed), kind="stable")
