"""Opens DataFrames and SequenceFiles as the sources of data layers."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkdl.data.labels import Classes, are_names, as_number, sorted_classes
from sparkdl.data.order import Blocks
from sparkdl.data.records import Dataset
from sparkdl.data.sources.columns import FrameDataset, Store, count_of, text_at, to_store
from sparkdl.data.sources.origin import Origin
from sparkdl.data.splits import find_split
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.inputs.opening import (
    Opener,
    Replacement,
    open_dataset,
    with_saved_classes,
)
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.spark.columns import ColumnNames, describe_columns, select_records
from sparkdl.spark.executors import missing_files
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import column
from sparkdl.spark.records import Frame, LazyFrame, ShardPlan, StoredFrame, shard_set
from sparkdl.spark.sequence_files import SequenceFiles
from sparkdl.spark.session import is_local
from sparkdl.spark.sharding import distribute
from sparkdl.spark.storage import HadoopStorage, escape_pattern, is_pattern, spark_uri
from sparkdl.spark.stored import repeated_if_rows_are_lost
from sparkdl.spark.streamed_sources import check_streamable, streamed
from sparkdl.storage.paths import display, local_path

_SAMPLE_ROWS = 16
_MAX_CLASSES = 1_000_000
_tokens = itertools.count()


@dataclass(frozen=True)
class UserFrame:
    """A DataFrame that a user has handed over."""

    frame: DataFrame
    names: ColumnNames


class Frames:
    """Opens one job's sources, and keeps the DataFrame that each FrameDataset stands for."""

    def __init__(self, session: SparkSession, counted: bool, stores: bool = True) -> None:
        """`counted` says that the job needs to know how many records there are.

        Such a job evaluates each DataFrame once and stores its rows, until `close`. One that does
        not train can turn that off with `stores`.
        """
        self.session = session
        self._counted = counted
        self._stores = counted and stores
        self._frames: dict[str, Frame] = {}

    def of(self, dataset: Dataset | None) -> Frame | None:
        return self._frames[dataset.token] if isinstance(dataset, FrameDataset) else None

    def partitions(
        self, plans: Sequence[ShardPlan], tasks: int, devices: int, virtual_world_size: int
    ) -> DataFrame:
        """For `write_shards`, which gives each virtual rank a shard for each plan's token."""
        paired = sum(plan.trains for plan in plans) > 1
        sets = [shard_set(plan, virtual_world_size, paired) for plan in plans]
        return distribute(sets, tasks, devices)

    def release(self) -> None:
        """Free the stored rows until they are needed again."""
        for frame in self._stored_frames():
            frame.release()

    def close(self) -> None:
        """Free the stored rows."""
        for frame in self._stored_frames():
            frame.close()

    def _stored_frames(self) -> list[StoredFrame]:
        return [each for each in self._frames.values() if isinstance(each, StoredFrame)]

    def opener(
        self,
        replacement: Replacement,
        user_frame: UserFrame | None = None,
        persisted: dict[object, DataFrame] | None = None,
    ) -> Opener:
        """`persisted` is where frames are kept on disk for later jobs, if they are."""
        return partial(self._open, replacement, user_frame, persisted)

    def _open(
        self,
        replacement: Replacement,
        user_frame: UserFrame | None,
        persisted: dict[object, DataFrame] | None,
        layer: PlacedLayer,
        options: ReadOptions,
    ) -> Dataset:
        if user_frame and replacement.origin:
            raise SparkdlError(
                "the records come from a DataFrame, so remove imageRoot and labelFile."
            )
        # Any other job has Spark read the files in place.
        wants_stream = options.streams and self._stores
        if user_frame:
            if wants_stream:
                check_streamable(None, options.training)
            frame = user_frame.frame
            if persisted is not None:
                frame = _persist(persisted, "user", frame)
            names = replace(user_frame.names, encoded=layer.proto.memory_data_param.image_encoded)
            names = _with_label_column(names, replacement.label_column)
            return self._describe("the DataFrame", frame, layer.proto, names, options)
        origin = replacement.origin_of(layer, options.storage, options.named_in)
        streams = wants_stream and check_streamable(origin, options.training)
        if origin.kind not in ("frame", "sequence"):
            return open_dataset(origin, layer.proto, options)
        path = self._find(origin, options)
        if local_path(path) and not is_local(self.session.sparkContext):
            self._check_shared(path, options)
        if not streams:  # A stream's listing has a warning of its own.
            _warn_about_splits(path, options)
        uri = spark_uri(path)
        # Spark would take a folder called "set[1]" for a pattern, and read "set1".
        if is_pattern(path) and options.storage.exists(path):
            uri = escape_pattern(uri)
        with explained(f"read {display(path)}"):
            frame, start = self._read(origin, uri, options)
        if persisted is not None and not streams:
            frame = _persist(persisted, (origin, path, options.skips_bad_records), frame)
        names = ColumnNames(encoded=origin.encoded, base64=origin.reader == "json")
        names = _with_label_column(names, origin.label_column)
        dataset = self._describe(display(path), frame, layer.proto, names, options, start, streams)
        if streams:
            dataset = streamed(dataset, frame, path, layer.proto, names, options.cache_bytes)
        if names.renamed.get("label", "label") != "label":
            # The names that `convert` saves are those of the column "label".
            return dataset
        return with_saved_classes(dataset, path, options)

    def _find(self, origin: Origin, options: ReadOptions) -> str:
        """A plain path that is not on the driver is on Spark's default file system."""
        storage = HadoopStorage(self.session)
        default = storage.spark_path(origin.path) if origin.path else ""
        if default and (storage.exists(default) or storage.matches(default)):
            return default
        return storage.find(origin.path, "source", options.named_in)

    def _check_shared(self, path: str, options: ReadOptions) -> None:
        storage = options.storage
        files = [f"{path}/{name}" for name in storage.names(path) if name[0] not in "._"] or [path]
        if missing_files(self.session.sparkContext, list(filter(os.path.isfile, files))[:1]):
            raise SparkdlError(
                f"Spark's executors read {display(path)}, and cannot see it. Put it on HDFS or "
                "another file system that all hosts share, or use an LMDB, which is sent to them."
            )

    def _read(
        self, origin: Origin, uri: str, options: ReadOptions
    ) -> tuple[DataFrame, DataFrame | None]:
        """All the records, and the first few apart if the whole frame is not fit to sample."""
        if origin.kind == "frame":
            frame = self.session.read.format(origin.reader).load(uri)
            return (frame.selectExpr(*origin.select) if origin.select else frame), None
        files = SequenceFiles(self.session, uri, options.skips_bad_records)
        return files.records(), files.first(_SAMPLE_ROWS)

    def _describe(
        self,
        name: str,
        source: DataFrame,
        layer: pb.LayerParameter,
        names: ColumnNames,
        options: ReadOptions,
        start: DataFrame | None = None,
        streams: bool = False,
    ) -> FrameDataset:
        """Rows that a job `streams` are neither stored nor counted."""
        counted = self._counted and not streams
        stores = self._stores and not streams
        records = select_records(source, layer, names)
        if source.isStreaming and counted:
            raise SparkdlError("a streaming DataFrame has no end, so it can only give features.")
        frame: Frame = StoredFrame(records, name) if stores else LazyFrame(records)
        token = f"frame{next(_tokens)}"
        self._frames[token] = frame
        sampled = frame if start is None else LazyFrame(select_records(start, layer, names))
        store = _sample(sampled, name)
        count = sum(frame.counts.values()) if counted else 0
        if counted and not count:
            raise SparkdlError(f"{name} has no rows.")
        named = layer.type not in ("CoSData", "HDF5Data") and _has_names(store, options.classes)
        return FrameDataset(
            name=name,
            blocks=Blocks.sized_for(count, 1),
            classes=options.classes or _classes(frame, name) if named else (),
            labels_are_names=named,
            photos=True,
            column_summary=describe_columns(source.schema, layer, names),
            store=store,
            token=token,
        )


def _with_label_column(names: ColumnNames, label_column: str | None) -> ColumnNames:
    """A column that fromDataFrame was given comes before the Config's."""
    if not label_column:
        return names
    return replace(names, renamed={"label": label_column, **names.renamed})


def _warn_about_splits(path: str, options: ReadOptions) -> None:
    """Files such as train-00000-of-00004.parquet and test-00000-of-00001.parquet, side by side."""
    if options.storage.is_folder(path):
        names = {name.partition("-")[0] for name in options.storage.names(path)}
        if split := find_split(names):
            warn_once(
                f"{display(path)} has both {split.training} and {split.test}, and they are read "
                f'as one source. To read one, name it, as in "{display(path)}/{split.training}*".'
            )


def store_of(batch: Any) -> Store:
    """From an Arrow batch in the columns of `select_records`."""
    return to_store({name: batch.column(name) for name in batch.schema.names if name[0] != "k"})


@repeated_if_rows_are_lost
def _sample(frame: Frame, name: str) -> Store:
    records = frame.records
    with explained(f"read {name}"):
        own = records.select(*(column(each) for each in records.columns if each[0] != "k"))
        # take() stops at the first partition with enough rows. limit().toArrow() runs them all.
        rows = [] if own.isStreaming else own.take(_SAMPLE_ROWS)
    values = [row.asDict(recursive=True) for row in rows]
    return store_of(pa.RecordBatch.from_pylist(values, to_arrow_schema(own.schema)))


def _persist(persisted: dict[object, DataFrame], key: object, frame: DataFrame) -> DataFrame:
    if key not in persisted:
        persisted[key] = frame.persist(StorageLevel.DISK_ONLY)
    return persisted[key]


def _has_names(store: Store, classes: Classes) -> bool:
    if "1.text" not in store:
        return False
    labels = [label for row in range(count_of(store)) if (label := text_at(store, "1", row))]
    if classes:
        return are_names(labels, classes)
    return 2 * sum(as_number(label) is None for label in labels) > len(labels)


@repeated_if_rows_are_lost
def _classes(frame: Frame, name: str) -> Classes:
    records = frame.records
    with explained(f"read {name}"):
        rows = records.select(column("1")).dropna().distinct().limit(_MAX_CLASSES + 1).collect()
    if len(rows) > _MAX_CLASSES:
        raise SparkdlError(
            f"{name} has over {_MAX_CLASSES:,} different labels. Is that the label column?"
        )
    return sorted_classes(label for (label,) in rows if label.strip())
