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
from sparkdl.spark.frames import Frames, UserFrame
from sparkdl.spark.scans import Chunk, scan
from sparkdl.spark.sequence_files import RECORD_SCHEMA
from sparkdl.spark.session import context_of, session_of
from sparkdl.spark.staging import BroadcastPayload, ship

_ARROW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "label": pa.string(),
        "channels": pa.int32(),
        "height": pa.int32(),
        "width": pa.int32(),
        "encoded": pa.bool_(),
        "data": pa.binary(),
    }
)


class DataSource:
    """Makes the sources that CaffeOnSpark's jobs read."""

    def __init__(self, sc: object) -> None:
        self._session = session_of(sc)

    def getSource(self, conf: Config, isTraining: bool) -> "Source":
        """Returns the source of the training data layer, or of the test one."""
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
        """Returns a source of the rows of `df`, in place of what the data layer names.

        `columns` gives the DataFrame's name for each column of a CoSData or HDF5Data layer.
        `keepCols` come back beside the features.
        """
        if not isinstance(df, DataFrame):
            raise SparkdlError(f"fromDataFrame takes a Spark DataFrame, not a {type(df)}.")
        given = {"data": imageCol, "label": labelCol, "id": idCol}
        renamed = {name: column for name, column in given.items() if column}
        renamed.update(columns or {})
        kept = [keepCols] if isinstance(keepCols, str) else names(keepCols)
        return self._checked(conf, isTraining, UserFrame(df, ColumnNames(renamed, kept)))

    def _checked(self, conf: Config, isTraining: bool, user_frame: UserFrame | None) -> "Source":
        if not isinstance(conf, Config):
            raise SparkdlError(f"a source needs a Config, not {conf!r}.")
        source = Source(conf, bool(isTraining), user_frame)
        bound = source._net_with_inputs(Frames(self._session, counted=False))
        if user_frame and len(bound.inputs) != 1:
            raise SparkdlError(
                "a DataFrame is for one data layer, such as MemoryData, but this phase of "
                f"{bound.net.definition.title} has {len(bound.inputs)}."
            )
        return source


class Source:
    """The records of one phase of a net.

    Each job reads `conf` anew when it is called, so later changes to the Config take effect.
    """

    def __init__(self, conf: Config, isTraining: bool, user_frame: UserFrame | None = None) -> None:
        self.conf = conf
        self.isTraining = isTraining
        self._user_frame = user_frame
        #: The DataFrames and the RDD that have been persisted, each with a key for its source.
        self._frames: dict[object, DataFrame] = {}
        self._rdd: tuple[object, RDD[Row]] | None = None

    def makeRDD(self, sc: object) -> "RDD[Row]":
        """Returns (id, label, channels, height, width, encoded, data) tuples, in stored order.

        Raw pixels are interleaved: height x width x channels, as uint8 or little-endian float32.
        """
        context = context_of(sc, "makeRDD")
        frames = Frames(session_of(sc), counted=False)
        bound = self._net_with_inputs(frames)
        if not bound.inputs:
            raise SparkdlError("the net has no data layer in this phase, so it has no records.")
        dataset = bound.inputs[0].dataset
        count = self.conf.lmdb_partitions
        key = (context, dataset.name, len(dataset), count)
        if self.conf.isRddPersistent and self._rdd and self._rdd[0] == key:
            return self._rdd[1]
        frame = frames.of(dataset)
        source = frame.records if frame else partitions(len(dataset), count)
        work = partial(_read_rows, ship(context, bound, self.conf.timeout))
        rows: RDD[Any] = scan(frames.session, source, work, RECORD_SCHEMA).rdd.map(_as_tuple)
        if self.conf.isRddPersistent:
            self._rdd = (key, rows.persist(StorageLevel.DISK_ONLY))
        return rows

    def _inputs(self, frames: Frames) -> Inputs:
        persisted = self._frames if self.conf.isRddPersistent else None
        opener = partial(frames.opener, user_frame=self._user_frame, persisted=persisted)
        return Inputs(self.conf, opener)

    @property
    def _kept(self) -> Sequence[str]:
        return self._user_frame.names.kept if self._user_frame else ()

    def _net_with_inputs(self, frames: Frames) -> NetWithInputs:
        files = files_of(self.conf)
        net = files.train_net() if self.isTraining else files.test_net()
        return self._inputs(frames).open(net, self.isTraining)


def _read_rows(payload: BroadcastPayload, chunks: Iterable[Chunk]) -> Iterator[Any]:
    first_input = payload.open().inputs[0]
    spec = first_input.spec
    for chunk in chunks:
        for records in chunk.read(first_input.dataset):
            rows = []
            for index in range(records.count):
                try:
                    with located(spec.record_place(records.id_of(index))):
                        rows.append(stored_row(records, index))
                except BadRecord:
                    if not spec.skips_bad_records:
                        raise
            yield record_batch(rows)


def record_batch(rows: Sequence[Row]) -> Any:
    """Returns the rows as an Arrow batch of RECORD_SCHEMA."""
    columns = [
        pa.array([getattr(row, field.name) for row in rows], field.type) for field in _ARROW_SCHEMA
    ]
    return pa.record_batch(columns, schema=_ARROW_SCHEMA)


def _as_tuple(row: Any) -> tuple[Any, ...]:
    *fields, data = row
    return (*fields, bytes(data))
