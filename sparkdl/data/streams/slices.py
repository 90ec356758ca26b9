"""A series of slices of an index's groups, which can be cut at any row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.streams.index import Groups


@dataclass(frozen=True)
class Slices:
    """Each array has an entry for each slice."""

    group: Array
    #: The slice's first row in its group.
    start: Array
    rows: Array
    #: The estimated size of one of its rows.
    row_bytes: Array

    @staticmethod
    def of(groups: Groups, parts: Array | int = 1) -> "Slices":
        """Cuts each group into that many even parts, or into its rows if it has fewer."""
        counts = np.clip(parts, 1, groups.rows)
        group = np.repeat(np.arange(len(groups)), counts)
        part = np.arange(len(group)) - (np.cumsum(counts) - counts)[group]
        start = groups.rows[group] * part // counts[group]
        stop = groups.rows[group] * (part + 1) // counts[group]
        return Slices(group, start, stop - start, (groups.nbytes / groups.rows)[group])

    @staticmethod
    def joined(*parts: "Slices") -> "Slices":
        return Slices(
            np.concatenate([each.group for each in parts]),
            np.concatenate([each.start for each in parts]),
            np.concatenate([each.rows for each in parts]),
            np.concatenate([each.row_bytes for each in parts]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def row_edges(self) -> Array:
        """The rows before each slice, and then all rows."""
        return np.concatenate([[0], np.cumsum(self.rows)])

    @cached_property
    def byte_edges(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.rows * self.row_bytes)])

    @property
    def row_count(self) -> int:
        return int(self.row_edges[-1])

    @property
    def nbytes(self) -> int:
        return round(float(self.byte_edges[-1]))

    def take(self, places: Array | slice) -> "Slices":
        return Slices(
            self.group[places], self.start[places], self.rows[places], self.row_bytes[places]
        )

    def inner(self, start: Array | int, stop: Array | int) -> "Slices":
        """Those rows of each slice. The slices that have none left are dropped."""
        inner = Slices(self.group, self.start + start, np.subtract(stop, start), self.row_bytes)
        return inner.take(inner.rows > 0)

    def between(self, start: int, stop: int) -> "Slices":
        """Those rows of the whole series."""
        first = int(np.searchsorted(self.row_edges, start, side="right")) - 1
        end = min(int(np.searchsorted(self.row_edges, stop)), len(self))
        touched = self.take(slice(first, end))
        before = self.row_edges[first:end]
        return touched.inner(np.maximum(start - before, 0), np.minimum(stop - before, touched.rows))

    def by_group(self) -> dict[int, list[range]]:
        """Each group's rows in stored order, with neighbouring slices joined."""
        spans: dict[int, list[range]] = {}
        for place in np.lexsort((self.start, self.group)):
            start = int(self.start[place])
            stop = start + int(self.rows[place])
            own = spans.setdefault(int(self.group[place]), [])
            if own and own[-1].stop == start:
                start = own.pop().start
            own.append(range(start, stop))
        return spans
