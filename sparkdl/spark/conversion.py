"""Converts records from any source to an LMDB, parquet, SequenceFiles or WebDataset."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark import Accumulator
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Decoding
from sparkdl.data.labels import Classes, serialize_classes
from sparkdl.data.order import partitions
from sparkdl.data.records import Dataset, Records
from sparkdl.data.sources.origin import Origin
from sparkdl.data.sources.tar_writer import TarShard, serialize_index
from sparkdl.data.streams.tar_counts import INDEX_NAME
from sparkdl.errors import BadRecord, SparkdlError, format_count, format_shape, located
from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetFiles, PlacedLayer
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.models.caffe.formats.sequence_keys import Key, serialize_key
from sparkdl.models.caffe.inputs.conversion import Conversion, Row, kind_of_file
from sparkdl.models.caffe.inputs.describing import label_top
from sparkdl.models.caffe.inputs.opening import CLASSES_FILE, Replacement
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.report.progress import RecordCounter
from sparkdl.report.skips import SkipLog
from sparkdl.spark.failures import explained
from sparkdl.spark.frames import Frames
from sparkdl.spark.outputs import write_frame
from sparkdl.spark.records import numbered
from sparkdl.spark.scans import Chunk, TaskSummary, scan, summary_accumulator
from sparkdl.spark.sequence_files import RECORD_SCHEMA
from sparkdl.spark.sharding import in_partitions
from sparkdl.spark.sources import record_batch
from sparkdl.spark.staging import BroadcastPayload, shares_folder, ship
from sparkdl.spark.storage import HadoopStorage, spark_uri
from sparkdl.spark.tar_output import write_tar_files
from sparkdl.storage.paths import local_path

#: The driver takes the records of an LMDB or of tar files a partition at a time.
_PARTITION_BYTES = 32 << 20
_MIN_RECORDS_PER_CORE = 100
#: What a record takes beside its image, and what it is assumed to take if none can be measured.
_RECORD_OVERHEAD_BYTES = 100
_ASSUMED_RECORD_BYTES = 1 << 16
#: LMDB's own limit.
_MAX_KEY_BYTES = 511
#: The formats that the driver writes, and what messages call them. Their labels are whole numbers.
DRIVER_FORMATS = {"lmdb": "an LMDB", "webdataset": "a .cls file"}


@dataclass(frozen=True)
class ConvertRequest:
    origin: Origin
    #: "lmdb", "parquet", "sequence" or "webdataset". None asks only for the mean.
    format: str | None
    encoding: str = "keep"
    size: tuple[int, int] | None = None
    grey: bool = False
    #: The seed of the shuffle, if there is one.
    seed: int | None = None
    wants_mean: bool = False
    skips_bad_records: bool = False
    classes: Classes = ()
    label_column: str | None = None
    #: The most bytes of one tar file.
    shard_bytes: int = 0


class Converter:
    """The constructor checks the input, and `write` runs the job."""

    def __init__(self, session: SparkSession, request: ConvertRequest) -> None:
        self._session = session
        self._request = request
        self._storage = HadoopStorage(session)
        self._frames = Frames(session, counted=True, stores=False)
        self.dataset = self._open_input()
        self.classes = request.classes or self.dataset.classes
        sample = self.dataset.sample()
        self.has_labels = len(sample.columns) > 1
        self._conversion = self._plan_conversion(sample)
        self._shape, self._record_bytes = self._measure(sample)
        self.skips = SkipLog()
        #: The records that have been converted, and the sum of their images.
        self.count = 0
        self._total: Array | None = None
        self.tar_shards: list[TarShard] = []

    @property
    def mean(self) -> Array:
        """The mean image as 1 x channels x height x width, once `write` has run."""
        assert self._total is not None
        return (self._total / self.count).astype(np.float32)[None]

    def write(self, path: str | None) -> None:
        """Writes the records to the free path `path`. With None, it only computes the mean."""
        with closing(RecordCounter("Converting", len(self.dataset))) as counter:
            rows = self._rows(counter)
            with explained("convert the records"):
                if path is None:
                    rows.collect()
                elif self._request.format == "lmdb":
                    self._write_lmdb(rows, path)
                elif self._request.format == "webdataset":
                    self._write_tar_files(rows, path)
                elif self._request.format == "parquet":
                    write_frame(rows if self.has_labels else rows.drop("label"), "parquet", path)
                else:
                    self._write_sequence_files(rows, path)
        self.skips.summarize()
        if not self.count:
            raise SparkdlError(
                f"all {format_count(len(self.dataset), 'record')} are bad, so nothing was written."
            )
        if path and self.classes:
            self._storage.publish(f"{path}/{CLASSES_FILE}", serialize_classes(self.classes))
        if path and not self.has_labels:
            is_optional = self._request.format in ("parquet", "webdataset")
            log.warning(
                "the images have no labels, so %s. If a column holds them, give -labelColumn.",
                "the output has none" if is_optional else "each was given the label 0",
            )

    def write_index(self, path: str) -> None:
        """Tar files get an index, which says that they are all there. So call this last."""
        if self.tar_shards:
            self._storage.publish(f"{path}/{INDEX_NAME}", serialize_index(self.tar_shards))

    def _open_input(self) -> Dataset:
        request = self._request
        options = ReadOptions(
            self._storage, skips_bad_records=request.skips_bad_records, classes=request.classes
        )
        layer = PlacedLayer(pb.LayerParameter(type="Data"), 0, "the input", NetFiles())
        opener = self._frames.opener(Replacement(request.origin, request.label_column))
        return opener(layer, options)

    def _plan_conversion(self, sample: Records) -> Conversion:
        request = self._request
        are_photos = self.dataset.photos
        label = label_top("label", self.dataset, request.classes)
        # As in Caffe's convert_imageset, files become colour. Raw pixels keep their channels.
        channels = None
        if request.grey:
            channels = 1
        elif are_photos:
            channels = 3
        return Conversion(
            decoding=Decoding(channels, are_photos, request.grey, request.size),
            encoding=request.encoding,
            label=label if self.has_labels else None,
            whole_labels_in=DRIVER_FORMATS.get(request.format or ""),
            keeps_any_file=are_photos and request.format not in DRIVER_FORMATS and not request.grey,
            file_kind=self._file_kind(sample) if request.format == "webdataset" else None,
        )

    def _file_kind(self, sample: Records) -> str:
        """Readers of tar files find an image by its ending, so all images must have the same."""
        request = self._request
        if request.encoding != "keep":
            return request.encoding
        kinds = []
        for index in range(sample.count):
            with suppress(BadRecord):
                kinds.append(kind_of_file(sample.value(0, index)))
        is_mostly_jpeg = 2 * kinds.count("jpg") > len(kinds)
        return "jpg" if is_mostly_jpeg and not request.size else "png"

    def _measure(self, sample: Records) -> tuple[Shape | None, int]:
        """Returns the shape of the first good image, and the bytes of the largest record."""
        shapes = []
        sizes = []
        for index in range(sample.count):
            with suppress(BadRecord):
                row, pixels = self._conversion.convert(sample, index)
                shapes.append(pixels.shape)
                sizes.append(len(row.data) + _RECORD_OVERHEAD_BYTES)
        if not shapes:
            return None, _ASSUMED_RECORD_BYTES
        return shapes[0], max(sizes)

    def _rows(self, counter: RecordCounter) -> DataFrame:
        """Returns the converted records, lazily, in the order in which they are to be written."""
        request = self._request
        context = self._session.sparkContext
        counted_partitions: set[int] = set()

        def add_summary(summary: TaskSummary) -> None:
            # Spark may run a task twice.
            if summary.partition in counted_partitions:
                return
            counted_partitions.add(summary.partition)
            self.count += summary.count
            self.skips.add(summary.skipped)
            counter.add(summary.count + len(summary.skipped))
            if summary.total is not None:
                self._total = summary.total if self._total is None else self._total + summary.total

        count = self._partition_count()
        source = self._source(count)
        task = _ConversionTask(
            dataset=ship(context, self.dataset),
            conversion=self._conversion,
            request=request,
            shape=self._shape if request.wants_mean else None,
            summaries=summary_accumulator(context, add_summary),
        )
        rows = scan(self._session, source, task, RECORD_SCHEMA)
        if request.seed is None:
            return rows
        shuffle_key = F.xxhash64("id", "data", F.lit(request.seed))
        return rows.repartition(count, shuffle_key).sortWithinPartitions(F.xxhash64(shuffle_key))

    def _partition_count(self) -> int:
        """Returns enough partitions to keep each one small, and to give every core some work."""
        total = len(self.dataset)
        for_memory = math.ceil(total * self._record_bytes / _PARTITION_BYTES)
        cores = self._session.sparkContext.defaultParallelism
        for_speed = min(cores, math.ceil(total / _MIN_RECORDS_PER_CORE))
        return max(for_memory, for_speed)

    def _source(self, count: int) -> DataFrame | list[range]:
        """Returns what the tasks scan: a DataFrame's rows, or else `count` ranges of indices."""
        total = len(self.dataset)
        frame = self._frames.of(self.dataset)
        if not frame:
            return partitions(total, min(count, total))
        if self._request.format not in DRIVER_FORMATS or self._request.seed is not None:
            return frame.records
        # The driver fetches whole partitions, so they must be small and in order.
        partition = F.least(F.expr(f"`row` * {count} div {total}"), F.lit(count - 1))
        placed = in_partitions(numbered(frame), count, partition)
        return placed.sortWithinPartitions("order").drop("order", "row")

    def _write_sequence_files(self, rows: DataFrame, path: str) -> None:
        if local_path(path) and not shares_folder(self._session.sparkContext, path):
            raise SparkdlError(
                "the executors write SequenceFiles, and cannot see the output's folder. "
                "Give -output a Hadoop URI, or a path that all hosts share."
            )
        rows.rdd.map(_sequence_pair).saveAsSequenceFile(spark_uri(path))

    def _write_tar_files(self, rows: DataFrame, path: str) -> None:
        kind = self._conversion.file_kind
        assert kind is not None
        if self._request.encoding == "keep":
            log.info("Each image is stored as %s. One of another kind is encoded again.", kind)
        self.tar_shards = write_tar_files(
            rows,
            self._storage,
            path,
            ending=kind,
            has_labels=self.has_labels,
            max_bytes=self._request.shard_bytes,
        )

    def _write_lmdb(self, rows: DataFrame, path: str) -> None:
        pairs = rows.rdd.map(_lmdb_pair).toLocalIterator(prefetchPartitions=True)
        records = self._with_lmdb_keys(pairs)
        if local := local_path(path):
            write_database(local, records)
            return
        with tempfile.TemporaryDirectory() as folder:
            write_database(f"{folder}/db", records)
            self._storage.upload(f"{folder}/db", path)

    def _with_lmdb_keys(self, pairs: Iterable[tuple[str, bytes]]) -> Iterator[tuple[bytes, bytes]]:
        """Numbers the ids, since an LMDB is sorted by key. A copy of an LMDB keeps its keys."""
        keeps_keys = self._request.origin.kind == "lmdb" and self._request.seed is None
        digits = max(8, len(str(len(self.dataset))))
        for number, (name, value) in enumerate(pairs):
            key = name if keeps_keys else f"{number:0{digits}d}_{name}"
            yield key.encode()[:_MAX_KEY_BYTES], value


@dataclass(frozen=True)
class _ConversionTask:
    dataset: BroadcastPayload
    conversion: Conversion
    request: ConvertRequest
    #: The shape of the mean, if one is wanted.
    shape: Shape | None
    summaries: "Accumulator[Any]"

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Any]:
        source: Dataset = self.dataset.open()
        skipped: dict[str, str] = {}
        count = 0
        total = None
        for chunk in chunks:
            for records in chunk.read(source):
                rows = []
                for index in range(records.count):
                    place = f'{source.name}, record "{records.id_of(index)}"'
                    try:
                        row, pixels = self.conversion.convert(records, index)
                    except BadRecord as error:
                        if not self.request.skips_bad_records:
                            raise error.stopping(place) from None
                        skipped[place] = str(error)
                        continue
                    if self.request.wants_mean:
                        with located(place):
                            total = self._added(total, pixels)
                    rows.append(row)
                count += len(rows)
                if self.request.format:
                    yield record_batch(rows)
        self.summaries.add([TaskSummary(skipped, count, total)])

    def _added(self, total: Array | None, pixels: Array) -> Array:
        if total is None:
            total = np.zeros(self.shape or pixels.shape)
        if pixels.shape != total.shape:
            raise SparkdlError(
                f"it is {format_shape(pixels.shape)}, but a mean needs all images to be "
                f"{format_shape(total.shape)}. Add -resize."
            )
        total += pixels
        return total


def _lmdb_pair(row: Any) -> tuple[str, bytes]:
    record = Row(*row)._replace(data=bytes(row.data))
    return row.id, record.datum()


def _sequence_pair(row: Any) -> tuple[bytearray, bytearray]:
    *fields, data = row
    key = serialize_key(Key(*fields))
    return bytearray(key), bytearray(data)
