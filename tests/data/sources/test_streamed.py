from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkdl.data.order import Blocks
from sparkdl.data.sources.record_columns import NumberColumn, RecordColumns
from sparkdl.data.sources.streamed import Cache, StreamedDataset
from sparkdl.data.streams.costs import memory_bytes
from sparkdl.data.streams.formats import open_files
from sparkdl.data.streams.parquet import ParquetIndex
from sparkdl.data.streams.rank_stream import NumberedIndex


def dataset(folder="rows", sizes=(50, 3, 48), cache_bytes=1 << 20):
    """Each row's value is its number."""
    Path(folder).mkdir()
    for number, part in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        pq.write_table(pa.table({"x": part}), f"{folder}/{number}.parquet", row_group_size=20)
    index = open_files([folder], "parquet").index(["x"])
    return StreamedDataset(
        name=folder,
        blocks=Blocks.sized_for(len(index), 1),
        store={},
        token="t",
        index=NumberedIndex.of(index),
        columns=RecordColumns((NumberColumn(("x",)),), id=None),
        cache_bytes=cache_bytes,
    )


def stream_of(source, rank, ranks, seed):
    return closing(source.share(rank, ranks, Cache("."), lambda: None).open_stream(seed))


def test_the_ranks_share_an_epoch_and_a_row_without_an_id_is_known_by_its_place():
    source = dataset()
    seen = []
    ids = {}
    for rank, size in enumerate([34, 34, 33]):
        with stream_of(source, rank, 3, seed=1) as stream:
            records = stream.read(size, size)
        values = records.columns[0].astype(int).tolist()
        ids |= {value: records.id_of(place) for place, value in enumerate(values)}
        seen += values
    assert seen != sorted(seen) == list(range(101))
    assert ids[75] == f"row 22 of {Path('rows/2.parquet').absolute()}"


def test_batches_that_are_taken_in_turn_decode_each_row_group_once(monkeypatch):
    source = dataset()
    decoded = []
    chunks = ParquetIndex._chunks

    def counted(self, group, count, stop):
        decoded.append(group)
        return chunks(self, group, count, stop)

    monkeypatch.setattr(ParquetIndex, "_chunks", counted)
    with stream_of(source, 0, 1, seed=None) as stream:
        for position in range(4, 60, 12):
            assert stream.read(position, 4).columns[0].tolist() == [*range(position, position + 4)]
        assert decoded == list(range(len(decoded)))
        assert stream.read(200, 3).columns[0].tolist() == [99, 100, 0]
        assert stream.read(1, 2).columns[0].tolist() == [1, 2]


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_digest_changes_with_the_order_and_not_with_a_copy(shuffle):
    source = dataset()
    digest = source.order_digest(2, shuffle)
    assert dataset("copy").order_digest(2, shuffle) == digest
    assert dataset("other", sizes=(51, 2, 48)).order_digest(2, shuffle) != digest
    assert source.order_digest(2, not shuffle) != digest
    assert (source.order_digest(3, shuffle) != digest) == shuffle
    assert (replace(source, cache_bytes=5).order_digest(2, shuffle) != digest) == shuffle


def test_hdfs_counts_as_more_memory():
    index = dataset().index
    on_hdfs = replace(index, files=[replace(index.files[0], uri="hdfs://node/rows")])
    assert memory_bytes(on_hdfs) > memory_bytes(index) > 0
