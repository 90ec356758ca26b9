"""An LMDB as a sequence of records that can be read from any position."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import lmdb

from sparkdl.data.order import Blocks
from sparkdl.data.records import BlockCache, Dataset, Encoded, Reader, Records, Value
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats.datum import (
    is_encoded,
    join_raw,
    parse_datum,
    raw_pixels,
    record_id,
)
from sparkdl.models.caffe.formats.lmdb_file import Database, data_file_of, open_database
from sparkdl.storage.paths import display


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
        load = partial(self._load, database, database.env.begin(buffers=True))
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

    def _read(self, blocks: BlockCache[list[Any]], indices: Sequence[int]) -> Records:
        pairs = [block[offset] for block, offset in map(blocks.locate, indices)]
        keys = [key.tobytes() for key, _ in pairs]
        values = [value.tobytes() for _, value in pairs]
        datum = cache(lambda index: parse_datum(values[index]))

        def image(index: int) -> Value:
            if is_encoded(datum(index), self.encoded_by_default):
                return Encoded(datum(index).data)
            return raw_pixels(datum(index))

        columns = join_raw(values) or (image, lambda index: datum(index).label)
        return Records(len(keys), lambda index: record_id(keys[index]), columns)

    def _load(self, _: Database, transaction: Any, indices: range) -> list[Any]:
        """Returns views of the mapped file. The unused argument keeps that file open."""
        cursor = transaction.cursor()
        # lmdb touches each value's pages as it goes, so this is where the disk is read, in order.
        with _explained(self.path):
            found = cursor.set_key(self.first_keys[indices.start // self.blocks.records_per_block])
            records = list(islice(cursor.iternext(), len(indices))) if found else []
        if len(records) != len(indices):
            raise self._changed()
        return records

    def _changed(self) -> SparkdlError:
        return SparkdlError(
            f"the LMDB {self.name} is not the one that the job began with. "
            "Give every host the same copy, and do not write to it while a job reads it."
        )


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
