"""What a stream costs a trainer, in memory and in bytes that are read more than once."""

from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.order import StreamOrder
from sparkdl.errors import format_count
from sparkdl.logs import log

#: Reading each byte more often than this earns a warning, if there is at least that much to read.
_TOLERATED_READ_FACTOR = 3
_NOTICEABLE_BYTES = 1 << 30
_READING_BYTES = 300 << 20
#: The JVM that libhdfs starts.
_HDFS_BYTES = 200 << 20


def memory_bytes(index: RowIndex) -> int:
    """Returns what reading these files adds to a trainer."""
    if any(file.uri.lower().startswith("hdfs:") for file in index.files):
        return _READING_BYTES + _HDFS_BYTES
    return _READING_BYTES


def warn_of_repeated_reading(index: RowIndex, ranks: int, cache_bytes: int) -> None:
    factor = StreamOrder(index.groups, ranks, 0, cache_bytes).read_factor()
    read_bytes = factor * index.groups.nbytes.sum()
    if factor > _TOLERATED_READ_FACTOR and read_bytes > _NOTICEABLE_BYTES:
        log.warning(
            "each epoch reads the files about %d times over. They can be entered only every "
            "%s MB, which is too coarse to mix them within cacheSize and among %s. Raise "
            "cacheSize, or write them with smaller row groups or as smaller tars.",
            round(factor),
            f"{index.groups.nbytes.mean() / 2**20:,.0f}",
            format_count(ranks, "trainer"),
        )
