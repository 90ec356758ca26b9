"""Converts records from any source to an LMDB, to parquet or to SequenceFiles."""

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
from sparkdl.data.records import Dataset
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import BadRecord, SparkdlError, format_count, format_shape, located
from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetFiles, PlacedLayer
from sparkdl.models.caffe.formats.lmdb_file import write_database
from sparkdl.models.caffe.formats.sequence_keys import Key, serialize_key
from sparkdl.models.caffe.inputs.conversion import Conversion, Row
from sparkdl.models.caffe.inputs.describing import ReadOptions, label_top
from sparkdl.models.caffe.inputs.opening import CLASSES_FILE, Replacement
from sparkdl.report.progress import RecordCounter
from sparkdl.report.skips import SkipLog
from sparkdl.spark.failures import explained
from sparkdl.spark.frames import RECORD_SCHEMA, Frames
from sparkdl.spark.outputs import write_frame
from sparkdl.spark.records import numbered
from sparkdl.spark.scans import Piece, Tally, scan, tallies
from sparkdl.spark.sharding import in_partitions
from sparkdl.spark.sources import record_batch
from sparkdl.spark.staging import BroadcastPayload, shares_folder, ship
from sparkdl.spark.storage import HadoopStorage, spark_uri
from sparkdl.storage.files import local_path

#: The driver takes an LMDB's records a partition at a time.
_PARTITION_BYTES = 32 << 20
_MAX_KEY_BYTES = 511


@dataclass(frozen=True)
class ConvertRequest:
    origin: Origin
    #: "lmdb", "parquet" or "sequence". None asks only for the mean.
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


class Converter:
    """Making one checks the input. `write` then runs the job."""

    def __init__(self, session: SparkSession, request: ConvertRequest) -> None:
        self._session, self._request, self._storage = session, request, HadoopStorage(session)
        self._frames = Frames(session, counted=True, stores=False)
        reading = ReadOptions(
            self._storage, skips_bad_records=request.skips_bad_records, classes=request.classes
        )
        layer = PlacedLayer(pb.LayerParameter(type="Data"), 0, "the input", NetFiles())
        opener = self._frames.opener(Replacement(request.origin, request.label_column))
        self.dataset = dataset = opener(layer, reading)
        self.classes, sample = request.classes or dataset.classes, dataset.sample()
        self.has_labels = len(sample.columns) > 1
        label = label_top("label", dataset, request.classes)
        # As in Caffe's convert_imageset, files become colour. Raw pixels keep their channels.
        channels = 1 if request.grey else 3 if dataset.photos else None
        self._conversion = Conversion(
            decoding=Decoding(channels, dataset.photos, request.grey, request.size),
            encoding=request.encoding,
            label=label if self.has_labels else None,
            for_lmdb=request.format == "lmdb",
            keeps_any_file=dataset.photos and request.format != "lmdb" and not request.grey,
        )
        self._shape: Shape | None = None
        self._record_bytes = 1 << 16
        for index in reversed(range(sample.count)):
            with suppress(BadRecord):
                row, pixels = self._conversion.convert(sample, index)
                self._record_bytes = max(
                    len(row.data) + 100, self._record_bytes if self._shape else 0
                )
                self._shape = pixels.shape
        self.skips, self.count = SkipLog(), 0
        self._total: Array | None = None

    @property
    def mean(self) -> Array:
        assert self._total is not None
        return (self._total / self.count).astype(np.float32)[None]

    def write(self, path: str | None) -> None:
        with closing(RecordCounter("Converting", len(self.dataset))) as counter:
            rows = self._rows(counter)
            with explained("convert the records"):
                if path is None:
                    rows.collect()
                elif self._request.format == "lmdb":
                    self._write_lmdb(rows, path)
                elif self._request.format == "parquet":
                    write_frame(rows if self.has_labels else rows.drop("label"), "parquet", path)
                elif local_path(path) and not shares_folder(self._session.sparkContext, path):
                    raise SparkdlError(
                        "the executors write SequenceFiles, and cannot see the output's folder. "
                        "Give -output a Hadoop URI, or a path that all hosts share."
                    )
                else:
                    rows.rdd.map(_sequence_pair).saveAsSequenceFile(spark_uri(path))
        self.skips.summarize()
        if not self.count:
            raise SparkdlError(
                f"all {format_count(len(self.dataset), 'record')} are bad, so nothing was written."
            )
        if path and self.classes:
            self._storage.publish(f"{path}/{CLASSES_FILE}", serialize_classes(self.classes))
        if path and not self.has_labels:
            is_optional = self._request.format == "parquet"
            log.warning(
                "the images have no labels, so %s. If a column holds them, give -labelColumn.",
                "the output has none" if is_optional else "each was given the label 0",
            )

    def _rows(self, counter: RecordCounter) -> DataFrame:
        request, context, heard = self._request, self._session.sparkContext, set[int]()

        def listen(tally: Tally) -> None:
            if tally.partition not in heard:
                heard.add(tally.partition)
                self.count += tally.count
                self.skips.add(tally.skipped)
                counter.add(tally.count + len(tally.skipped))
                if tally.total is not None:
                    self._total = tally.total if self._total is None else self._total + tally.total

        total = len(self.dataset)
        count = max(
            -(-total * self._record_bytes // _PARTITION_BYTES),
            min(context.defaultParallelism, -(-total // 100)),
        )
        source: DataFrame | list[range] = partitions(total, min(count, total))
        if frame := self._frames.of(self.dataset):
            source = frame.records
            if request.format == "lmdb" and request.seed is None:
                part = F.least(F.expr(f"`row` * {count} div {total}"), F.lit(count - 1))
                source = (
                    in_partitions(numbered(frame), count, part)
                    .sortWithinPartitions("order")
                    .drop("order", "row")
                )
        shape = self._shape if request.wants_mean else None
        task = _ConversionTask(
            ship(context, self.dataset),
            self._conversion,
            request,
            shape,
            tallies(context, listen),
        )
        rows = scan(self._session, source, task, RECORD_SCHEMA)
        if request.seed is None:
            return rows
        draw = F.xxhash64("id", "data", F.lit(request.seed))
        return rows.repartition(count, draw).sortWithinPartitions(F.xxhash64(draw))

    def _write_lmdb(self, rows: DataFrame, path: str) -> None:
        keeps_keys = self._request.origin.kind == "lmdb" and self._request.seed is None
        digits = max(8, len(str(len(self.dataset))))
        records = (
            (
                (name if keeps_keys else f"{number:0{digits}d}_{name}").encode()[:_MAX_KEY_BYTES],
                value,
            )
            for number, (name, value) in enumerate(rows.rdd.map(_lmdb_pair).toLocalIterator(True))
        )
        if local := local_path(path):
            write_database(local, records)
            return
        with tempfile.TemporaryDirectory() as folder:
            write_database(f"{folder}/db", records)
            self._storage.upload(f"{folder}/db", path)


@dataclass(frozen=True)
class _ConversionTask:
    dataset: BroadcastPayload
    conversion: Conversion
    request: ConvertRequest
    #: That of the mean, if one is wanted.
    shape: Shape | None
    mail: "Accumulator[Any]"

    def __call__(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        skipped, count, total = dict[str, str](), 0, None
        whole: Dataset = self.dataset.open()
        for piece in pieces:
            read = (whole if piece.dataset is None else piece.dataset).open()
            for start in range(0, len(piece.records), 64):
                records, rows = read(piece.records[start : start + 64]), []
                for index in range(records.count):
                    place = f'{whole.name}, record "{records.id_of(index)}"'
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
        self.mail.add([Tally(skipped, count, total)])

    def _added(self, total: Array | None, pixels: Array) -> Array:
        total = np.zeros(self.shape or pixels.shape) if total is None else total
        if pixels.shape != total.shape:
            raise SparkdlError(
                f"it is {format_shape(pixels.shape)}, but a mean needs all images to be "
                f"{format_shape(total.shape)}. Add -resize."
            )
        total += pixels
        return total


def _lmdb_pair(row: Any) -> tuple[str, bytes]:
    return row.id, Row(*row)._replace(data=bytes(row.data)).datum()


def _sequence_pair(row: Any) -> tuple[bytearray, bytearray]:
    return bytearray(serialize_key(Key(*row[:-1]))), bytearray(row.data)
