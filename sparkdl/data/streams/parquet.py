"""Parquet files as groups of rows. Only the chosen columns are read."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl.arrays import Array
from sparkdl.data.streams.column_types import plain_array
from sparkdl.data.streams.index import Chunks, Extremes, FileSet, Groups, RowIndex
from sparkdl.data.streams.parquet_types import plain_schema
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
#: These rows of every column are measured, and more of text and bytes.
_MEASURED_ROWS = 16
#: In a group, that is as many as take this space by the footer: in one column, and in all.
_MEASURED_COLUMN_BYTES = 1 << 20
_MEASURED_GROUP_BYTES = 4 << 20
#: They are decoded a few at a time, since they may be far larger, and only up to this size.
_MEASURED_CHUNK_ROWS = 256
_MOST_DECODED_BYTES = 32 << 20


def is_parquet_name(name: str) -> bool:
    return not name.lower().endswith(_OTHER_ENDINGS)


class ParquetFiles(FileSet):
    """The columns are those of the first file that has rows, and those that the folders give."""

    def __init__(self, name: str, files: Sequence[StoredFile]) -> None:
        self.name = name
        self._files = files
        for file in files:
            if stored := _schema_if_rows(file):
                break
        else:
            raise SparkdlError(f"{name} has no rows.")
        self._first_uri = file.uri
        folders = partition_schema(files)
        own = [field for field in stored if field.name not in folders.names]
        self._own_types = {field.name: field.type for field in own}
        self.schema = pa.schema([*own, *folders])

    def index_as(self, schema: pa.Schema) -> "ParquetIndex":
        stored = pa.schema([(field.name, self._stored_type(field)) for field in schema])
        read = partial(_groups_of, schema=stored, first_uri=self._first_uri)
        by_file = list(in_parallel(read, self._files))
        return _with_measured_sizes(ParquetIndex(self._files, Groups.of(by_file), schema))

    def _stored_type(self, wanted: pa.Field) -> pa.DataType:
        """Whole numbers may have another width than in the training files, or in their folders."""
        own = self._own_types.get(wanted.name, wanted.type)
        if own == wanted.type or pa.types.is_null(own):
            return wanted.type
        if pa.types.is_integer(own) and pa.types.is_integer(wanted.type):
            return own
        raise SparkdlError(
            f'the column "{wanted.name}" is {own} in {self._first_uri}, but {wanted.type} in the '
            "training files. Write all the files with the same types."
        )


@dataclass(frozen=True)
class ParquetIndex(RowIndex):
    def extremes(self, paths: Sequence[tuple[str, ...]], limit: int) -> list[Extremes]:
        files = [self.files[number] for number in np.unique(self.groups.file)]
        read = partial(_extremes_in, schema=self.schema, paths=paths, limit=limit)
        by_file = list(in_parallel(read, files))
        return [Extremes.joined([each[place] for each in by_file]) for place in range(len(paths))]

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
                    else _as_field(chunk.column(field.name), field, file)
                    for field in self.schema
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
                count -= len(chunk)
                if count <= 0:
                    break


def _as_field(values: pa.Array, field: pa.Field, file: StoredFile) -> pa.Array:
    try:
        return plain_array(values, field.type)
    except pa.ArrowInvalid:
        if not pa.types.is_integer(values.type):
            raise
        raise SparkdlError(
            f'the column "{field.name}" of {file.uri} has a number that does not fit {field.type}, '
            "its type in the training files. Write all the files with the same types."
        ) from None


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
        return plain_schema(reader) if reader.metadata.num_rows else None


def _leaves(reader: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """The numbers of the stored columns that make up these, which may be nested."""
    return [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in columns]


def _groups_of(file: StoredFile, schema: pa.Schema, first_uri: str) -> Array:
    """For `Groups.of`. The footer is not kept."""
    constants = partition_values(file, schema)
    constant_bytes = sum(pa.repeat(each, 1).nbytes for each in constants.values())
    stored = [field for field in schema if field.name not in constants]
    with opened(file, KIND) as source:
        reader = _open_parquet(source)
        footer = reader.metadata
        if footer.num_rows:
            _require_columns(file, plain_schema(reader), stored, first_uri)
        leaves = _leaves(reader, [field.name for field in stored])
        groups = []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            size = sum(_decoded_bytes(group.column(leaf)) for leaf in leaves)
            groups.append((number, group.num_rows, size + constant_bytes * group.num_rows))
    return np.array(groups, np.int64)


def _require_columns(
    file: StoredFile, found: pa.Schema, wanted: Sequence[pa.Field], first_uri: str
) -> None:
    for field in wanted:
        if found.names.count(field.name) != 1:
            amount = "several columns called" if field.name in found.names else "no column"
            raise SparkdlError(
                f'{file.uri} has {amount} "{field.name}", unlike {first_uri}. Write all the '
                "files with the same columns, or move this one away."
            )
        kind = found.field(field.name).type
        if kind != field.type and not pa.types.is_null(kind):
            raise SparkdlError(
                f'the column "{field.name}" is {kind} in {file.uri}, but {field.type} in '
                f"{first_uri}. Write all the files with the same types."
            )


def _extremes_in(
    file: StoredFile, schema: pa.Schema, paths: Sequence[tuple[str, ...]], limit: int
) -> list[Extremes]:
    constants = partition_values(file, schema)
    found = []
    with opened(file, KIND) as source:
        reader = _open_parquet(source)
        footer = reader.metadata
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        leaf_paths = [tuple(path) for path in reader.reader.column_paths]
        for path in paths:
            if path[0] in constants:
                found.append(Extremes.beyond(limit, [constants[path[0]].as_py() or 0]))
                continue
            leaves = [leaf for leaf, each in enumerate(leaf_paths) if each[: len(path)] == path]
            columns = [group.column(leaf) for group in groups for leaf in leaves]
            found.append(Extremes.joined([_extremes_of(each, limit) for each in columns]))
    return found


def _extremes_of(column: pq.ColumnChunkMetaData, limit: int) -> Extremes:
    statistics = column.statistics
    if statistics is not None and statistics.has_min_max:
        return Extremes.beyond(limit, [int(statistics.min), int(statistics.max)])
    nulls = statistics.null_count if statistics is not None else 0
    return Extremes(frozenset(), is_complete=nulls == column.num_values)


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
    chosen = np.unique(np.linspace(0, len(groups) - 1, _MEASURED_GROUPS).astype(int))
    growths = np.array(list(in_parallel(partial(_growth, index), chosen.tolist())))
    factors = np.full(len(groups), max(1.0, growths.mean()))
    factors[chosen] = np.maximum(factors[chosen], growths)
    # A power of two keeps the order the same under a pyarrow that counts bytes a little otherwise.
    shifts = np.log2(factors).round().astype(np.int64)
    return replace(index, groups=replace(groups, nbytes=groups.nbytes << shifts))


def _growth(index: ParquetIndex, group: int) -> float:
    """The group's size in memory, as a multiple of what its footer suggests.

    Each column is measured alone. Values that repeat take little space in the file, so most or all
    of such a column is seen, however large the others are.
    """
    file = index.file_of(group)
    number = int(index.groups.place[group])
    stored = set(index.schema.names) - set(partition_values(file, index.schema))
    added = 0.0
    with opened(file, KIND) as source:
        reader = _open_parquet(source)
        footer = reader.metadata.row_group(number)
        leaves_of = defaultdict(list)
        with_bytes = set()
        for leaf, path in enumerate(reader.reader.column_paths):
            if path[0] in stored:
                leaves_of[path[0]].append(leaf)
                if footer.column(leaf).physical_type.endswith("BYTE_ARRAY"):
                    with_bytes.add(path[0])
        for name, leaves in leaves_of.items():
            suggested = sum(_decoded_bytes(footer.column(leaf)) for leaf in leaves)
            count = _MEASURED_ROWS
            if name in with_bytes:
                budget = min(_MEASURED_COLUMN_BYTES, _MEASURED_GROUP_BYTES // len(with_bytes))
                count = max(count, footer.num_rows * budget // suggested)
            chunks = reader.reader.iter_batches(
                min(count, _MEASURED_CHUNK_ROWS),
                row_groups=[number],
                column_indices=leaves,
                use_threads=False,
            )
            row_bytes = _mean_row_bytes(chunks, index.schema.field(name), file, count)
            added += row_bytes * footer.num_rows - suggested
    return 1 + added / int(index.groups.nbytes[group])


def _mean_row_bytes(
    chunks: Iterable[pa.RecordBatch], field: pa.Field, file: StoredFile, count: int
) -> float:
    """Among about the first `count` rows of the chunks, which have one column."""
    rows = 0
    size = 0
    for chunk in chunks:
        rows += len(chunk)
        size += _as_field(chunk.column(0), field, file).nbytes
        if rows >= count or size >= _MOST_DECODED_BYTES:
            break
    return size / max(1, rows)
