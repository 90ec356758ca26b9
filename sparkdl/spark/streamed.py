"""Shards in a Spark session: what a stage may ask of rows that its trainers will stream."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.order import partitions
from sparkdl.data.streams.index import Extremes, RowIndex
from sparkdl.data.streams.projection import Computed, Projection, Taken
from sparkdl.data.streams.source import Shards
from sparkdl.data.streams.streamed_rows import OpenedShards, StreamedRows
from sparkdl.errors import SparkdlError, format_names
from sparkdl.gang.packages import NO_PACKAGES
from sparkdl.logs import log
from sparkdl.spark.arrow_schemas import spark_schema
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.connect import require_connect_fit
from sparkdl.spark.evaluated import TRAIN, VALIDATION, EvaluatedFrame
from sparkdl.spark.executors import DEFAULT_TIMEOUT_S
from sparkdl.spark.fields import require_column
from sparkdl.spark.file_access import file_access_of
from sparkdl.spark.selection import select_columns

#: A task of a query reads groups that have about this many bytes in all the fit's columns.
_TASK_BYTES = 256 << 20
_MOST_TASKS = 2000


class SparkShards:
    """Shards that are opened with the Hadoop settings of the active session."""

    def __init__(self, shards: Shards) -> None:
        session = _active_session()
        require_connect_fit(session)
        self._opened = OpenedShards(shards, partial(file_access_of, session))
        stored = self._opened.files.schema
        schema = spark_schema(stored)
        if lacking := [f'"{name}"' for name in stored.names if name not in schema.names]:
            log.info("Spark has no type for %s, which a stage cannot use.", format_names(lacking))
        columns = [F.lit(None).cast(each.dataType).alias(each.name) for each in schema]
        #: It has the files' columns and no rows, so that a stage can check them as a DataFrame's.
        self.frame = session.range(0).select(*columns)

    def rows(
        self, columns: Mapping[str, Column | str], computed: Mapping[str, Computed]
    ) -> "StreamedFrame":
        """`columns` are those of `select_columns`. `computed` does the work of each Column."""
        if not columns:
            raise SparkdlError("there are no columns to train on. Name them in inputCols.")
        sources = []
        for key, given in columns.items():
            if isinstance(given, str):
                sources.append(taken(self.frame, given))
            elif key in computed:
                sources.append(computed[key])
            else:
                raise SparkdlError(
                    f'this stage has Spark compute "{key}", so it needs a DataFrame and not Shards.'
                )
        selection = select_columns(self.frame, columns)
        rows = self._opened.rows(Projection(selection.restore.schema, sources))
        return StreamedFrame(rows, self.frame.select(*selection.expressions).toDF(*columns))


def taken(frame: DataFrame, name: str) -> Computed:
    """What streams the column or the field that the user calls `name`."""
    return Taken(require_column(frame.schema, name).path)


class StreamedFrame:
    """It has the members of EvaluatedFrame that stages use. Each query reads the files."""

    def __init__(self, streamed: StreamedRows, empty: DataFrame) -> None:
        """`empty` has the columns of a batch, with their types in Spark."""
        self.streamed = streamed
        self.schema: pa.Schema = streamed.projection.schema
        self.train_count = len(streamed.training)
        self.validation_count = len(streamed.validation or ())
        self._empty = empty
        self._indexes = {TRAIN: streamed.training}
        if streamed.validation:
            self._indexes[VALIDATION] = streamed.validation
        self._labels: dict[tuple[str, ...], DataFrame] = {}

    @property
    def session(self) -> SparkSession:
        return self._empty.sparkSession

    @property
    def frame(self) -> DataFrame:
        return self.column_frame(self.schema.names)

    @property
    def validation_frame(self) -> DataFrame:
        return self._scan(VALIDATION, self.schema.names) if self.validation_count else self._empty

    def label_frame(self, names: Sequence[str], side: str | None = None) -> DataFrame:
        """Only these columns are read, and only once, however many queries follow."""
        if side is None:
            return reduce(_union, (self.label_frame(names, each) for each in self._indexes))
        key = (side, *names)
        if key not in self._labels:
            self._labels[key] = self._scan(side, names).persist()
        return self._labels[key]

    def column_frame(self, names: Sequence[str]) -> DataFrame:
        """Only these columns are read, by each query anew."""
        return reduce(_union, (self._scan(side, names) for side in self._indexes))

    def extremes(self, names: Sequence[str], limit: int) -> dict[str, Extremes]:
        """For those of these columns of whole numbers that are taken from the files as they are."""
        columns = zip(names, self.streamed.projection.only(names).columns, strict=True)
        paths = {name: column.path for name, column in columns if isinstance(column, Taken)}
        by_side = [index.extremes(list(paths.values()), limit) for index in self._indexes.values()]
        return {name: Extremes.joined(parts) for name, *parts in zip(paths, *by_side, strict=True)}

    def sample(self, count: int) -> pa.RecordBatch:
        return self.streamed.sample(count)

    def close(self) -> None:
        """Frees the labels that Spark has kept."""
        while self._labels:
            self._labels.popitem()[1].unpersist()

    def _scan(self, side: str, names: Sequence[str]) -> DataFrame:
        projection = self.streamed.projection.only(names)
        index = self._indexes[side].only(projection.sources)
        slots = Cluster.of(self.session).task_slots() or 1
        wanted = min(-(-int(index.groups.nbytes.sum()) // _TASK_BYTES), _MOST_TASKS)
        # Files that are quick to read are not worth a Python worker each.
        tasks = min(len(index.groups), max(wanted, min(slots, len(index.files) // 16)))
        read = partial(_read_groups, index, projection, partitions(len(index.groups), tasks))
        Cluster.of(self.session).prepare_executors(NO_PACKAGES, DEFAULT_TIMEOUT_S)
        schema = T.StructType(
            [T.StructField(name, self._empty.schema[name].dataType) for name in names]
        )
        return self.session.range(tasks, numPartitions=tasks).mapInArrow(read, schema)


#: The rows of one fit, whichever it was given.
FitRows = EvaluatedFrame | StreamedFrame


def _active_session() -> SparkSession:
    try:
        return SparkSession.active()
    except RuntimeError:
        raise SparkdlError(
            "a stage's fit needs a SparkSession, and none is active. Start one, or use "
            "sparkdl.Trainer, which needs no Spark."
        ) from None


def _union(first: DataFrame, second: DataFrame) -> DataFrame:
    return first.union(second)


def _read_groups(
    index: RowIndex,
    projection: Projection,
    groups_of_task: Sequence[range],
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """The batches have the numbers of the tasks."""
    for batch in batches:
        for task in batch.column(0).to_pylist():
            yield from map(projection, index.read_groups(groups_of_task[task]))
