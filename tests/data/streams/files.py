"""Writes data sets for the tests of streams, and reads them back."""

import io
import tarfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl.data.streams.formats import open_files
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.reader import StreamReader


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)


def write_numbered(folder, sizes, group_rows=50, row_bytes=100):
    """Files of those many rows. "id" counts through them, and "data" begins with the id."""
    start = 0
    for number, size in enumerate(sizes):
        ids = np.arange(start, start + size)
        data = pa.array([payload(each, row_bytes) for each in ids], pa.binary())
        path = folder / f"part-{number:03}.parquet"
        write_parquet(path, {"id": ids, "data": data}, row_group_size=group_rows)
        start += size


def payload(number, size=100):
    return str(number).encode().ljust(size, b".")


def write_tar(path, members, **options):
    """`members` are pairs of a name and its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", **options) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def numbered_members(ids, row_bytes=100):
    for each in ids:
        yield f"{each:06}.cls", str(each).encode()
        yield f"{each:06}.bin", payload(each, row_bytes)


def index_of(path, format="parquet", columns=None):
    paths = path if isinstance(path, list) else [path]
    files = open_files([str(each) for each in paths], format)
    return files.index(columns or files.schema.names)


def all_rows(index):
    order = StreamOrder(index.groups, ranks=1, seed=None, cache_bytes=0)
    with closing(StreamReader(index, order, 0)) as reader:
        return reader.read(0, len(index))
