"""A pyarrow Table or a parquet file as the rows of a fit."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkdl.arrays import Array
from sparkdl.data.order import permutation
from sparkdl.data.shards import CHUNK_BYTES, Shard, shard_path, shard_sizes, write_batches
from sparkdl.errors import SparkdlError, first_line, suggest_or_list
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display


@dataclass(frozen=True)
class TableRows:
    training: Shard
    validation: Shard

    def sample(self, count: int) -> pa.RecordBatch:
        return self.training.take(np.arange(min(count, len(self.training))))

    def digest(self) -> str:
        """The same for the same rows in the same order."""
        digest = hashlib.sha256()
        for shard in (self.training, self.validation):
            digest.update(f"{len(shard)} rows".encode())
            for chunk in shard.chunks:
                # A stream has the values of dictionaries too.
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, chunk.schema) as writer:
                    writer.write_batch(chunk)
                digest.update(sink.getvalue())
        return digest.hexdigest()

    def write_shards(self, folder: str, count: int, seed: int) -> None:
        """Share the rows out at random among `count` virtual ranks."""
        for name, rows in (("train", self.training), ("validation", self.validation)):
            ends = np.cumsum(shard_sizes(len(rows), count))
            parts = np.split(permutation(len(rows), seed), ends[:-1])
            for virtual_rank, indices in enumerate(parts):
                path = shard_path(folder, name, virtual_rank)
                write_batches(path, rows.schema, _in_pieces(rows, indices))


def open_table(data: object, columns: Sequence[str] | None, indicator: str | None) -> TableRows:
    """`indicator` names the column that is true for validation rows.

    With no `columns`, all the others are taken.
    """
    table = _as_table(data, None if columns is None else [*columns, *filter(None, [indicator])])
    if columns is None:
        columns = [name for name in table.column_names if name != indicator]
    if not table.num_rows:
        raise SparkdlError("the table has no rows.")
    selected = table.select(list(dict.fromkeys(columns)))
    if not indicator:
        return TableRows(Shard.of(selected), Shard.of(selected.slice(0, 0)))
    _require_columns(table.schema, [indicator])
    if not pa.types.is_boolean(table[indicator].type):
        raise SparkdlError(
            f'the column "{indicator}" is {table[indicator].type}, but must be boolean.'
        )
    validates = table[indicator].fill_null(False)
    # A Shard has no types that filter lacks.
    whole = Shard.of(selected)
    selected = pa.Table.from_batches(whole.chunks, whole.schema)
    rows = TableRows(
        training=Shard.of(selected.filter(pc.invert(validates))),
        validation=Shard.of(selected.filter(validates)),
    )
    check_split(indicator, len(rows.training), len(rows.validation))
    return rows


def check_split(indicator: str, train_count: int, validation_count: int) -> None:
    if not train_count:
        raise SparkdlError(f'"{indicator}" is false in no row, so none is left to train on.')
    if not validation_count:
        raise SparkdlError(f'"{indicator}" is true in no row, so none is left to validate on.')


def _as_table(data: object, needed: list[str] | None) -> pa.Table:
    if isinstance(data, pa.Table):
        _require_columns(data.schema, needed or data.column_names)
        return data
    if not isinstance(data, str | os.PathLike):
        raise SparkdlError(
            f"fit takes a pyarrow Table or a parquet path, not a {type(data).__name__}. Convert a "
            "dict or a pandas DataFrame with pyarrow.table(data). Files that are too large for "
            "memory go in sparkdl.Shards. For a Spark DataFrame, use sparkdl.ml.TaskEstimator."
        )
    path = Storage().find(os.fspath(data), "parquet file")
    try:
        dataset = pq.ParquetDataset(path)
        _require_columns(dataset.schema, needed or ())
        return dataset.read(columns=needed and list(dict.fromkeys(needed)))
    except (pa.ArrowException, OSError) as error:
        raise SparkdlError(f"cannot read {display(path)} as parquet: {first_line(error)}") from None


def _require_columns(schema: pa.Schema, names: Sequence[str]) -> None:
    for name in names:
        if name not in schema.names:
            hint = suggest_or_list(name, schema.names)
            raise SparkdlError(f'the table has no column "{name}".{hint}')
        if schema.names.count(name) > 1:
            raise SparkdlError(f'the table has several columns called "{name}". Rename them.')


def _in_pieces(rows: Shard, indices: Array) -> Iterator[pa.RecordBatch]:
    piece_rows = max(1, CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(indices), piece_rows):
        yield rows.take(indices[start : start + piece_rows])
