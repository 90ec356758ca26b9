"""TaskModel, which adds a task's predictions to a DataFrame."""

import hashlib
from typing import TYPE_CHECKING, Any

from pyspark.errors import PySparkException
from pyspark.ml import Model
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, BinaryType, StringType, StructType

from sparkdl import pickling
from sparkdl.config.settings import column_names
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.prediction import copied_predictor
from sparkdl.engine.task import Task, overrides, require_task
from sparkdl.errors import SettingError, SparkdlError, first_line, format_names
from sparkdl.logs import log
from sparkdl.ml.columns import has_column, require_frame
from sparkdl.ml.fitted import Applies, Fitted
from sparkdl.ml.output_types import SAMPLE_SIZES, complete_types
from sparkdl.ml.params import Stage, param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.udf import apply_task
from sparkdl.spark.compat import parse_type
from sparkdl.spark.fields import require_column
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import WEIGHTS, SavedStage

if TYPE_CHECKING:
    from sparkdl.ml.fitting import Fit
    from sparkdl.spark.streamed import FitRows


def _schema(value: object) -> str | StructType:
    """DDL is parsed later, since that needs a session. A dict is a StructType as it was saved."""
    if isinstance(value, dict) and value.get("type") == "struct":
        return StructType.fromJson(value)
    if not isinstance(value, str | StructType):
        raise SettingError(f'must be a StructType, or DDL such as "score float", not {value!r}.')
    return value


class HasTask(Applies, Persistent):
    """The Params that TaskModel shares with the estimator that fits it."""

    _options: tuple[str, ...] = ("seed",)

    task = param("task", "An instance of a subclass of sparkdl.Task.", require_task)
    inputCols = param("inputCols", "The columns that the task's batches hold.", column_names)
    outputSchema = param(
        "outputSchema",
        "The names and types of all outputs of the task's predict, as DDL or a StructType. By "
        "default they are learned from some rows.",
        _schema,
    )

    def _task(self) -> Task:
        task: Task | None = self._get("task")
        if task is None:
            raise SettingError(
                f"{type(self).__name__} needs a task: an instance of a subclass of sparkdl.Task."
            )
        return task

    def _input_names(self) -> list[str]:
        columns: list[str] | None = self._get("inputCols")
        if not columns:
            raise SettingError(
                f"{type(self).__name__} needs inputCols: the columns that the task reads."
            )
        return columns

    def _saved_params(self) -> dict[str, Any]:
        params: dict[str, Any] = super()._saved_params()
        if isinstance(params.get("outputSchema"), StructType):
            params["outputSchema"] = params["outputSchema"].jsonValue()
        return params

    def _stated_outputs(self) -> StructType | None:
        schema: str | StructType | None = self._get("outputSchema")
        if not isinstance(schema, str):
            return schema
        expected = 'outputSchema must give names and types, as in "score float"'
        try:
            parsed = parse_type(schema)
        except PySparkException as error:
            raise SettingError(f"{expected}: {first_line(error)}") from None
        if not isinstance(parsed, StructType):
            raise SettingError(f"{expected}, not {schema!r}.")
        return parsed


class TaskModel(HasTask, Fitted, Model):
    """Adds a column for each output of a task's `predict`.

    TaskEstimator fits one. One that is made directly has the weights that `task.model()` gives:

    TaskModel(task=Embedder(), inputCols=["text"]).transform(df)
    """

    groupByLength = param(
        "groupByLength",
        "Those of inputCols whose length decides which rows share a batch, to save padding.",
        column_names,
    )

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        #: What a fit has learned.
        self._weights: Contents | None = None
        #: The output types that a fit has found, and the task that they are of.
        self._recorded: tuple[Task, StructType] | None = None
        #: What the stored bundle was made from: the digest of the task's pickle, and the seed.
        self._made_from: tuple[bytes, int] | None = None

    @classmethod
    def _from_fit(cls, estimator: Stage, fit: "Fit", rows: "FitRows") -> "TaskModel":
        model: TaskModel = estimator._copyValues(cls())
        model.clear(model.getParam("transform_thread_per_device"))
        # The user may go on to change their task, or to fit it again.
        model._set(task=pickling.deep_copy(fit.bundle.task, "the task"), seed=fit.bundle.seed)
        model._weights = fit.bundle.weights
        model.history = fit.history
        if overrides(model._task(), "predict") and model._get("outputSchema") is None:
            model._record_outputs(rows)
        return model

    def _record_outputs(self, rows: "FitRows") -> None:
        """A failure here must not cost the user the model that has been trained."""
        try:
            predictor = copied_predictor(self._bundle)
            for count in SAMPLE_SIZES:
                sampled = predictor.sample_types(rows.sample(count), self._get("batchSize"))
                types = complete_types(sampled)
                if types is not None:
                    self._recorded = (self._task(), types)
                    return
        except Exception as error:
            log.warning("the model is trained, but its transform may fail: %s", error)

    def _recorded_outputs(self) -> StructType | None:
        if self._recorded is not None and self._recorded[0] is self._task():
            return self._recorded[1]
        return None

    def _current_bundle(self) -> TaskBundle:
        """The same bundle until the task or the seed changes, so that it is sent only once."""
        task = self._task()
        seed = self._get("seed")
        made_from = (hashlib.sha256(pickling.dumps(task, "the task")).digest(), seed)
        stored = self._stored_bundle
        if stored is None or stored.task is not task or made_from != self._made_from:
            stored = TaskBundle(task, seed, self._weights)
            self._stored_bundle = stored
            self._made_from = made_from
        return stored

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        self._check_can_predict()
        inputs = self._input_names()
        present = {name: name for name in inputs if has_column(dataset.schema, name)}
        if not present:
            raise SparkdlError(
                f"the DataFrame has none of inputCols ({format_names(inputs)}). Its columns are "
                f"{format_names(dataset.columns, 30)}."
            )
        outputs = self._stated_outputs()
        applied = apply_task(
            self,
            dataset,
            self._bundle,
            columns=present,
            outputs=self._recorded_outputs() if outputs is None else outputs,
            absent=[name for name in inputs if name not in present],
            length_columns=self._length_columns(dataset),
        )
        return applied.finished((name, applied.column(name)) for name in applied.outputs.names)

    def _length_columns(self, frame: DataFrame) -> list[str]:
        names: list[str] = self._get("groupByLength") or []
        for name in names:
            if name not in self._input_names():
                raise SettingError(
                    f'groupByLength names "{name}", which is not among inputCols '
                    f"({format_names(self._input_names())}). Name one of those."
                )
            kind = require_column(frame.schema, name).dataType
            if not isinstance(kind, StringType | BinaryType | ArrayType):
                raise SettingError(
                    f'groupByLength names "{name}", whose type {kind.simpleString()} has no '
                    "length. Name a column of strings, bytes or arrays."
                )
        return names

    def _check_can_predict(self) -> None:
        task = self._task()
        if not overrides(task, "predict"):
            raise SparkdlError(
                f"to transform, {type(task).__name__} needs a method predict(self, model, batch), "
                "which returns a dict of output columns."
            )
        if self._get("transform_thread_per_device") is not None:
            raise SettingError(
                "transform_thread_per_device sets the threads that decode images, and a task "
                "makes its own batches. Remove it."
            )

    def _saved_state(self) -> tuple[dict[str, Contents], Any]:
        """The task is saved as a Param."""
        files = {} if self._weights is None else {WEIGHTS: self._weights}
        outputs = self._recorded_outputs()
        return files, {"outputs": None if outputs is None else outputs.jsonValue()}

    def _load_state(self, saved: SavedStage) -> None:
        if WEIGHTS in saved.files:
            self._weights = saved.read_large(WEIGHTS)
        if saved.entry["outputs"] is not None:
            self._recorded = (self._task(), StructType.fromJson(saved.entry["outputs"]))
