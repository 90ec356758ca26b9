"""TaskEstimator, which trains any task on a DataFrame."""

from typing import Any

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.prediction import check_predict
from sparkdl.engine.task import require_method
from sparkdl.errors import SettingError
from sparkdl.ml.fitting import fit_task, training_rows
from sparkdl.ml.params import Training
from sparkdl.ml.task_model import HasTask, TaskModel


class TaskEstimator(HasTask, Training, Estimator[TaskModel]):
    """Trains a `sparkdl.Task`. Its batches are made of the columns `inputCols`.

    TaskEstimator(task=Ranker(), inputCols=["user", "item", "click"], epochs=3).fit(df)
    """

    def setParams(self, **params: Any) -> Any:
        if "groupByLength" in params:
            raise SettingError(
                "groupByLength is for transform, since a fit keeps its batches random. Set it on "
                "the fitted model, with setGroupByLength."
            )
        return super().setParams(**params)

    def _fit(self, dataset: DataFrame) -> TaskModel:
        task = self._task()
        require_method(task, "loss")
        self._stated_outputs()
        columns = {name: name for name in self._input_names()}
        with training_rows(self, dataset, columns) as rows:
            # A mistake in predict should show now, and not after hours of training.
            check_predict(TaskBundle(task, self._get("seed")), rows.sample(self._get("batchSize")))
            fit = fit_task(self, task, rows)
            return TaskModel._from_fit(self, fit, rows)
