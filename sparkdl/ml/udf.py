"""A model as a column: the rows' other columns never leave the JVM."""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.functions import pandas_udf

from sparkdl import pickling
from sparkdl.data.collate import check_collatable
from sparkdl.data.order import Blocks
from sparkdl.data.sources.columns import StoreDataset, dataset_of, to_store
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.task import BuiltInTask, overrides
from sparkdl.errors import SparkdlError
from sparkdl.ml.columns import readable
from sparkdl.ml.output_types import arrow_output_types, learn_output_types
from sparkdl.ml.params import Stage
from sparkdl.ml.wording import naming_params
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.solver_files import StatedNet
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.inference import Predictor
from sparkdl.models.caffe.inputs.image_input import resizes
from sparkdl.models.caffe.inputs.opening import open_inputs
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs
from sparkdl.models.caffe.shipping import pack, unpack
from sparkdl.report.skips import SkipLog
from sparkdl.spark.arrow_udfs import with_batch_function
from sparkdl.spark.broadcasts import broadcast_bytes
from sparkdl.spark.columns import column, record_expressions
from sparkdl.spark.connect import send_artifact
from sparkdl.spark.executors import unseen_files
from sparkdl.spark.inference import list_column, load_predictor
from sparkdl.spark.python_workers import task_threads
from sparkdl.spark.selection import select_columns
from sparkdl.spark.session import is_connect, prepare_workers
from sparkdl.spark.staging import ship
from sparkdl.spark.task_function import ERROR_FIELD, SentBundle, TaskFunction, output_field
from sparkdl.storage.files import Storage

#: For each bundle that is alive: how each session's executors get it.
_sent_bundles: "WeakKeyDictionary[TaskBundle, dict[SparkSession, SentBundle]]" = WeakKeyDictionary()
#: A CrossValidator transforms in several threads.
_sending = threading.Lock()


@dataclass(frozen=True)
class Applied:
    """A DataFrame with a task's outputs, from which a stage makes its own columns."""

    #: The user's columns, and the struct `result_name`.
    frame: DataFrame
    result_name: str
    #: The names and types of the outputs.
    outputs: T.StructType
    #: The name of the column of causes, if bad rows are kept. An empty one leaves it out.
    error_name: str | None

    def column(self, name: str) -> Column:
        """An output of the task's predict. It is null in a bad row that is kept."""
        return F.col(self.result_name)[output_field(self.outputs.names.index(name))]

    def finished(self, outputs: Iterable[tuple[str, Column]]) -> DataFrame:
        """The user's columns and these. One whose name is empty is left out, as in Spark ML."""
        columns = [(name, values) for name, values in outputs if name]
        _refuse_taken_names(self.frame, [name for name, _ in columns], "name the output otherwise")
        if self.error_name is not None:
            columns = [(name, self._null_in_bad_rows(values)) for name, values in columns]
        if self.error_name:
            columns.append((self.error_name, self._error))
            _refuse_taken_names(self.frame, [name for name, _ in columns], "set errorCol")
        return self.frame.withColumns(dict(columns)).drop(self.result_name)

    @property
    def _error(self) -> Column:
        return F.col(self.result_name)[ERROR_FIELD]

    def _null_in_bad_rows(self, values: Column) -> Column:
        # Spark ML reads a vector's size from the metadata, which `when` would drop.
        metadata = self.frame.select(values).schema[0].metadata
        return F.when(self._error.isNull(), values).alias("", metadata=metadata)


def apply_task(
    stage: Stage,
    frame: DataFrame,
    bundle: TaskBundle,
    columns: Mapping[str, Column | str],
    outputs: T.StructType | None = None,
    absent: Sequence[str] = (),
) -> Applied:
    """Run the task's predict over the frame, with the stage's Params.

    `columns` is by the name in the batch. `outputs` has all the outputs of predict. With it,
    nothing runs until the result is used, and without it the first rows are predicted now.
    `absent` names input columns of the task that the frame lacks.
    """
    session = frame.sparkSession
    selection = select_columns(frame, columns)
    is_built_in = isinstance(bundle.task, BuiltInTask)
    if not (is_built_in or overrides(bundle.task, "collate")):
        check_collatable(selection.restore.schema)
    batch_size = stage._get("batchSize")
    if outputs is None:
        outputs = learn_output_types(frame, selection, bundle, batch_size, absent)
    on_bad_record = stage._get("onBadRecord")
    function = TaskFunction(
        outputs=arrow_output_types(outputs),
        bundle=_send(session, bundle),
        restore=selection.restore,
        absent=absent,
        batch_size=batch_size,
        on_bad_record=on_bad_record,
        devices=DeviceRequest(
            accelerator=stage._get("accelerator"),
            gpu_mode=None,
            first_gpu=0,
            precision=stage._get("precision"),
        ),
        threads=None if is_connect(session) else task_threads(session.sparkContext),
    )
    name = f"sparkdl_{uuid.uuid4().hex}"
    # Spark runs a deterministic function once for a filter on its result, and again for the rows
    # that pass. A user's predict may give them other values then: it may sample, or pad.
    is_deterministic = is_built_in and on_bad_record == "fail"
    predicted = with_batch_function(
        frame,
        name,
        function,
        inputs=selection.expressions,
        result=_result_type(outputs),
        is_deterministic=is_deterministic,
    )
    if on_bad_record == "skip":
        predicted = predicted.where(F.col(name)[ERROR_FIELD].isNull())
    error_name = stage._get("errorCol") if on_bad_record == "keep" else None
    return Applied(predicted, name, outputs, error_name)


def _result_type(outputs: T.StructType) -> T.StructType:
    result = T.StructType()
    for place, output in enumerate(outputs.toNullable()):
        result.add(output_field(place), output.dataType)
    return result.add(ERROR_FIELD, T.StringType())


def _send(session: SparkSession, bundle: TaskBundle) -> SentBundle:
    """Send it once for each session. What is returned must not refer to the bundle."""
    with _sending:
        by_session = _sent_bundles.setdefault(bundle, {})
        if session not in by_session:
            data = pickling.dumps(bundle, "the task")
            if is_connect(session):
                read = send_artifact(session, data)
            else:
                prepare_workers(session.sparkContext)
                # This checks the executors' packages.
                unseen_files(session.sparkContext, [])
                read = broadcast_bytes(session.sparkContext, data)
            by_session[session] = SentBundle(uuid.uuid4().hex, read)
        return by_session[session]


def _refuse_taken_names(frame: DataFrame, names: Sequence[str], remedy: str) -> None:
    """Spark ignores case, and would replace the user's column in silence."""
    in_frame = {name.lower() for name in frame.columns}
    added = set()
    for name in names:
        if name.lower() in in_frame:
            raise SparkdlError(
                f'the DataFrame has a column "{name}" already. Drop it, or {remedy}.'
            )
        if name.lower() in added:
            raise SparkdlError(f'two new columns would be called "{name}". Rename one of them.')
        added.add(name.lower())


#: For each model: the functions that run it, by their session and their settings.
_sent: "WeakKeyDictionary[ModelBundle, dict[object, tuple[_Function, int]]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class AppliedNet:
    """`frame` has the blob as an array<float> of `size`, in the column `name`."""

    frame: DataFrame
    name: str
    size: int

    @property
    def values(self) -> Column:
        return F.col(self.name)

    def finished(self, outputs: Iterable[tuple[str, Column]]) -> DataFrame:
        """A column whose name is empty is left out, as Spark's own stages do."""
        columns = [(name, values) for name, values in outputs if name]
        _refuse_taken_names(self.frame, [name for name, _ in columns], "name the output otherwise")
        return self.frame.withColumns(dict(columns)).drop(self.name)


def apply_net(
    frame: DataFrame,
    trained: ModelBundle,
    blob: str,
    inputs: Mapping[str, str],
    batch_size: int,
    settings: Mapping[str, Any],
) -> AppliedNet:
    """`inputs` gives the DataFrame's name for columns of the data layer."""
    session, layer = frame.sparkSession, _with_batch(trained, batch_size).net.proto.layer[0]
    source = readable(frame.schema, inputs)
    schema = source.view(frame).schema
    record = record_expressions(schema, layer, source.names, F.lit("without an id"))
    key = (session, blob, batch_size, *sorted(settings.items()))
    if key not in _sent.setdefault(trained, {}):
        job = _plan(_with_batch(trained, batch_size), blob, settings)
        size = Predictor(job, torch.device("cpu")).row_size(0)
        if is_connect(session):
            function = _Function(partial(_unpacked, send_artifact(session, pack(job, {}))), None)
        else:
            function = _Function(
                ship(session.sparkContext, job).open, task_threads(session.sparkContext)
            )
        _sent[trained][key] = function, size
    function, size = _sent[trained][key]
    name, udf = f"sparkdl_{uuid.uuid4().hex}", _as_udf(function)
    if skips := settings.get("onBadRecord") == "skip":
        # Or Spark would run the net once for the filter, and again for the column.
        udf = udf.asNondeterministic()
    scored = source.with_copies(frame).withColumn(name, udf(F.struct(*record)))
    scored = scored.drop(*source.copies) if source.copies else scored
    return AppliedNet(scored.where(column(name).isNotNull()) if skips else scored, name, size)


def _with_batch(trained: ModelBundle, batch_size: int) -> ModelBundle:
    copy, proto = trained.edited()
    data = proto.layer[0]
    (
        data.cos_data_param if data.type == "CoSData" else data.memory_data_param
    ).batch_size = batch_size
    return copy


def _plan(trained: ModelBundle, blob: str, settings: Mapping[str, Any]) -> InferenceJob:
    net = StatedNet(trained.net, pb.NetState(phase=pb.TEST))
    reading = ReadOptions(
        Storage(),
        resize=resizes(trained.net.proto.layer[0]),
        skips_bad_records=settings.get("onBadRecord") == "skip",
        attached=trained.net.files.contents,
    )
    # The data layer declares every shape, so no row is needed to describe it.
    columns = {f"{at}.numbers": np.zeros(0) for at in range(len(trained.net.proto.layer[0].top))}
    empty = _Unseen(name="the DataFrame", blocks=Blocks(0, 1, 1), photos=True, store=columns)
    (feed,) = open_inputs(net.data_layers(), reading, lambda *_: empty)
    fed = NetWithInputs(
        net,
        (replace(feed, spec=feed.spec.for_inference()),),
        settings.get("transform_thread_per_device"),
    )
    return InferenceJob(
        fed,
        (trained.weights,),
        (blob,),
        0,
        DeviceRequest(
            settings.get("accelerator", "auto"), None, 0, settings.get("precision", "fp32")
        ),
    )


class _Unseen(StoreDataset):
    def sample(self) -> Any:
        return self.open()([])


def _unpacked(read: Callable[[], bytes]) -> Any:
    return unpack(read(), "")


@dataclass(frozen=True)
class _Function:
    open_job: Callable[[], InferenceJob]
    threads: int | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        """From structs of a record's columns to lists, which are null for skipped records."""
        predictor, skips = None, SkipLog()
        for records in batches:
            predictor = predictor or load_predictor(self.token, self.open_job, self.threads, False)
            store = to_store(
                dict(zip((each.name for each in records.type), records.flatten(), strict=True))
            )
            with naming_params():
                found = list(predictor.features(range(len(records)), dataset_of(store)))
            rows = np.concatenate(
                [each.blobs[0] for each in found] or [np.zeros((0, 1), np.float32)]
            )
            places = np.full(len(records), -1)
            places[[position for each in found for position in each.positions]] = np.arange(
                len(rows)
            )
            skips.add(predictor.skipped)
            lists = list_column(rows)
            yield (
                lists
                if len(rows) == len(records)
                else lists.take(pa.array(places, mask=places < 0))
            )
        skips.summarize()


def _as_udf(function: _Function) -> Any:
    def with_arrow(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return function(batches)

    def with_pandas(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
        structs = (
            pa.StructArray.from_arrays([_to_arrow(each[name]) for name in each], list(each))
            for each in batches
        )
        return (lists.to_pandas() for lists in function(structs))

    if hasattr(F, "arrow_udf"):  # From Spark 4.1.
        return F.arrow_udf(with_arrow, "array<float>")
    return pandas_udf(with_pandas, "array<float>")  # type: ignore[call-overload]


def _to_arrow(values: Any) -> Any:
    """A column of nothing but nulls has lost its type on the way through pandas."""
    array = pa.array(values, from_pandas=True)
    return array.cast(pa.float64()) if pa.types.is_null(array.type) else array
