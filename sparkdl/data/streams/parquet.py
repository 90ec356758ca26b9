"""Parquet files as groups of rows. Only the chosen columns are read."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl.arrays import Array
from sparkdl.data.streams.column_types import plain_array, plain_type, with_inner_types
from sparkdl.data.streams.index import Chunks, FileSet, Groups, RowIndex
from sparkdl.data.streams.partitions import partition_schema, partition_values
from sparkdl.data.streams.stored_files import RetryingFile, StoredFile, in_parallel, opened
from sparkdl.errors import SparkdlError

KIND = "parquet file"
#: Hive gives its files no ending, so all files are data but those that are known not to be.
_OTHER_ENDINGS = (".crc", ".json", ".md", ".txt", ".yaml", ".yml", "_$folder$")
#: Each column is read in pieces of this size, or of one page. A whole row group may be any size.
_BUFFER_BYTES = 1 << 20
#: What a value takes in memory. A BYTE_ARRAY has this much beside its bytes.
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "INT96": 8, "DOUBLE": 8}
_USUAL_VALUE_BYTES = 4
_KEPT_FOOTER_BYTES = 2 << 20
_MEASURED_GROUPS = 4
_MEASURED_ROWS = 16


def is_parquet_name(name: str) -> bool:
    return not name.lower().endswith(_OTHER_ENDINGS)


class ParquetFiles(FileSet):
    """The columns are those of the first file that has rows, and those that the folders give."""

    def __init__(self, name: str, files: Sequence[StoredFile]) -> None:
        self.name = name
        self._files = files
        stored = next(filter(None, map(_schema_if_rows, files)), None)
        if stored is None:
            raise SparkdlError(f"{name} has no rows.")
        folders = partition_schema(files)
        own = [field for field in stored if field.name not in folders.names]
        self.schema = pa.schema([*own, *folders])

    def index_as(self, schema: pa.Schema) -> "ParquetIndex":
        by_file = list(in_parallel(partial(_groups_of, schema=schema), self._files))
        return _with_measured_sizes(ParquetIndex(self._files, Groups.of(by_file), schema))


@dataclass(frozen=True)
class ParquetIndex(RowIndex):
    def _chunks(self, group: int, count: int, stop: threading.Event | None) -> Chunks:
        file = self.file_of(group)
        constants = partition_values(file, self.schema)
        with opened(file, KIND, stop) as source:
            reader = _open_parquet(source, _FOOTERS.get(file))
            _FOOTERS.keep(file, reader.metadata)
            stored = [name for name in self.schema.names if name not in constants]
            # ParquetFile.iter_batches would take a dot in a column's name for a nested field.
            chunks = reader.reader.iter_batches(
                min(count, self._chunk_rows(group)),
                row_groups=[int(self.groups.place[group])],
                column_indices=_leaves(reader, stored),
                use_threads=False,
            )
            for chunk in chunks:
                columns = [
                    pa.repeat(constants[field.name], len(chunk))
                    if field.name in constants
                    else plain_array(chunk.column(field.name), field.type)
                    for field in self.schema
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
                count -= len(chunk)
                if count <= 0:
                    break


class _RecentFooters:
    """A file with many row groups has a large footer, which is not read again for each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._footers: OrderedDict[StoredFile, pq.FileMetaData] = OrderedDict()

    def get(self, file: StoredFile) -> pq.FileMetaData | None:
        with self._lock:
            return self._footers.get(file)

    def keep(self, file: StoredFile, footer: pq.FileMetaData) -> None:
        if footer.num_row_groups < 2:
            return
        with self._lock:
            footers = self._footers
            footers[file] = footer
            footers.move_to_end(file)
            size = sum(each.serialized_size for each in footers.values())
            while size > _KEPT_FOOTER_BYTES and len(footers) > 1:
                size -= footers.popitem(last=False)[1].serialized_size


_FOOTERS = _RecentFooters()


def _open_parquet(source: RetryingFile, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=footer,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        # Spark's timestamps may lie outside the years that nanoseconds can hold.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )


def _schema_if_rows(file: StoredFile) -> pa.Schema | None:
    with opened(file, KIND) as source:
        reader = _open_parquet(source)
        return _plain_schema(reader) if reader.metadata.num_rows else None


def _plain_schema(reader: pq.ParquetFile) -> pa.Schema:
    """Spark's timestamps, of the type INT96, are in UTC. pyarrow gives them no zone."""
    paths = enumerate(reader.reader.column_paths)
    in_utc = {path[0] for leaf, path in paths if reader.schema[leaf].physical_type == "INT96"}
    kinds = [(field.name, plain_type(field.type)) for field in reader.schema_arrow]
    return pa.schema([(name, _in_utc(kind) if name in in_utc else kind) for name, kind in kinds])


def _in_utc(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit, "UTC")
    return with_inner_types(kind, _in_utc)


def _leaves(reader: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """The numbers of the stored columns that make up these, which may be nested."""
    return [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in columns]


def _groups_of(file: StoredFile, schema: pa.Schema) -> Array:
    """For `Groups.of`. The footer is not kept."""
    constants = partition_values(file, schema)
    constant_bytes = sum(pa.repeat(each, 1).nbytes for each in constants.values())
    stored = [field for field in schema if field.name not in constants]
    with opened(file, KIND) as source:
        reader = _open_parquet(source)
        footer = reader.metadata
        if footer.num_rows:
            _require_columns(file, _plain_schema(reader), stored)
        leaves = _leaves(reader, [field.name for field in stored])
        groups = []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            size = sum(_decoded_bytes(group.column(leaf)) for leaf in leaves)
            groups.append((number, group.num_rows, size + constant_bytes * group.num_rows))
    return np.array(groups, np.int64)


def _require_columns(file: StoredFile, found: pa.Schema, wanted: Sequence[pa.Field]) -> None:
    for field in wanted:
        if found.names.count(field.name) != 1:
            amount = "several columns called" if field.name in found.names else "no column"
            raise SparkdlError(
                f'{file.uri} has {amount} "{field.name}", unlike the first file. Write all the '
                "files with the same columns, or move this one away."
            )
        kind = found.field(field.name).type
        if kind != field.type and not pa.types.is_null(kind):
            raise SparkdlError(
                f'the column "{field.name}" is {kind} in {file.uri}, but {field.type} in the '
                "first file. Write all the files with the same types."
            )


def _decoded_bytes(column: pq.ColumnChunkMetaData) -> int:
    """Even a footer's "uncompressed" size is that of encoded values."""
    fixed = column.num_values * _VALUE_BYTES.get(column.physical_type, _USUAL_VALUE_BYTES)
    if column.physical_type.endswith("BYTE_ARRAY"):
        return int(fixed + column.total_uncompressed_size)
    return int(fixed)


def _with_measured_sizes(index: ParquetIndex) -> ParquetIndex:
    """Strings that repeat are stored once, so only reading some shows how large the rows are."""
    groups = index.groups
    if not len(groups):
        return index

    def growth(group: int) -> float:
        count = min(_MEASURED_ROWS, int(groups.rows[group]))
        measured = sum(chunk.nbytes for chunk in index.read(group, [range(count)]))
        return float(measured / count / (groups.nbytes[group] / groups.rows[group]))

    chosen = np.unique(np.linspace(0, len(groups) - 1, _MEASURED_GROUPS).astype(int))
    mean = float(np.mean(list(in_parallel(growth, chosen.tolist()))))
    # A power of two keeps the order the same under a pyarrow that counts bytes a little otherwise.
    factor = 1 << round(math.log2(max(1.0, mean)))
    return replace(index, groups=replace(groups, nbytes=groups.nbytes * factor))
