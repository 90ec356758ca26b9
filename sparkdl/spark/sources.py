"""DataSource: the records that a net's data layer names, or a DataFrame in their place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame

from sparkdl.config import Config
from sparkdl.config.settings import names
from sparkdl.data.order import partitions
from sparkdl.errors import BadRecord, SparkdlError, located
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.inputs.conversion import Row, stored_row
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.spark.columns import ColumnNames
from sparkdl.spark.frames import RECORD_SCHEMA, Frames, UserFrame
from sparkdl.spark.scans import Piece, scan
from sparkdl.spark.session import session_of
from sparkdl.spark.staging import BroadcastPayload, ship


class DataSource:
    def __init__(self, sc: object) -> None:
        self._session = session_of(sc)

    def getSource(self, conf: Config, isTraining: bool) -> "Source":
        """The source of the training data layer, or of the test one."""
        return self._checked(conf, isTraining, None)

    def fromDataFrame(
        self,
        conf: Config,
        df: DataFrame,
        isTraining: bool,
        *,
        imageCol: str | None = None,
        labelCol: str | None = None,
        idCol: str | None = None,
        columns: Mapping[str, str] | None = None,
        keepCols: Sequence[str] = (),
    ) -> "Source":
        """The rows of `df`, in place of the records that the data layer names.

        `columns` gives the DataFrame's name for each column of a CoSData or HDF5Data layer.
        `keepCols` come back beside the features.
        """
        if not isinstance(df, DataFrame):
            raise SparkdlError(f"fromDataFrame takes a Spark DataFrame, not a {type(df)}.")
        given = {"data": imageCol, "label": labelCol, "id": idCol}
        renamed = {name: column for name, column in given.items() if column} | dict(columns or {})
        kept = [keepCols] if isinstance(keepCols, str) else names(keepCols)
        return self._checked(conf, isTraining, UserFrame(df, ColumnNames(renamed, kept)))

    def _checked(self, conf: Config, isTraining: bool, live: UserFrame | None) -> "Source":
        if not isinstance(conf, Config):
            raise SparkdlError(f"a source needs a Config, not {conf!r}.")
        source = Source(conf, bool(isTraining), live)
        fed = source._feed(Frames(self._session, counted=False))
        if live and len(fed.feeds) != 1:
            raise SparkdlError(
                f"a DataFrame feeds one data layer, such as MemoryData, but this phase of "
                f"{fed.net.definition.title} has {len(fed.feeds)}."
            )
        return source


class Source:
    """A job reads its Config when the job is called, so later changes to it take effect."""

    def __init__(self, conf: Config, isTraining: bool, live: UserFrame | None = None) -> None:
        self.conf, self.isTraining, self._live = conf, isTraining, live
        self._frames: dict[object, DataFrame] = {}
        self._rdd: tuple[object, RDD[Row]] | None = None

    def makeRDD(self, sc: object) -> "RDD[Row]":
        """The records as (id, label, channels, height, width, encoded, data), in stored order.

        Raw pixels are interleaved: height x width x channels, as uint8 or little-endian float32.
        """
        frames = Frames(session_of(sc), counted=False)
        fed, context = self._feed(frames), frames.session.sparkContext
        if not fed.feeds:
            raise SparkdlError("the net has no data layer in this phase, so it has no records.")
        dataset, count = fed.feeds[0].dataset, self.conf.lmdb_partitions
        key = (context, dataset.name, len(dataset), count)
        if self.conf.isRddPersistent and self._rdd and self._rdd[0] == key:
            return self._rdd[1]
        frame = frames.of(dataset)
        source = frame.records if frame else partitions(len(dataset), count)
        work = partial(_read_rows, ship(context, fed, self.conf.timeout))
        rows: RDD[Any] = scan(frames.session, source, work, RECORD_SCHEMA).rdd.map(_plain)
        if self.conf.isRddPersistent:
            self._rdd = key, rows.persist(StorageLevel.DISK_ONLY)
        return rows

    def _inputs(self, frames: Frames) -> Inputs:
        persisted = self._frames if self.conf.isRddPersistent else None
        return Inputs(self.conf, partial(frames.opener, user_frame=self._live, persisted=persisted))

    @property
    def _kept(self) -> Sequence[str]:
        return self._live.names.kept if self._live else ()

    def _feed(self, frames: Frames) -> NetWithInputs:
        files = files_of(self.conf)
        net = files.train_net() if self.isTraining else files.test_net()
        return self._inputs(frames).feed(net, self.isTraining)


def _read_rows(payload: BroadcastPayload, pieces: Iterable[Piece]) -> Iterator[Any]:
    feed = payload.open().feeds[0]
    for piece in pieces:
        read = (feed.dataset if piece.dataset is None else piece.dataset).open()
        for start in range(0, len(piece.records), 64):
            records, rows = read(piece.records[start : start + 64]), []
            for index in range(records.count):
                try:
                    with located(feed.spec.record_place(records.id_of(index))):
                        rows.append(stored_row(records, index))
                except BadRecord:
                    if not feed.spec.skips_bad_records:
                        raise
            yield record_batch(rows)


def record_batch(rows: Sequence[Row]) -> Any:
    types = [pa.string()] * 2 + [pa.int32()] * 3 + [pa.bool_(), pa.binary()]
    columns = [pa.array([row[at] for row in rows], kind) for at, kind in enumerate(types)]
    return pa.record_batch(columns, Row._fields)


def _plain(row: Any) -> tuple[Any, ...]:
    return (*row[:-1], bytes(row[-1]))
