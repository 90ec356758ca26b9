"""Writes WebDataset: tar files of samples, and an index that lets a reader plan without them."""

import io
import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field

from sparkdl.data.streams.tar_counts import INDEX_VERSION, start_spacing

#: The content of each of a sample's members, by its ending.
Sample = Mapping[str, bytes]


@dataclass
class TarShard:
    """One entry of the index."""

    name: str
    bytes: int = 0
    samples: int = 0
    #: The number of a sample within the file, and the offset of its first header.
    starts: list[tuple[int, int]] = field(default_factory=list)


def write_tars(samples: Iterable[Sample], folder: str, max_bytes: int) -> Iterator[TarShard]:
    """Yields each file once it is closed. One exceeds `max_bytes` only if a single sample does.

    A sample's key is its running number. A user's id would not do: readers cut a member's name at
    its first dot, and merge neighbours that have the same key.
    """
    numbered = enumerate(samples)
    waiting = next(numbered, None)
    shard_number = 0
    while waiting is not None:
        shard = TarShard(f"shard-{shard_number:06d}.tar")
        path = os.path.join(folder, shard.name)
        offsets: list[int] = []
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            while waiting is not None:
                number, sample = waiting
                if offsets and _closed_size(tar.offset + _stored_size(sample)) > max_bytes:
                    break
                offsets.append(tar.offset)
                _add(tar, f"{number:09d}", sample)
                waiting = next(numbered, None)
        shard.bytes = os.path.getsize(path)
        shard.samples = len(offsets)
        shard.starts = _spaced_starts(offsets, shard.bytes)
        yield shard
        shard_number += 1


def serialize_index(shards: Iterable[TarShard]) -> bytes:
    index = {"version": INDEX_VERSION, "shards": [asdict(shard) for shard in shards]}
    return json.dumps(index, separators=(",", ":")).encode()


def _add(tar: tarfile.TarFile, key: str, sample: Sample) -> None:
    for ending, content in sample.items():
        member = tarfile.TarInfo(f"{key}.{ending}")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))


def _stored_size(sample: Sample) -> int:
    """Each member has a block for its header, and fills whole blocks."""
    block = tarfile.BLOCKSIZE
    return sum(block + _rounded_up(len(content), block) for content in sample.values())


def _closed_size(offset: int) -> int:
    """A tar file ends with two empty blocks, and fills whole records."""
    return _rounded_up(offset + 2 * tarfile.BLOCKSIZE, tarfile.RECORDSIZE)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _spaced_starts(offsets: list[int], size: int) -> list[tuple[int, int]]:
    spacing = start_spacing(size)
    starts = [(0, 0)]
    for number, offset in enumerate(offsets):
        _, last_offset = starts[-1]
        if offset - last_offset >= spacing:
            starts.append((number, offset))
    return starts
