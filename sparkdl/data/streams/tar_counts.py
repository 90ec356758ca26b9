"""Finds how many samples each tar has, from an index.json beside it or from its headers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.streams.listing import find_file
from sparkdl.data.streams.stored_files import StoredFile, in_parallel, opened
from sparkdl.data.streams.tar_samples import read_samples
from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import log

KIND = "tar file"
INDEX_NAME = "index.json"
INDEX_VERSION = 1


@dataclass(frozen=True)
class TarCounts:
    size: int
    samples: int
    #: The number and the offset of each sample at which reading can begin.
    starts: Array
    #: The members' endings, if the headers have been read.
    endings: Sequence[str] = ()

    def groups(self) -> Array:
        """For `Groups.of`."""
        ends = np.concatenate([self.starts, [[self.samples, self.size]]])
        return np.column_stack([self.starts[:, 1], np.diff(ends, axis=0)])


def start_spacing(size: int) -> int:
    """The bytes between the places at which a reader can enter a tar file of this size."""
    return min(max(size // 64, 64 << 10), 16 << 20)


def count_samples(files: Sequence[StoredFile]) -> list[TarCounts]:
    in_folder = {file.uri.rpartition("/")[0]: file for file in files}
    listed = {}
    for entries in in_parallel(read_index, in_folder.values()):
        listed.update(entries)
    counts = {
        file.uri: listed[file.uri]
        for file in files
        if file.uri in listed and listed[file.uri].size == file.size
    }
    if unlisted := [file for file in files if file.uri not in counts]:
        log.info(
            "Reading the headers of %s to count the samples, since no %s lists them as they are.",
            format_count(len(unlisted), KIND),
            INDEX_NAME,
        )
        scanned = in_parallel(_scan, unlisted)
        counts.update(zip((file.uri for file in unlisted), scanned, strict=True))
    return [counts[file.uri] for file in files]


def read_index(beside: StoredFile) -> dict[str, TarCounts]:
    """By the tars' URIs. Other tools write files of this name too, which are passed over."""
    folder = beside.uri.rpartition("/")[0]
    file = find_file(f"{folder}/{INDEX_NAME}", beside.access)
    if file is None:
        return {}
    with opened(file, "index") as source:
        text = source.read()
    try:
        index = json.loads(text)
        entries = {f"{folder}/{each['name']}": each for each in index["shards"]}
        if index["version"] > INDEX_VERSION:
            raise SparkdlError(
                f"{file.uri} has version {index['version']}, but this sparkdl reads only version "
                f"{INDEX_VERSION}. Upgrade sparkdl, or delete that file."
            )
        return {uri: _counts_of_entry(entry) for uri, entry in entries.items()}
    except (ValueError, KeyError, TypeError):
        return {}


def _counts_of_entry(entry: dict[str, Any]) -> TarCounts:
    size = int(entry["bytes"])
    samples = int(entry["samples"])
    starts = np.array(entry.get("starts") or [[0, 0]], np.int64).reshape(-1, 2)
    edges = [*starts.tolist(), [samples, size]]
    is_ascending = all(a[0] <= b[0] and a[1] < b[1] for a, b in pairwise(edges))
    if starts[0].any() or not is_ascending:
        raise ValueError("the starts are out of order")
    return TarCounts(size, samples, starts)


def _scan(file: StoredFile) -> TarCounts:
    spacing = start_spacing(file.size)
    starts = [(0, 0)]
    endings: dict[str, None] = {}
    # A key may come twice as a whole sample, but not as parts that complete each other.
    endings_of_key: dict[int, frozenset[str]] = {}
    shared: dict[frozenset[str], frozenset[str]] = {}
    count = 0
    with opened(file, KIND) as source:
        for sample in read_samples(source, 0, ()):
            own = frozenset(sample.members)
            if own.isdisjoint(endings_of_key.get(hash(sample.key), own)):
                raise SparkdlError(
                    f'the members of the sample "{sample.key}" are not next to each other in '
                    f"{file.uri}. Write it again in the order of the names: tar --sort=name."
                )
            endings_of_key[hash(sample.key)] = shared.setdefault(own, own)
            endings.update(dict.fromkeys(sample.members))
            if count and sample.offset - starts[-1][1] >= spacing:
                starts.append((count, sample.offset))
            count += 1
    return TarCounts(file.size, count, np.array(starts, np.int64), list(endings))
