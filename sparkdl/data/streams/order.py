"""The order of streamed rows: a function of the index, the seed, the cache's size and the epoch.

Each epoch is planned in four steps, none of which reads a file:

1. Groups that are large beside a window are cut into slices.
2. The slices are put into a random order in which neighbours come from all over the data.
3. That series is cut into an equal share of rows for each rank, and each share into windows.
4. A window's rows are dealt out to buckets, and each bucket is shuffled.

A window fits into the disk cache, and a bucket into memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.order import permutation, random_bits
from sparkdl.data.shards import shard_sizes
from sparkdl.data.streams.index import Groups
from sparkdl.data.streams.slices import Slices

BUCKET_BYTES = 8 << 20
_FEW_BUCKETS = 32
_MOST_BUCKETS = 512
_RUNS_PER_BUCKET = 256
#: The rest of the cache lets the next window begin to arrive, and allows for wrong estimates.
_WINDOW_SHARE = 0.75
#: A window draws on at least about this many places in the data.
_SLICES_PER_WINDOW = 32
#: This bounds the memory of an epoch's plan, where the cache is tiny beside the data.
_MOST_SLICES = 1 << 20
#: In the first epoch, each window is this many times the last, until they have their full size.
_GROWTH = 8


@dataclass(frozen=True)
class Window:
    """Rows that are mixed with each other. They are numbered in stored order."""

    slices: Slices
    #: The position of its first row in the rank's endless series of epochs.
    position: int
    bucket_count: int
    seed: tuple[int, ...]

    @cached_property
    def bucket_edges(self) -> Array:
        """The position of each bucket's first row, and then the end of the window."""
        sizes = shard_sizes(self.slices.row_count, self.bucket_count)
        edges: Array = self.position + np.cumsum([0, *sizes])
        return edges

    def bucket_at(self, position: int) -> int:
        return int(np.searchsorted(self.bucket_edges, position, side="right")) - 1

    def buckets_of(self, rows: range) -> Array:
        """The bucket of each row. Rows are dealt like cards, each round from a random bucket on."""
        numbers = np.arange(rows.start, rows.stop)
        rounds, places = np.divmod(numbers // self._run_rows, self.bucket_count)
        generator = np.random.PCG64((1, *self.seed))
        generator.advance(int(rounds[0]))
        draws = generator.random_raw(int(rounds[-1] - rounds[0]) + 1)
        turns = (draws % np.uint64(self.bucket_count)).astype(np.int64)[rounds - rounds[0]]
        # An incomplete last round is dealt singly and in order, as `bucket_edges` has it.
        whole_rounds = self.slices.row_count // (self._run_rows * self.bucket_count)
        return np.where(rounds < whole_rounds, places + turns, numbers) % self.bucket_count

    @cached_property
    def _run_rows(self) -> int:
        """The rows that are dealt together. Single ones would make tiny writes to many files."""
        if self.bucket_count <= _FEW_BUCKETS:
            return 1
        bucket_rows = self.slices.row_count // self.bucket_count
        return max(1, bucket_rows // _RUNS_PER_BUCKET)

    def order_in(self, bucket: int) -> Array:
        rows = self.bucket_edges[bucket + 1] - self.bucket_edges[bucket]
        return permutation(int(rows), 2, bucket, *self.seed)


@dataclass(frozen=True)
class StreamOrder:
    """Gives each of `ranks` an endless series of epochs, which together have each row once.

    With no seed, each rank has the same run of rows in every epoch, in stored order.
    """

    groups: Groups
    ranks: int
    seed: int | None
    cache_bytes: int
    bucket_bytes: int = BUCKET_BYTES

    @cached_property
    def sizes(self) -> list[int]:
        """The rows of each rank in an epoch."""
        return shard_sizes(int(self.groups.rows.sum()), self.ranks)

    @property
    def window_bytes(self) -> int:
        """A window's first bucket is never on the disk, so even no cache holds one."""
        wanted = int(_WINDOW_SHARE * self.cache_bytes)
        return min(max(wanted, self.bucket_bytes), _MOST_BUCKETS * self.bucket_bytes)

    def share(self, rank: int, epoch: int) -> Slices:
        """The rank's rows in that epoch."""
        if self.seed is None:
            slices = Slices.of(self.groups)
        else:
            total = int(self.groups.nbytes.sum())
            windows = self.ranks * self._windows_per_share
            slice_bytes = max(1, total // min(windows * _SLICES_PER_WINDOW, _MOST_SLICES))
            slices = Slices.of(self.groups, self.groups.nbytes // slice_bytes)
            slices = slices.take(stratified_order(len(slices), windows, 3, epoch, self.seed))
        start = sum(self.sizes[:rank])
        return slices.between(start, start + self.sizes[rank])

    def windows(self, rank: int, position: int) -> Iterator[Window]:
        """The window that has this position, and all that follow. It needs a seed."""
        assert self.seed is not None
        for epoch in count(position // self.sizes[rank]):
            start = epoch * self.sizes[rank]
            for number, slices in enumerate(self._epoch(rank, epoch)):
                buckets = math.ceil(slices.nbytes / self.bucket_bytes)
                buckets = min(max(1, buckets), slices.row_count)
                if start + slices.row_count > position:
                    yield Window(slices, start, buckets, (rank, epoch, number, self.seed))
                start += slices.row_count

    def read_factor(self) -> float:
        """About how often an epoch reads each byte, since a slice costs all rows before it too."""
        share = self.share(rank=0, epoch=1)
        read = 0.0
        for window in self._full_windows(share):
            for group, spans in window.by_group().items():
                read += spans[-1].stop * self.groups.nbytes[group] / self.groups.rows[group]
        return read / max(1, share.nbytes)

    @cached_property
    def _windows_per_share(self) -> int:
        return math.ceil(int(self.groups.nbytes.sum()) / self.ranks / self.window_bytes)

    def _epoch(self, rank: int, epoch: int) -> Iterator[Slices]:
        windows = self._full_windows(self.share(rank, epoch))
        first = next(windows)
        if epoch == 0 and first.nbytes > self.bucket_bytes:
            yield from self._growing_windows(first, rank)
        else:
            yield first
        yield from windows

    def _full_windows(self, share: Slices) -> Iterator[Slices]:
        windows = math.ceil(share.nbytes / self.window_bytes)
        return _cut(share, np.linspace(0, share.nbytes, windows, endpoint=False))

    def _growing_windows(self, first: Slices, rank: int) -> Iterator[Slices]:
        """Training begins after one bucket has arrived, however large the cache and data are."""
        opening, rest = self._split_off_opening(first, rank)
        yield opening
        edges = [0]
        size = max(_GROWTH * self.bucket_bytes, _SLICES_PER_WINDOW * first.nbytes // len(first))
        while edges[-1] + 2 * size <= rest.nbytes:
            edges.append(edges[-1] + size)
            size *= _GROWTH
        yield from _cut(rest, np.array(edges))

    def _split_off_opening(self, window: Slices, rank: int) -> tuple[Slices, Slices]:
        """One bucket of rows from many of the first slices, and the window without them."""
        assert self.seed is not None
        enough = int(np.searchsorted(window.byte_edges, self.bucket_bytes))
        drawn = window.take(slice(max(enough, _SLICES_PER_WINDOW)))
        # Rounding up must not make a second bucket, and the rest must not be a handful of rows.
        fraction = min(0.5, 0.9 * self.bucket_bytes / drawn.nbytes)
        rows = np.ceil(drawn.rows * fraction).astype(np.int64)
        # A slice may be sorted, but all rows before the chosen ones have to be read too.
        reach = np.minimum(drawn.rows - rows, self.bucket_bytes // 4 // drawn.row_bytes)
        draws = random_bits(len(drawn), 4, rank, self.seed) >> np.uint64(1)
        start = draws.astype(np.int64) % (reach.astype(np.int64) + 1)
        parts = Slices.joined(drawn.inner(0, start), drawn.inner(start + rows, drawn.rows))
        # The two parts of a slice go back to its place, so that one window reads both.
        has_part = np.concatenate([start > 0, start + rows < drawn.rows])
        places = np.tile(np.arange(len(drawn)), 2)[has_part]
        left = parts.take(np.argsort(places, kind="stable"))
        rest = Slices.joined(left, window.take(slice(len(drawn), None)))
        return drawn.inner(start, start + rows), rest


def _cut(slices: Slices, byte_edges: Array) -> Iterator[Slices]:
    """The parts that begin at about those bytes, of which the first is 0."""
    row_edges = np.interp(byte_edges, slices.byte_edges, slices.row_edges).round()
    for start, stop in pairwise(np.unique([*row_edges, slices.row_count])):
        yield slices.between(int(start), int(stop))


def stratified_order(length: int, windows: int, *seed: int) -> Array:
    """A random permutation of `range(length)`, for cutting into about that many windows.

    The range is divided into as many strata as a window has places, and the order takes from each
    in turn. A plain shuffle would often leave a class of sorted data out of a window.
    """
    strata = max(1, length // windows)
    stratum = np.arange(length) * strata // length
    shuffled = np.lexsort((random_bits(length, 0, *seed), stratum))
    turn = np.arange(length) - np.searchsorted(stratum, stratum)
    place_in_turn = np.argsort(spread_order(strata, 1, *seed))[stratum]
    order: Array = shuffled[np.lexsort((place_in_turn, turn))]
    return order


def spread_order(length: int, *seed: int) -> Array:
    """A random permutation of `range(length)`, in which any run is spread evenly over the range.

    It takes from the range's two halves in turn, and so on within each half. A coin decides for
    each pair of halves which goes first.
    """
    levels = max(1, (length - 1).bit_length())
    coins = (random_bits(1 << levels, *seed) >> np.uint64(63)).astype(np.int64)
    cells = (np.arange(length) << levels) // length
    keys = np.zeros(length, np.int64)
    for level in range(levels):
        part = cells >> (levels - level)
        half = (cells >> (levels - level - 1)) & 1
        keys |= (half ^ coins[(1 << level) + part]) << level
    return np.argsort(keys)
