"""TorchEstimator: any module and loss, over columns of numbers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import choice, column_names, text
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.checkpoint.weights import map_weights
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SettingError, format_count, format_names
from sparkdl.logs import warn_once
from sparkdl.ml.columns import require_fittable, require_frame
from sparkdl.ml.fitted import Applies, Fitted
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.number_columns import FrameLabels, describe_columns, require_numbers
from sparkdl.ml.params import Supervised, anything, param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.targets import Predicts
from sparkdl.ml.udf import Applied, apply_task
from sparkdl.models.modules.copying import copy_for_fit
from sparkdl.models.modules.losses import NAMED_LOSSES, make_loss
from sparkdl.models.modules.objectives import AUTO, CLASSIFICATION, REGRESSION
from sparkdl.models.modules.outputs import (
    PREDICTION,
    PROBABILITY,
    RAW_PREDICTION,
    VALUES,
    ExtraOutput,
    Outputs,
)
from sparkdl.models.modules.planning import plan_fit
from sparkdl.models.modules.saving import load_task, task_files
from sparkdl.models.modules.task import ModuleTask
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import SavedStage

#: The rows whose commonest shapes become those of the columns.
_SAMPLE_SIZE = 32
_VECTOR = T.ArrayType(T.DoubleType())


def _output_names(value: object) -> list[str]:
    """An empty name is allowed, and leaves its output out."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ["" if each == "" else text(each) for each in value]
    return column_names(value)


class _ReadsColumns(Predicts, Applies):
    inputCols = param("inputCols", "Numbers, arrays or vectors.", column_names, ["features"])
    extraOutputCols = param(
        "extraOutputCols",
        "Columns for the model's outputs after the first, in order. An empty name leaves one out. "
        "By default they have columns only if the loss takes them, such as prediction_1.",
        _output_names,
    )

    def _extra_columns(self, outputs: Outputs) -> dict[ExtraOutput, str]:
        names = self._get("extraOutputCols")
        if names is None:
            prefix = self._get("predictionCol") or PREDICTION
            taken = outputs.extras if outputs.loss_takes_all else ()
            return {extra: f"{prefix}_{extra.name}" for extra in taken}
        if len(names) > len(outputs.extras):
            found = format_names(f'"{extra.name}"' for extra in outputs.extras)
            raise SettingError(
                f"extraOutputCols names {format_count(len(names), 'column')}, but the model's "
                f"further outputs with an entry for each row are: {found}. Name no more than those."
            )
        return {extra: name for extra, name in zip(outputs.extras, names, strict=False) if name}


class TorchModel(_ReadsColumns, Fitted, Model):
    """What TorchEstimator fits. A classifier adds three columns, and another model `prediction`."""

    #: The last bundle that was applied. Executors get each one once.
    _applied: TaskBundle | None = None

    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        names = self._get("inputCols")
        count = len(self._task.inputs.columns)
        if len(names) != count:
            raise SettingError(f"inputCols must name {format_count(count, 'column')}, as in fit.")
        require_numbers(dataset, names, "inputCols")
        if self._get("transform_thread_per_device") is not None:
            warn_once("A TorchModel decodes nothing, so transform_thread_per_device has no effect.")
        extras = self._extra_columns(self._task.outputs)
        bundle = self._bundle_for(names, tuple(extras))
        types = _output_types(self._task.outputs, extras)
        applied = apply_task(self, dataset, bundle, {name: name for name in names}, types)
        column_of = {
            RAW_PREDICTION: self._get("rawPredictionCol"),
            PROBABILITY: self._get("probabilityCol"),
            PREDICTION: self._get("predictionCol"),
            **{extra.key: name for extra, name in extras.items()},
        }
        return applied.finished((column_of[field.name], _column(applied, field)) for field in types)

    @property
    def _task(self) -> ModuleTask:
        task = self._bundle.task
        assert isinstance(task, ModuleTask)
        return task

    def _bundle_for(self, names: list[str], extras: tuple[ExtraOutput, ...]) -> TaskBundle:
        """The fitted task stays as it is, so that no transform depends on an earlier one."""
        task = replace(self._task, inputs=self._task.inputs.renamed(names), extras=extras)
        applied = self._applied
        if applied is None or vars(applied.task) != vars(task):
            applied = TaskBundle(task)
            self._applied = applied
        return applied

    def _saved_state(self) -> tuple[dict[str, Contents], Any]:
        return task_files(self._task) if self._stored_bundle else ({}, None)

    def _load_state(self, saved: SavedStage) -> None:
        if saved.entry:
            self._bundle = TaskBundle(load_task(saved))


def _output_types(outputs: Outputs, extras: Iterable[ExtraOutput]) -> T.StructType:
    types = T.StructType()
    if outputs.kind != VALUES:
        types.add(RAW_PREDICTION, _VECTOR).add(PROBABILITY, _VECTOR)
    types.add(PREDICTION, T.DoubleType() if outputs.has_scalar_prediction else _VECTOR)
    for extra in extras:
        element = T.LongType() if extra.is_whole else T.DoubleType()
        types.add(extra.key, element if extra.is_scalar else T.ArrayType(element))
    return types


def _column(applied: Applied, field: T.StructField) -> Column:
    values = applied.column(field.name)
    return array_to_vector(values) if field.dataType == _VECTOR else values


class TorchEstimator(_ReadsColumns, Supervised, Persistent, Estimator[TorchModel]):
    """Trains any module with any loss.

    TorchEstimator(model=torch.nn.Linear(3, 1), loss="mse", inputCols=["a", "b", "c"]).fit(df)
    """

    model = param("model", "A torch module, or a function that makes one.", anything)
    loss = param(
        "loss",
        f"A function of outputs and labels, or one of {', '.join(NAMED_LOSSES)}.",
        anything,
        "mse",
    )
    task = param(
        "task",
        "classification adds classes and their probabilities, and regression the model's output "
        "as it is. auto goes by the loss and by the type of the labels.",
        choice(AUTO, CLASSIFICATION, REGRESSION),
        AUTO,
    )

    def _fit(self, dataset: DataFrame) -> TorchModel:
        require_fittable(dataset)
        names = self._get("inputCols")
        label = self._get("labelCol")
        if not names or self._get("model") is None:
            raise SettingError("TorchEstimator needs a model and inputCols.")
        require_numbers(dataset, names, "inputCols")
        require_numbers(dataset, [label], "labelCol")
        with training_rows(self, dataset, {name: name for name in (*names, label)}) as rows:
            sample = rows.sample(_SAMPLE_SIZE)
            columns = describe_columns(rows, sample)
            with seeded(self._get("seed")):
                module, loss = copy_for_fit(self._get("model"), make_loss(self._get("loss")))
                task = plan_fit(
                    module,
                    loss,
                    loss_is_named=isinstance(self._get("loss"), str),
                    task=self._get("task"),
                    columns=[columns[name] for name in names],
                    label=columns[label],
                    sample=sample,
                    labels=FrameLabels(rows, label),
                )
            # A mistake in extraOutputCols should show before the training.
            self._extra_columns(task.outputs)
            fit = fit_task(self, task, rows)
        assert fit.bundle.weights is not None
        map_weights(task.model(), fit.bundle.weights)
        model: TorchModel = self._copyValues(TorchModel())
        model.clear(model.getParam("transform_thread_per_device"))
        model._bundle = TaskBundle(ModuleTask(module, task.inputs, task.outputs))
        model.history = fit.history
        return model
