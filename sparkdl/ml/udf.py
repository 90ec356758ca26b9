"""A model as a column: the rows' other columns never leave the JVM."""

import pickle
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.collate import check_collatable
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.packing import pack
from sparkdl.engine.task import BuiltInTask, overrides
from sparkdl.errors import SparkdlError
from sparkdl.ml.output_types import arrow_output_types, learn_output_types
from sparkdl.ml.params import Stage
from sparkdl.spark.arrow_udfs import with_batch_function
from sparkdl.spark.broadcasts import broadcast_bytes
from sparkdl.spark.checked import Checked
from sparkdl.spark.columnar_input import pass_rows_singly
from sparkdl.spark.compat import to_nullable
from sparkdl.spark.connect import send_artifact
from sparkdl.spark.executors import check_executors
from sparkdl.spark.large_files import send_files
from sparkdl.spark.memory import check_address_space
from sparkdl.spark.python_workers import task_threads
from sparkdl.spark.selection import nested_types, select_columns
from sparkdl.spark.session import is_connect, is_local, prepare_workers, task_slots
from sparkdl.spark.settings import SparkSettings
from sparkdl.spark.task_function import (
    ERROR_FIELD,
    SentBundle,
    TaskFunction,
    output_field,
    packages_of_prediction,
)

#: For each bundle that is alive: how each session's executors get it.
_sent_bundles: "WeakKeyDictionary[TaskBundle, dict[SparkSession, SentBundle]]" = WeakKeyDictionary()
#: A CrossValidator transforms in several threads.
_sending = threading.Lock()
#: It is part of the names of the processes that this driver's workers share on a GPU.
_DRIVER_ID = uuid.uuid4().hex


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
    length_columns: Sequence[str] = (),
) -> Applied:
    """Run the task's predict over the frame, with the stage's Params.

    `columns` is by the name in the batch. `outputs` has all the outputs of predict. With it,
    nothing runs until the result is used, and without it the first rows are predicted now.
    `absent` names input columns of the task that the frame lacks. The task's batches have rows in
    which `length_columns` are about as long.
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
    sent = _send(session, bundle)
    # Spark gathers all of a row's columns beside its result, even those that the task never reads.
    if any(isinstance(each, T.BinaryType) for each in nested_types(frame.schema)):
        pass_rows_singly(session)
    function = TaskFunction(
        outputs=arrow_output_types(outputs),
        bundle=sent,
        restore=selection.restore,
        column_names=[each if isinstance(each, str) else key for key, each in columns.items()],
        absent=absent,
        length_columns=length_columns,
        batch_size=batch_size,
        on_bad_record=on_bad_record,
        is_users_task=not is_built_in,
        devices=DeviceRequest(
            accelerator=stage._get("accelerator"),
            gpu_mode=None,
            first_gpu=0,
            precision=stage._get("precision"),
        ),
        threads=None if is_connect(session) else task_threads(session.sparkContext),
        tasks_on_host=_tasks_on_host(session),
        driver_id=_DRIVER_ID,
    )
    name = f"sparkdl_{uuid.uuid4().hex}"
    # Spark runs a deterministic function once for a filter on its result, and again for the rows
    # that pass. A user's predict may give them other values then: it may sample, or pad.
    is_deterministic = is_built_in and on_bad_record == "fail"
    predicted = with_batch_function(
        frame,
        name,
        Checked(function, sent.packages),
        inputs=selection.expressions,
        result=_result_type(outputs),
        is_deterministic=is_deterministic,
    )
    if on_bad_record == "skip":
        predicted = predicted.where(F.col(name)[ERROR_FIELD].isNull())
    error_name = stage._get("errorCol") if on_bad_record == "keep" else None
    return Applied(predicted, name, outputs, error_name)


def _tasks_on_host(session: SparkSession) -> int | None:
    if is_connect(session) or not is_local(session.sparkContext):
        return None
    return task_slots(session.sparkContext)


def _result_type(outputs: T.StructType) -> T.StructType:
    result = T.StructType()
    for place, output in enumerate(to_nullable(outputs)):
        result.add(output_field(place), output.dataType)
    return result.add(ERROR_FIELD, T.StringType())


def _send(session: SparkSession, bundle: TaskBundle) -> SentBundle:
    """Send it once for each session. What is returned must not refer to the bundle."""
    with _sending:
        by_session = _sent_bundles.setdefault(bundle, {})
        if session not in by_session:
            packed, files = pack(bundle, "the task")
            data = pickle.dumps(packed)
            packages = packages_of_prediction(bundle)
            if is_connect(session):
                read = send_artifact(session, data)
            else:
                prepare_workers(session.sparkContext)
                check_executors(session.sparkContext, packages)
                read = broadcast_bytes(session.sparkContext, data)
            # A worker holds the pickle, the weights that it unpacks from that, and the module.
            # Large files are only mapped.
            needed = 3 * len(data) + sum(map(len, files))
            check_address_space(SparkSettings.of(session).get, needed_mb=needed / 2**20)
            sent_files = send_files(session, files)
            by_session[session] = SentBundle(uuid.uuid4().hex, read, sent_files, packages)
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
