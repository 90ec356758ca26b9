"""An LMDB as a sequence of records that can be read from any position."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import lmdb

from sparkdl.data.order import Blocks
from sparkdl.data.records import BlockCache, Column, Dataset, Encoded, Reader, Records, Value
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.datum import (
    RawRecords,
    find_raw,
    is_encoded,
    parse_datum,
    raw_pixels,
    record_id,
)
from sparkdl.models.caffe.formats.lmdb_file import Database, data_file_of, open_database
from sparkdl.storage.paths import display


class _Block(NamedTuple):
    """Consecutive records, as views of the mapped file."""

    keys: Sequence[memoryview]
    values: Sequence[memoryview]
    #: Set if all are raw pixels of one shape, and the block is kept for later epochs.
    raw: RawRecords | None
    #: They keep the file mapped for as long as a batch refers to the views.
    owners: tuple[Database, Any]


#: For each record of a batch, its block and its place in that.
_Places = Sequence[tuple[_Block, int]]


@dataclass(frozen=True, kw_only=True)
class LmdbDataset(Dataset):
    """An LMDB whose index is just the first key of each block."""

    path: str
    first_keys: Sequence[bytes]
    encoded_by_default: bool = False

    def open(self, shuffled: bool = False) -> Reader:
        database = open_database(self.path)
        if database.env.stat()["entries"] != len(self):
            raise self._changed()
        stays_cached = shuffled and self.blocks.block_count <= self.blocks.blocks_per_window
        load = partial(self._load, database, database.env.begin(buffers=True), stays_cached)
        return partial(self._read, BlockCache(self.blocks, shuffled, load))

    def files(self) -> Sequence[str]:
        return [self.path]

    def moved(self, places: Mapping[str, str]) -> "LmdbDataset":
        return replace(self, path=places[self.path])

    def with_blocks(self, blocks: Blocks) -> "LmdbDataset":
        database = open_database(self.path)
        with _explained(self.path), database.env.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            first_keys = list(islice(keys, 0, None, blocks.records_per_block))
        return replace(self, blocks=blocks, first_keys=first_keys)

    def _read(self, blocks: BlockCache[_Block], indices: Sequence[int]) -> Records:
        places = list(map(blocks.locate, indices))

        def id_of(index: int) -> str:
            block, offset = places[index]
            return record_id(block.keys[offset])

        raw = _known_raw(places) or find_raw([block.values[offset] for block, offset in places])
        return Records(len(places), id_of, raw.joined() if raw else self._parsed_columns(places))

    def _parsed_columns(self, places: _Places) -> Sequence[Column]:
        @cache
        def datum(index: int) -> pb.Datum:
            block, offset = places[index]
            return parse_datum(block.values[offset])

        def image(index: int) -> Value:
            record = datum(index)
            if is_encoded(record, self.encoded_by_default):
                return Encoded(record.data)
            return raw_pixels(record)

        return image, lambda index: datum(index).label

    def _load(
        self, database: Database, transaction: Any, stays_cached: bool, indices: range
    ) -> _Block:
        cursor = transaction.cursor()
        # lmdb touches each value's pages as it goes, so this is where the disk is read, in order.
        with _explained(self.path):
            found = cursor.set_key(self.first_keys[indices.start // self.blocks.records_per_block])
            records = list(islice(cursor.iternext(), len(indices))) if found else []
        if len(records) != len(indices):
            raise self._changed()
        keys, values = zip(*records, strict=True)
        # In one pass a trainer may use few of a block's records, so only later epochs repay this.
        raw = find_raw(values) if stays_cached else None
        return _Block(keys, values, raw, (database, transaction))

    def _changed(self) -> SparkdlError:
        return SparkdlError(
            f"the LMDB {self.name} is not the one that the job began with. "
            "Give every host the same copy, and do not write to it while a job reads it."
        )


def _known_raw(places: _Places) -> RawRecords | None:
    """The records, if all their blocks are known to be raw and of one shape."""
    first = places[0][0].raw
    if first is None:
        return None
    batch = RawRecords(first.shape, [], [])
    for block, offset in places:
        raw = block.raw
        if raw is None or raw.shape != batch.shape:
            return None
        batch.pixels.append(raw.pixels[offset])
        batch.labels.append(raw.labels[offset])
    return batch


def index_database(path: str, encoded_by_default: bool = False) -> LmdbDataset:
    database = open_database(path)
    stat = database.env.stat()
    size = (stat["leaf_pages"] + stat["overflow_pages"]) * stat["psize"]
    blocks = Blocks.sized_for(stat["entries"], size / stat["entries"])
    unindexed = LmdbDataset(
        name=display(path),
        blocks=blocks,
        path=data_file_of(path),
        first_keys=(),
        encoded_by_default=encoded_by_default,
    )
    return unindexed.with_blocks(blocks)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        raise SparkdlError(
            f"the LMDB {display(path)} is damaged ({error}). Copy it again."
        ) from None
